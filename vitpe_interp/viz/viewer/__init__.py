"""The interactive view of attention over a picture."""
