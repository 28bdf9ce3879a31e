"""One learned vector for each cell."""

import torch

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Positions, PositionScheme, Table
from vitpe_interp.model.position.tables import new_table, resize


class Learned(PositionScheme, name="learned"):
    """Other grids resize the cells' rows, and leave the prefix tokens' rows alone."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        rows, columns = cfg.stored_grid
        self.n_prefix = cfg.n_prefix if cfg.prefix_position == "learned" else 0
        self.table = new_table(self.n_prefix + rows * columns, cfg.d_model, std=cfg.table_init_std)

    def embed(self, at: Positions) -> Table:
        prefix, stored = self.table[: self.n_prefix], self.table[self.n_prefix :]
        cfg = self.cfg
        how = cfg.table_interpolation, cfg.table_antialias, cfg.table_align_corners
        table = resize(stored.unflatten(0, cfg.stored_grid), at.grid, *how)
        patches = table[at.cells().unbind(-1)] if at.moved else table.flatten(0, 1)[None]
        return torch.cat([prefix.expand(len(patches), -1, -1), patches], 1)
