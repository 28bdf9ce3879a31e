"""The helpers of TransformerLens's `utils` that mean something here."""

import re
from typing import Any, NoReturn

import numpy as np
import torch

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.habits import no_attribute
from vitpe_interp.hooks.names import Points, declared_in
from vitpe_interp.model.factored import composition_scores
from vitpe_interp.model.network import Network

__all__ = ["composition_scores", "get_act_name", "to_numpy"]

_OWNERS = {"a": "attn", "m": "mlp", "b": None, "block": None, "blocks": None, "attention": "attn"}


def get_act_name(name: str, layer: int | None = None, layer_type: str | None = None) -> str:
    """The full name of a hook point, which no function here needs: `("z", 3)` works as it is.

    Args:
        name: A short name such as `"z"`, or one with its layer and owner, such as `"scale4ln1"`.
        layer: The block, counted from 0.
        layer_type: Whose point, where the name is ambiguous: `"ln1"` or `"ln2"`.

    Example:
        ```python
        vi.utils.get_act_name("pattern", 3)  # 'blocks.3.attn.hook_pattern'
        ```
    """
    if layer is None and ("." in name or name.startswith("hook_")):
        return name
    if layer is None and (parts := re.fullmatch(r"(?!ln\d)([a-z_]+?)(\d+)([a-z].*)?", name)):
        name, layer, layer_type = parts[1], int(parts[2]), parts[3]
    if layer is None:
        return _POINTS.one(name)
    if layer < 0:
        raise ValueError(f"A full name cannot count from the end. Use ({name!r}, {layer}) itself.")
    owner = _OWNERS.get(layer_type or "b", layer_type)
    return _POINTS.one((name, 0, owner)).replace("blocks.0.", f"blocks.{layer}.")


def to_numpy(values: Any) -> np.ndarray:
    """A tensor on any device, or a list or number, as an array. bfloat16 becomes fp32."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def __getattr__(name: str) -> NoReturn:
    raise no_attribute("vi.utils", name)


with torch.device("meta"):  # a model of two blocks, with every point that one can declare
    _CONFIG = HookedViTConfig(n_layers=2, pos_encoding="none", gated_mlp=True)
    _POINTS = Points(declared_in(Network(_CONFIG)), _CONFIG.n_layers)
