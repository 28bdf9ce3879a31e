"""Learned key and value vectors for each offset (Shaw et al., 2018), one set for each axis."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Heads, Pairs, Positions, PositionScheme
from vitpe_interp.model.position.tables import new_table


class Relative(PositionScheme, name="relative"):
    """The row's vector fills the first half of a head's width, and the column's the second.

    Attributes:
        key_table: (layer, axis, entry, d_head / 2), shared by heads. Entry 0 serves every pair
            with a prefix token; the rest are key minus query from -max_offset to max_offset.
        value_table: Likewise.
    """

    has_axes = True

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.require_multiple("d_head", 2)
        self.reach = 2 if cfg.max_offset is None else cfg.max_offset
        shape = (cfg.n_layers, 2, 2 * self.reach + 2, cfg.d_head // 2)
        self.key_table, self.value_table = new_table(*shape, std=0.2), new_table(*shape, std=0.2)

    def _entries(self, at: Positions) -> Float[Tensor, "_batch query key entry"]:
        """For each pair of tokens, a one-hot choice among the row entries, then the column's."""
        n_prefix = self.cfg.n_prefix
        index = at.whole(at.offsets()).clamp(-self.reach, self.reach) + self.reach + 1
        index = F.pad(index, (0, 0, n_prefix, 0, n_prefix, 0))
        entry = torch.arange(self.key_table.shape[2], device=index.device)
        return (index[..., None] == entry).flatten(-2).float()

    def _vectors(self, table: Tensor, at: Positions) -> Float[Tensor, "head entry d_head"]:
        gain = at.axis_gain.T.repeat_interleave(table.shape[2], 1)
        vectors: Tensor = torch.block_diag(*table[at.layer])
        return vectors * gain[..., None]

    def bias(self, at: Positions, q: Heads, k: Heads) -> Pairs:
        keys = self._vectors(self.key_table, at) * self.cfg.d_head**-0.5
        scores = torch.einsum("bqhd,hed->bqhe", q, keys.to(q))
        return torch.einsum("bqhe,bqke->bhqk", scores, self._entries(at).to(q))

    def values(self, at: Positions, pattern: Float[Tensor, "batch head query key"]) -> Tensor:
        mass = torch.einsum("bhqk,bqke->bqhe", pattern, self._entries(at).to(pattern))
        return torch.einsum("bqhe,hed->bqhd", mass, self._vectors(self.value_table, at).to(mass))
