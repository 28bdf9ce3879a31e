"""A learned table for rows and another for columns."""

import torch

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Positions, PositionScheme, Table
from vitpe_interp.model.position.tables import new_table, resize


class Factorized(PositionScheme, name="factorized"):
    """The row's vector fills the first half of the width, and the column's the second."""

    has_axes = True

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.require_multiple("d_model", 2)
        self.rows, self.columns = (
            new_table(side, cfg.d_model // 2, std=cfg.table_init_std) for side in cfg.stored_grid
        )

    def embed(self, at: Positions) -> Table:
        cells, halves = at.cells(), []
        for axis, stored in enumerate((self.rows, self.columns)):
            table = resize(stored[None], (1, at.grid[axis]), antialias=self.cfg.table_antialias)[0]
            halves.append(table[cells[..., axis]] * at.axis_gain[axis, 0])
        return torch.cat(halves, -1)
