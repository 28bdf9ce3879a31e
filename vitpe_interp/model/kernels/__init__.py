"""All that the model does only for speed. No hook of any kind can tell it from the plain way."""
