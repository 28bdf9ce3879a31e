"""Learned key and value vectors for each offset (Shaw et al., 2018), one set for each axis."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.matmul import products
from vitpe_interp.model.position.scheme import Heads, Pairs, Positions, PositionScheme
from vitpe_interp.model.position.tables import new_table

_Members = Float[Tensor, "_batch 1 key line"]  # one-hot on each axis
_Entries = Float[Tensor, "_batch query line entry"]  # one-hot among the rows' and the columns'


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

    def _lines(self, at: Positions) -> tuple[_Members, _Entries]:
        """A query's entry is the same for all keys in a row or column, so keys are grouped by line.

        Each axis has one more line, for the prefix tokens.
        """
        n_prefix, members, entries = self.cfg.n_prefix, [], []
        entry = torch.arange(self.key_table.shape[2], device=at.coordinates.device)
        cells = at.whole(at.coordinates - at.coordinates[:, :1])
        for axis, along in enumerate(cells.unbind(-1)):
            if at.moved:
                distinct = [image.unique() for image in along]
                lines = pad_sequence(distinct, batch_first=True, padding_value=int(along.min()) - 1)
            else:
                lines = torch.arange(at.grid[axis], device=along.device)[None]
            offsets = lines[:, None] - along[..., None]
            member = F.pad((offsets == 0).float(), (1, 0, n_prefix, 0))
            member[:, :n_prefix, 0].fill_(1)
            index = offsets.clamp(-self.reach, self.reach) + self.reach + 1
            chosen = F.pad(index, (1, 0, n_prefix, 0))[..., None] == entry
            members.append(member)
            entries.append(F.pad(chosen.float(), (axis * len(entry), (1 - axis) * len(entry))))
        return torch.cat(members, 2)[:, None], torch.cat(entries, 2)

    def _vectors(self, table: Tensor, at: Positions) -> Float[Tensor, "head entry d_head"]:
        gain = at.axis_gain.T.repeat_interleave(table.shape[2], 1)
        vectors: Tensor = torch.block_diag(*table[at.layer])
        return vectors * gain[..., None]

    def bias(self, at: Positions, q: Heads, k: Heads) -> Pairs:
        keys = self._vectors(self.key_table, at) * self.cfg.d_head**-0.5
        scores = torch.einsum("bqhd,hed->bqhe", q, keys.to(q))
        members, entries = self._lines(at)
        return products(torch.einsum("bqhe,bqle->bhql", scores, entries.to(q)), members.to(q))

    def values(self, at: Positions, pattern: Float[Tensor, "batch head query key"]) -> Tensor:
        members, entries = self._lines(at)
        by_line = products(pattern, members.to(pattern).mT)
        mass = torch.einsum("bhql,bqle->bqhe", by_line, entries.to(pattern))
        return torch.einsum("bqhe,hed->bqhd", mass, self._vectors(self.value_table, at).to(mass))
