"""Finding the neurons and features that encode position."""
