"""Auditing the positional bias of patch features."""
