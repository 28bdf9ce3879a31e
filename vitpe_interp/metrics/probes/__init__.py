"""Position probes: what a small model can read of position from one token."""
