"""Position as a constraint, not an added signal. The construction is our own."""

import math

import torch
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Positions, PositionScheme, Table


class Manifold(PositionScheme, name="manifold"):
    """The stream is content ⊕ position. Blocks read both, and only their content is kept.

    The position part is a point on a torus: cos and sin of n·π·(index + ½)/size for n = 1 … N, for
    the row and then the column. The image spans half a turn, so that opposite edges are far apart.
    N = d_model // 32, and at least 1: an eighth of the width.
    """

    has_axes = True

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.n_held = 4 * max(1, cfg.d_model // 32)
        if cfg.d_model <= self.n_held:
            raise ValueError(f"manifold leaves no room for content in d_model={cfg.d_model}.")

    def embed(self, at: Positions) -> Table:
        row, column = (at.coordinates + 0.5).unbind(-1)
        phase = math.pi * torch.stack([row / at.grid[0], column / at.grid[1]], -1)
        angles = phase[..., None] * torch.arange(1, self.n_held // 4 + 1, device=phase.device)
        torus = torch.stack([angles.cos(), angles.sin()], -1).flatten(-2) * at.axis_gain[:, :1]
        return F.pad(torus.flatten(-2), (self.cfg.d_model - self.n_held, 0))
