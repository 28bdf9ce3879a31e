"""The base of all position schemes, and the positions that they read."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from vitpe_interp.config import HookedViTConfig

Stream = Float[Tensor, "batch token d_model"]
Heads = Float[Tensor, "batch token head d_head"]
# In these, an axis of size 1 stands for every image, or every head.
Table = Float[Tensor, "_batch _token d_model"]
Angles = Float[Tensor, "_batch _token _head pair"]
Pairs = Float[Tensor, "_batch _head _query _key"]

SIGNALS = ("embed", "angles", "bias", "values", "stream")
SCHEMES: dict[str, type["PositionScheme"]] = {}


def grid_coordinates(grid: tuple[int, int], device: torch.device) -> Float[Tensor, "patch 2"]:
    """The (row, column) of each cell, in raster order."""
    axes = [torch.arange(side, device=device, dtype=torch.float32) for side in grid]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 1)


@dataclass(frozen=True)
class Positions:
    """Where the patches are said to be. Every scheme reads this, so one edit moves them all.

    Attributes:
        coordinates: (row, column) of each patch, as `hook_positions` left them.
        grid: (rows, columns) of this pass.
        gain: Ones, unless `ScalePE` was given an axis: a factor for (axis, head, rotary pair).
        moved: Whether the coordinates may differ from the grid's own.
        layer: The block that is asking.
    """

    coordinates: Float[Tensor, "_batch patch 2"]
    grid: tuple[int, int]
    gain: Float[Tensor, "2 head pair"]
    moved: bool = False
    layer: int = 0

    @property
    def axis_gain(self) -> Float[Tensor, "2 head"]:
        """`gain` for schemes that are not rotary."""
        return self.gain[..., 0]

    def offsets(self) -> Float[Tensor, "_batch query key 2"]:
        """The key's coordinates minus the query's."""
        return self.coordinates[:, None] - self.coordinates[:, :, None]

    def whole(self, values: Float[Tensor, "*shape 2"]) -> Int[Tensor, "*shape 2"]:
        """Coordinates or offsets as indices into a table."""
        if self.moved and not torch.equal(values, values.round()):
            raise ValueError("A learned table has no entry between cells: positions must be whole.")
        return values.long()

    def cells(self) -> Int[Tensor, "_batch patch 2"]:
        """The coordinates as indices into a table with one entry for each cell of the grid."""
        cells = self.whole(self.coordinates)
        if self.moved and (off := ((cells < 0) | (cells >= cells.new_tensor(self.grid)))).any():
            raise ValueError(
                f"Position {tuple(cells[off.any(-1)][0].tolist())} is off the table's "
                f"{self.grid[0]}×{self.grid[1]} grid. MovePositions(..., wrap=True) wraps it round."
            )
        return cells


class PositionScheme(nn.Module):
    """A way of encoding position. Name it, and define one or more of its five signals.

    A signal may leave out the prefix tokens, which then get zeros. The model gains the hook point
    of each signal that is defined, and `ScalePE` and `AblatePE` act there.

    Example:
        ```python
        class Checkerboard(vi.PositionScheme, name="checkerboard"):
            def embed(self, at):
                parity = at.coordinates.sum(-1, keepdim=True) % 2
                return parity.expand(-1, -1, self.cfg.d_model)

        vi.HookedViT(vi.HookedViTConfig(pos_encoding="checkerboard"))
        ```

    Attributes:
        reads_positions: Whether it reads `at.coordinates`, so that `MovePositions` acts on it.
        has_axes: Whether it multiplies its row and column parts by `at.gain`.
        bias_per_image: Whether its bias depends on content. A CPU then takes fewer images at once.
        n_held: How many of the stream's last channels it owns. Nothing else is embedded there,
            and what a block writes there is taken back.
    """

    name: ClassVar[str]
    reads_positions: ClassVar[bool] = True
    has_axes: ClassVar[bool] = False
    bias_per_image: ClassVar[bool] = False
    n_held: int = 0

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is None:
            return
        if name == "none" or (name in SCHEMES and SCHEMES[name].__module__.startswith(__package__)):
            raise ValueError(f"{name!r} is a built-in position scheme. Choose another name.")
        cls.name = name
        SCHEMES[name] = cls

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.cfg, own = cfg, type(self)
        self.defined = tuple(s for s in SIGNALS if getattr(own, s) != getattr(PositionScheme, s))

    def forward(self, signal: str, at: Positions, *inputs: Tensor) -> Tensor:
        """One of the five signals. The model asks through this, so that PyTorch's hooks fire."""
        out: Tensor = getattr(self, signal)(at, *inputs)
        return out

    def acts_in(self, layer: int) -> bool:
        """Whether its signals inside blocks are present in this one."""
        return True

    def embed(self, at: Positions) -> Table:
        """What to add to the embedding: `hook_pos_embed`."""
        raise NotImplementedError

    def angles(self, at: Positions) -> Angles:
        """How far to rotate each pair of query and key channels: `hook_rot_angles`."""
        raise NotImplementedError

    def bias(self, at: Positions, q: Heads, k: Heads) -> Pairs:
        """What to add to the scaled scores: `hook_pos_bias`. `q` and `k` are not yet rotated."""
        raise NotImplementedError

    def values(self, at: Positions, pattern: Float[Tensor, "batch head query key"]) -> Tensor:
        """What to add to `z`, as (batch, token, head, d_head): `hook_pos_values`.

        `pattern` need not be contiguous.
        """
        raise NotImplementedError

    def stream(self, at: Positions, resid: Stream) -> Table:
        """What to add to the stream at the end of a block: `hook_pos_out`."""
        raise NotImplementedError

    def require_multiple(self, setting: str, of: int) -> None:
        """Raise unless a width in the config splits as this scheme needs."""
        if (width := getattr(self.cfg, setting)) % of:
            raise ValueError(f"{self.name} needs a {setting} that {of} divides, not {width}.")
