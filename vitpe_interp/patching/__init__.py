"""What carries the difference between two runs: sweeps over parts, and circuits of edges."""
