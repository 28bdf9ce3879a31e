"""Hook points, their names, and the table of one call's hooks. Knows nothing of images."""
