"""Rotary position: each pair of query and key channels turns by an angle linear in position."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.config import HookedViTConfig, height_width
from vitpe_interp.model.position.scheme import Angles, Positions, PositionScheme


class Style(NamedTuple):
    """One convention for rotary position.

    Attributes:
        pairs_halves: Channel j turns with j + d_head / 2, and not with its neighbour.
        row_first: The first half of the pairs reads the row, and the second the column.
        first_index: The coordinate of the first row and column.
        centred: Coordinates are the centres of the cells, from -2π to 2π on any grid.
        staggered: The column's frequencies lie halfway between the row's.
    """

    pairs_halves: bool = False
    row_first: bool = False
    first_index: int = 0
    centred: bool = False
    staggered: bool = False


STYLES = {
    "naver": Style(),
    "perception": Style(first_index=1),
    "eva": Style(row_first=True),
    "qwen": Style(pairs_halves=True, row_first=True),
    "pixtral": Style(pairs_halves=True, row_first=True, staggered=True),
    "dinov3": Style(pairs_halves=True, row_first=True, centred=True),
}


class Rotary(PositionScheme):
    """The angle is row · f_row + column · f_column. Subclasses give the frequencies."""

    has_axes = True

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.require_multiple("d_head", 4)
        self.style = STYLES[cfg.rope_style]
        if self.style.centred and cfg.rope_grid is not None:
            raise ValueError(f"rope_style={cfg.rope_style!r} has its own scale, and no rope_grid.")

    def frequencies(self, layer: int, device: torch.device) -> Float[Tensor, "2 _head pair"]:
        """(f_row, f_column) of each pair."""
        raise NotImplementedError

    def spectrum(self, device: torch.device | None = None) -> Float[Tensor, " band"]:
        """base^(-4i / d_head), from the highest frequency down."""
        d_head = self.cfg.d_head
        return torch.pow(self.cfg.rope_base, -torch.arange(0, d_head, 4, device=device) / d_head)

    def angles(self, at: Positions) -> Angles:
        row, column = at.coordinates[..., None, None].unbind(2)
        row, column = self._scaled(row, 0, at), self._scaled(column, 1, at)
        per_row, per_column = (self.frequencies(at.layer, at.gain.device) * at.gain).unbind()
        return row * per_row + column * per_column  # no matmul, which autocast would round

    def _scaled(
        self, index: Float[Tensor, "*shape"], axis: int, at: Positions
    ) -> Float[Tensor, "*shape"]:
        if self.style.centred:
            return 2 * math.pi * (2 * (index + 0.5) / at.grid[axis] - 1)
        index, reference = index + self.style.first_index, self.cfg.rope_grid
        return index if reference is None else index / at.grid[axis] * height_width(reference)[axis]


class Rope(Rotary, name="rope"):
    """Half of the pairs read the row, and half the column."""

    def frequencies(self, layer: int, device: torch.device) -> Float[Tensor, "2 _head pair"]:
        spectrum = self.spectrum(device)[None]
        stagger = self.cfg.rope_base ** (-2 / self.cfg.d_head) if self.style.staggered else 1
        first_second: Tensor = torch.block_diag(spectrum, spectrum * stagger)[:, None]
        return first_second if self.style.row_first else first_second.flip(0)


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
