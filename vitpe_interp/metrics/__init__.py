"""Metrics: streaming accumulators that reduce activations inside the pass."""
