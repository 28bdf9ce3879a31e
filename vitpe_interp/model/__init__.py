"""The Vision Transformer, its hook points and its activation cache."""
