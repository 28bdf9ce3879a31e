"""A learned score for each head and offset, as in BEiT (Bao et al., 2022)."""

import torch
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Heads, Pairs, Positions, PositionScheme
from vitpe_interp.model.position.tables import new_table, resize


class RelativeBias(PositionScheme, name="relative_bias"):
    """Unclipped tables are resized bilinearly for other grids.

    Attributes:
        table: (layer, Δrow, Δcolumn, head), centred on zero, where Δ is query minus key.
        prefix_table: (layer, 3, head): prefix reads patch, patch reads prefix, prefix reads prefix.
    """

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        rows, columns = self._reach(cfg.stored_grid)
        self.table = new_table(cfg.n_layers, 2 * rows + 1, 2 * columns + 1, cfg.n_heads, std=0.02)
        self.prefix_table = new_table(cfg.n_layers, 3, cfg.n_heads, std=0.02)

    def _reach(self, grid: tuple[int, int]) -> tuple[int, int]:
        clip = self.cfg.max_offset
        return (grid[0] - 1, grid[1] - 1) if clip is None else (clip, clip)

    def bias(self, at: Positions, q: Heads, k: Heads) -> Pairs:
        rows, columns = self._reach(at.grid)
        table = resize(self.table[at.layer], (2 * rows + 1, 2 * columns + 1), "bilinear")
        d_row, d_column = at.whole(-at.offsets()).unbind(-1)
        clipped_row, clipped_column = d_row.clamp(-rows, rows), d_column.clamp(-columns, columns)
        if at.moved and self.cfg.max_offset is None:  # noqa: SIM102
            if not (torch.equal(clipped_row, d_row) and torch.equal(clipped_column, d_column)):
                raise ValueError(
                    f"Two patches are further apart than the bias table of a {at.grid[0]}×"
                    f"{at.grid[1]} grid reaches. MovePositions(..., wrap=True) keeps them on it."
                )
        n_offsets, n_prefix = table.shape[0] * table.shape[1], self.cfg.n_prefix
        index = (clipped_row + rows) * table.shape[1] + clipped_column + columns
        index = F.pad(index, (n_prefix, 0, n_prefix, 0), value=n_offsets)
        index[:, :, :n_prefix] = n_offsets + 1
        index[:, :n_prefix, :n_prefix] = n_offsets + 2
        entries = torch.cat([table.flatten(0, 1), self.prefix_table[at.layer]])
        return entries.T.index_select(1, index.flatten()).view(-1, *index.shape).transpose(0, 1)
