"""The shape of one image's cloud of patch tokens. The Gram matrix gives all of it."""

from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.metrics.cores import on_all_cores
from vitpe_interp.metrics.per_image import PerImageMetric, Scores
from vitpe_interp.metrics.seen import Seen
from vitpe_interp.precision import precise


@final
@dataclass(frozen=True)
class EffectiveRank(PerImageMetric):
    """The participation ratio (Σσ²)² / Σσ⁴ of each image's uncentred patch tokens."""

    def scores(self, seen: Seen) -> Scores:
        trace = seen.gram.diagonal(dim1=1, dim2=2).sum(-1)
        shares = seen.gram / trace[:, None, None]  # first, so that outliers cannot overflow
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

    def scores(self, seen: Seen) -> Scores:
        # Small singular values count here, and squaring them in fp32 would bury them in rounding.
        patches = seen.patches.to(precise(seen.patches.device))
        short = patches if patches.shape[1] <= patches.shape[2] else patches.mT
        singular = _eigenvalues(short @ short.mT).clamp(min=1e-300).sqrt()
        shares = singular / singular.sum(-1, keepdim=True)
        rank = torch.special.entr(shares).sum(-1).exp()
        return {"entropy_rank": rank.where(patches.flatten(1).any(1), torch.nan)}


@final
@dataclass(frozen=True)
class MeanCosine(PerImageMetric):
    """The mean cosine between an image's patch tokens, each token with itself included."""

    def scores(self, seen: Seen) -> Scores:
        return {"mean_cosine": seen.cosine.mean((1, 2))}
