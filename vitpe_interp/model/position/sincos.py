"""Fixed sinusoids (Vaswani et al., 2017), of the row and column or of the raster index."""

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Positions, PositionScheme, Table


def _sinusoids(position: Float[Tensor, "*shape"], width: int) -> Float[Tensor, "*shape width"]:
    """sin and cos of position · 10000^(-2i / width), interleaved."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, device=position.device) / width)
    angles = position[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


class SinCos(PositionScheme, name="sincos"):
    """The row fills the first half of the width, and the column the second, or MAE's reverse."""

    has_axes = True

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.require_multiple("d_model", 4)

    def embed(self, at: Positions) -> Table:
        halves = _sinusoids(at.coordinates, self.cfg.d_model // 2)
        halves = halves * at.axis_gain[:, :1]
        if self.cfg.sincos_style == "mae":
            halves = halves.flip(-2).unflatten(-1, (-1, 2)).mT.flatten(-2)
        return halves.flatten(-2)


class SinCos1D(PositionScheme, name="sincos_1d"):
    """The baseline that treats the image as a sentence."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.require_multiple("d_model", 2)

    def embed(self, at: Positions) -> Table:
        row, column = at.coordinates.unbind(-1)
        return _sinusoids(row * at.grid[1] + column, self.cfg.d_model)
