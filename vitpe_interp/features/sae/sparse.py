"""Products with a code that has only k entries a token, without ever making it dense."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor
from torch.nn import functional as F


def top_k(scores: Shaped[Tensor, "token feature"], k: int) -> Int[Tensor, "token k"]:
    """Which k features score highest on each token, in no order.

    They all lie in the k groups whose maxima are highest, so two short searches replace a long one.
    """
    n_tokens, n_features = scores.shape
    size = max(n for n in range(1, int((n_features / k) ** 0.5) + 2) if n_features % n == 0)
    if size < 3:
        return scores.topk(k, sorted=False).indices
    n_groups = n_features // size
    grouped = scores.view(n_tokens, size, n_groups)
    groups = grouped.amax(1).topk(k, sorted=False).indices
    candidates = grouped.gather(2, groups[:, None].expand(-1, size, -1)).flatten(1)
    chosen = candidates.topk(k, sorted=False).indices
    rows = chosen // k
    return groups.gather(1, chosen - k * rows) + n_groups * rows


def combine(
    features: Int[Tensor, "token k"],
    values: Float[Tensor, "token k"],
    directions: Float[Tensor, "feature width"],
) -> Float[Tensor, "token width"]:
    """`codes @ directions`."""
    return F.embedding_bag(features, directions, per_sample_weights=values, mode="sum")


class ByFeature(NamedTuple):
    """The entries of a code, regrouped from token by token to feature by feature."""

    order: Int[Tensor, " entry"]
    tokens: Int[Tensor, " entry"]
    starts: Int[Tensor, " feature"]

    @classmethod
    def of(cls, features: Int[Tensor, "token k"], n_features: int) -> "ByFeature":
        ordered, order = features.flatten().sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(n_features, device=features.device))
        return cls(order, order // features.shape[1], starts)

    def collect(
        self, values: Float[Tensor, "token k"], rows: Float[Tensor, "token width"]
    ) -> Float[Tensor, "feature width"]:
        """`codes.T @ rows`, where the codes hold `values`."""
        weights = values.flatten()[self.order]
        return F.embedding_bag(
            self.tokens, rows, self.starts, per_sample_weights=weights, mode="sum"
        )

    def total(self, values: Float[Tensor, "token k"]) -> Float[Tensor, " feature"]:
        """`codes.sum(0)`, where the codes hold `values`."""
        return self.collect(values, values.new_ones(len(values), 1))[:, 0]
