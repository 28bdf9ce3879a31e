"""The shape of one image's cloud of patch tokens."""

from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.matmul import products
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.cores import on_all_cores
from vitpe_interp.metrics.per_image import PerImageMetric, Scores
from vitpe_interp.precision import precise


@final
@dataclass(frozen=True)
class EffectiveRank(PerImageMetric):
    """The participation ratio (Σσ²)² / Σσ⁴ of each image's uncentred patch tokens."""

    def scores(self, activation: Activation) -> Scores:
        channels = activation.patches.mT  # their products have the same eigenvalues as the tokens'
        is_tall = channels.shape[2] > 2 * channels.shape[1]
        gram = products(channels, channels) if is_tall else activation.gram
        trace = gram.diagonal(dim1=1, dim2=2).sum(-1)
        shares = gram / trace[:, None, None]  # first, so that outliers cannot overflow
        return {"effective_rank": 1 / shares.square().sum((1, 2))}


def _eigenvalues(gram: Float[Tensor, "batch n n"]) -> Float[Tensor, "batch n"]:
    if not gram.is_cpu:
        return torch.linalg.eigvalsh(gram)  # type: ignore[no-any-return]
    # torch shares each small matrix among the cores, which is slower than using one.
    parts = np.array_split(gram.numpy(), torch.get_num_threads())
    return torch.from_numpy(np.concatenate(on_all_cores(np.linalg.eigvalsh, parts)))


@final
@dataclass(frozen=True)
class EntropyRank(PerImageMetric):
    """exp of the entropy of σ/Σσ. Some papers call this effective rank; it is far larger."""

    def scores(self, activation: Activation) -> Scores:
        # Small singular values count here, and squaring them in fp32 would bury them in rounding.
        patches = precise(activation.patches)
        short = patches if patches.shape[1] <= patches.shape[2] else patches.mT
        singular = _eigenvalues(short @ short.mT).clamp(min=1e-300).sqrt()
        shares = singular / singular.sum(-1, keepdim=True)
        rank = torch.special.entr(shares).sum(-1).exp()
        return {"entropy_rank": rank.where(patches.flatten(1).any(1), torch.nan)}


@final
@dataclass(frozen=True)
class MeanCosine(PerImageMetric):
    """The mean cosine between an image's patch tokens, each token with itself included."""

    def scores(self, activation: Activation) -> Scores:
        norms = activation.patches.norm(dim=-1)  # a zero token has cosine 0 with everything
        weights = norms.reciprocal().where(norms != 0, 0) / norms.shape[1]
        return {"mean_cosine": (weights[:, None] @ activation.patches).square().sum((1, 2))}
