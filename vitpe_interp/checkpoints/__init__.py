"""From a format on disk, or a live module, to a config and weights."""
