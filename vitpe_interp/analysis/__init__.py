"""Running metrics and sweeps over images, and their results."""
