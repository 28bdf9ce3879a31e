"""High-norm patch tokens: where they are, what writes them, and how to remove them."""
