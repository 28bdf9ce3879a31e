"""Images from any source, and their way into a model."""
