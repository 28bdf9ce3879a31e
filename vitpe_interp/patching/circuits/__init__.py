"""Circuits: the edges between parts that carry a score, and how faithful they are."""
