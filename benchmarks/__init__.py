"""Timings beside peers and plain baselines. Run `python -m benchmarks --help`."""
