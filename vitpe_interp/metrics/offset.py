"""How much of a head's attention goes to the patch at one offset from the query."""

from dataclasses import dataclass, field
from typing import final

import torch

from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.attention import _AgainstUniform, _Pattern
from vitpe_interp.metrics.per_image import Scores


@final
@dataclass(frozen=True)
class AttentionAtOffset(_AgainstUniform):
    """`attention_at_offset`: the mean weight that a patch gives the patch at one offset from it.

    Patches with no such neighbour are left out. Chance is the weight of a uniform head.

    Args:
        offset: (rows, columns) from the query to the key: `(-1, 0)` is the patch above.
        layers: All by default.
        heads: All by default.

    Example:
        ```python
        vi.measure(model, images, vi.AttentionAtOffset(offset=(-1, 0), layers=2, heads=1))
        ```
    """

    offset: tuple[int, int] = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        offset = torch.as_tensor(self.offset)
        if offset.shape != (2,) or offset.is_floating_point():
            raise ValueError(f"offset is (rows, columns) in whole patches, not {self.offset!r}.")

    def _scores(self, pattern: _Pattern, activation: Activation) -> Scores:
        (rows, columns), (down, right) = activation.grid, map(int, self.offset)
        if abs(down) >= rows or abs(right) >= columns:
            raise ValueError(f"No two patches of a {rows}×{columns} grid are {self.offset} apart.")
        weights = pattern[..., activation.layout.patches].unflatten(3, (rows, columns))
        in_rows = weights.unflatten(2, (rows, columns)).diagonal(down, 2, 4)
        return {"attention_at_offset": in_rows.diagonal(right, 2, 3).mean((2, 3))}
