"""Mechanistic interpretability of position in Vision Transformers."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so that `--help` does
# not wait for torch, nor a forward pass for pandas and matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
