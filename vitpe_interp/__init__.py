"""Mechanistic interpretability of position in Vision Transformers."""

import lazy_loader

from vitpe_interp.habits import no_attribute

# The public names are listed in __init__.pyi and imported on first use, so that `--help` does
# not wait for torch, nor a forward pass for pandas and matplotlib.
_imported, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise no_attribute("vi", name)
    return _imported(name)
