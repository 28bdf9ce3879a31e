"""The shape of one image's cloud of patch tokens."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.matmul import products
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.cores import on_all_cores
from vitpe_interp.metrics.per_image import PerImageMetric, Scores
from vitpe_interp.metrics.regional import NO_OUTLIERS, Kept, RegionalMetric, outliers
from vitpe_interp.precision import precise

_Patches = Float[Tensor, "batch patch width"]


@dataclass(frozen=True)
class _Rank(RegionalMetric, PerImageMetric):
    """A rank of all the patches, and of those that are no outliers."""

    name: ClassVar[str]

    @abstractmethod
    def _rank(self, patches: _Patches) -> Float[Tensor, " batch"]: ...

    def _of_all(self, activation: Activation) -> Float[Tensor, " batch"]:
        return self._rank(activation.patches)

    def scores(self, activation: Activation) -> Scores:
        def rank(rows: Tensor | slice, kept: Kept) -> Tensor:  # a token of zeros adds no rank
            return self._rank(activation.patches[rows] * kept[rows][..., None])

        inside = self.in_region(activation)
        plain = self._of_all(activation) if self.region is None else rank(slice(None), inside)
        dropped, typical = outliers(activation) & inside, plain.clone()
        if len(rows := dropped.any(1).nonzero()[:, 0]):
            typical[rows.to(typical.device)] = rank(rows, inside & ~dropped)
        return {self.name: plain, self.name + NO_OUTLIERS: typical}


@final
@dataclass(frozen=True)
class EffectiveRank(_Rank):
    """`effective_rank`: the participation ratio (Σσ²)² / Σσ⁴ of an image's uncentred patch tokens.

    A few tokens of huge norm take it to about 1. `effective_rank_no_outliers` leaves out the
    tokens whose norm is over 3 times their image's median.

    Args:
        site: Any point with a token axis.
        layers: All by default.
        region: Only these patches: a `Region`, a boolean mask of the grid, or one for each image.
    """

    name = "effective_rank"

    def _of_all(self, activation: Activation) -> Float[Tensor, " batch"]:
        n_patches, width = activation.patches.shape[1:]
        is_tall = n_patches > 2 * width  # if not, other metrics may have the products already
        return self._rank(activation.patches) if is_tall else _participation(activation.gram)

    def _rank(self, patches: _Patches) -> Float[Tensor, " batch"]:
        return _participation(products(_short(patches), _short(patches)))


def _short(patches: _Patches) -> Tensor:
    """The tokens or the channels, whichever are fewer. Their products have the same eigenvalues."""
    return patches if patches.shape[1] <= patches.shape[2] else patches.mT


def _participation(gram: Float[Tensor, "batch n n"]) -> Float[Tensor, " batch"]:
    trace = gram.diagonal(dim1=1, dim2=2).sum(-1)
    shares = gram / trace[:, None, None]  # first, so that outliers cannot overflow
    return shares.square().sum((1, 2)).reciprocal()


@final
@dataclass(frozen=True)
class EntropyRank(_Rank):
    """`entropy_rank`: exp of the entropy of σ/Σσ, which some papers call effective rank.

    It is far larger than `EffectiveRank`, and likewise has an `entropy_rank_no_outliers`.

    Args:
        site: Any point with a token axis.
        layers: All by default.
        region: Only these patches: a `Region`, a boolean mask of the grid, or one for each image.
    """

    name = "entropy_rank"

    def _rank(self, patches: _Patches) -> Float[Tensor, " batch"]:
        # Small singular values count here, and squaring them in fp32 would bury them in rounding.
        short = _short(precise(patches))
        singular = _eigenvalues(short @ short.mT).clamp(min=1e-300).sqrt()
        shares = singular / singular.sum(-1, keepdim=True)
        rank: Tensor = torch.special.entr(shares).sum(-1).exp()
        return rank.where(short.flatten(1).any(1), torch.nan)


def _eigenvalues(gram: Float[Tensor, "batch n n"]) -> Float[Tensor, "batch n"]:
    if not gram.is_cpu or gram.requires_grad:
        return torch.linalg.eigvalsh(gram)  # type: ignore[no-any-return]
    # torch shares each small matrix among the cores, which is slower than using one.
    parts = np.array_split(gram.numpy(), torch.get_num_threads())
    return torch.from_numpy(np.concatenate(on_all_cores(np.linalg.eigvalsh, parts)))


@final
@dataclass(frozen=True)
class MeanCosine(RegionalMetric, PerImageMetric):
    """`mean_cosine`: the mean cosine between an image's patch tokens, each with itself included.

    Args:
        site: Any point with a token axis.
        layers: All by default.
        region: Only these patches: a `Region`, a boolean mask of the grid, or one for each image.
    """

    def scores(self, activation: Activation) -> Scores:
        inside, norms = self.in_region(activation), activation.norms
        weights = norms.reciprocal().where(inside & (norms != 0), 0) / inside.sum(1, keepdim=True)
        return {"mean_cosine": (weights[:, None] @ activation.patches).square().sum((1, 2))}
