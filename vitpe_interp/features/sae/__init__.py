"""Sparse autoencoders: fitting one, storing it, and splicing it into a model."""
