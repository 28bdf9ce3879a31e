"""Figures and pages. They take tables and arrays, and never run a model."""
