"""Positions counted in content, not cells: our reading of SaPE² (arXiv 2505.09466)."""

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Heads, Pairs, Positions, PositionScheme
from vitpe_interp.model.position.tables import new_table
from vitpe_interp.precision import precise_device

# A line is a column for the row axis, and a row for the column axis.
_LINES = ("b head col row", "b head row col")
_MOST_SUBTRACTED = 128  # patches; beyond this a matrix product finds their distances sooner

_Line = Float[Tensor, "batch head line cell d_head"]


class Semantic(PositionScheme, name="semantic"):
    """Along each line of the grid, patch i places patch j at p_ij = Σ_{m ≥ j} sigmoid(q_i·k_m/√d).

    It reads z_ij = q_i·e[p_ij]/√d from a learned table e, interpolated linearly. The bias between
    two patches is the distance between their vectors z, summed over both axes.

    Attributes:
        rows: e for the row axis: (layer, stored rows + 1, d_head). Other grids rescale p.
        columns: Likewise.
    """

    reads_positions = False
    has_axes = True
    bias_per_image = True

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.rows, self.columns = (
            new_table(cfg.n_layers, side + 1, cfg.d_head, std=0.2) for side in cfg.stored_grid
        )

    def _vectors(
        self, q: _Line, k: _Line, table: Float[Tensor, "entry d_head"]
    ) -> Float[Tensor, "batch head line cell cell"]:
        q, last = q * self.cfg.d_head**-0.5, len(table) - 1
        gates = (q @ k.mT).float().sigmoid()
        place = gates.flip(-1).cumsum(-1).flip(-1) * (last / gates.shape[-1])
        below = place.detach().nan_to_num().floor().clamp(max=last - 1)
        read = (q @ table.to(q).T).float()
        low, high = read.gather(-1, below.long()), read.gather(-1, below.long() + 1)
        return torch.lerp(low, high, place - below)

    def bias(self, at: Positions, q: Heads, k: Heads) -> Pairs:
        distances = []
        for axis, table in enumerate((self.rows, self.columns)):
            into_lines = f"b (row col) head d -> {_LINES[axis]} d"
            q_lines, k_lines = (
                einops.rearrange(x[:, self.cfg.n_prefix :], into_lines, row=at.grid[0])
                for x in (q, k)
            )
            z = self._vectors(q_lines, k_lines, table[at.layer])
            z = einops.rearrange(z, f"{_LINES[axis]} j -> b head (row col) j")
            distances.append(_distances(z))
        row_gain, column_gain = at.axis_gain[..., None, None].unbind()
        return (row_gain * distances[0]).addcmul_(column_gain, distances[1])


def _distances(z: Float[Tensor, "batch head patch j"]) -> Float[Tensor, "batch head patch patch"]:
    if z.shape[2] <= _MOST_SUBTRACTED or precise_device(z.device) != z.device:
        return torch.cdist(z, z, compute_mode="donot_use_mm_for_euclid_dist")
    # |a|² + |b|² − 2a·b as one product, which is exact enough only in double precision.
    z = z.double()
    norm = z.square().sum(-1, keepdim=True)
    one = torch.ones_like(norm)
    squared = torch.cat([norm, one, -2 * z], -1) @ torch.cat([one, norm, z], -1).mT
    return squared.float().clamp_(min=1e-14).sqrt_()  # the floor keeps the gradient finite
