"""Recording activations, and taking them apart."""
