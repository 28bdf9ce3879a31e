"""Running metrics over images, in passes that share their work, and the results."""
