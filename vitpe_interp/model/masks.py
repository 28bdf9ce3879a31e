"""Which keys each query may read. A mask goes by a token's slot, whatever its coordinates are."""

import torch
from jaxtyping import Bool
from torch import Tensor

from vitpe_interp.config import HookedViTConfig


def visible_keys(
    cfg: HookedViTConfig, layer: int, grid: tuple[int, int], device: torch.device
) -> Bool[Tensor, "query key"] | None:
    """The mask of block `layer` on `grid`, or None if every token reads every token."""
    if not (cfg.causal or cfg.window):
        return None
    key = torch.arange(-cfg.n_prefix, grid[0] * grid[1], device=device)  # prefix tokens below 0
    query, masks = key[:, None], []
    if cfg.causal:
        masks.append((key >= 0) & (key <= query))
    if side := cfg.window_in(layer):
        window = key // grid[1] // side * grid[1] + key % grid[1] // side
        masks.append((window == window[:, None]) | (key < 0))
    return (masks[0] & masks[-1]) | (query < 0) if masks else None
