"""Patching and ablation sweeps: one small edit at a time, each scored."""
