"""Interactive views that need no server: attention over a picture, and a browser of units."""
