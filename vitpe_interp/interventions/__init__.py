"""Changes to the forward pass, as values that compose."""
