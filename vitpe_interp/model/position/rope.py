"""Rotary position: each pair of query and key channels turns by an angle linear in position."""

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Angles, Positions, PositionScheme


class Rotary(PositionScheme):
    """The angle is row · f_row + column · f_column. Subclasses give the frequencies."""

    has_axes = True

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.require_multiple("d_head", 4)

    def frequencies(self, layer: int, device: torch.device) -> Float[Tensor, "2 _head pair"]:
        """(f_row, f_column) of each pair."""
        raise NotImplementedError

    def spectrum(self, device: torch.device | None = None) -> Float[Tensor, " band"]:
        """base^(-4i / d_head), from the highest frequency down."""
        d_head = self.cfg.d_head
        return torch.pow(self.cfg.rope_base, -torch.arange(0, d_head, 4, device=device) / d_head)

    def angles(self, at: Positions) -> Angles:
        row, column = at.coordinates[..., None, None].unbind(2)
        if self.cfg.rope_style == "dinov3":  # the centres of the cells, from -2π to 2π
            row = 2 * math.pi * (2 * (row + 0.5) / at.grid[0] - 1)
            column = 2 * math.pi * (2 * (column + 0.5) / at.grid[1] - 1)
        per_row, per_column = (self.frequencies(at.layer, at.gain.device) * at.gain).unbind()
        return row * per_row + column * per_column  # no matmul, which autocast would round


class Rope(Rotary, name="rope"):
    """Half of the pairs read the column and half the row: in that order, or DINOv3's reverse."""

    def frequencies(self, layer: int, device: torch.device) -> Float[Tensor, "2 _head pair"]:
        spectrum = self.spectrum(device)[None]
        first_second: Tensor = torch.block_diag(spectrum, spectrum)[:, None]
        return first_second.flip(0) if self.cfg.rope_style == "naver" else first_second


class RopeMixed(Rotary, name="rope_mixed"):
    """Frequencies learned for each layer and head (Heo et al., 2024).

    They start as the axial ones, turned by a random angle for each head.
    """

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        turn = 2 * math.pi * torch.rand(cfg.n_layers, cfg.n_heads, 1)
        direction = torch.cat([turn, turn + math.pi / 2], -1).repeat_interleave(cfg.d_head // 4, -1)
        unit = torch.stack([direction.sin(), direction.cos()], 1)
        self.table = nn.Parameter(unit * self.spectrum().repeat(2))

    def frequencies(self, layer: int, device: torch.device) -> Float[Tensor, "2 _head pair"]:
        return self.table[layer]
