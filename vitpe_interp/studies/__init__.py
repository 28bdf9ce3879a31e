"""Families of models trained and measured from one TOML file, with a verdict on each claim."""
