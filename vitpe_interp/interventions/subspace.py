"""The positional subspace: the part of each cell's mean that stands above its sampling noise.

A mean over n images keeps noise of covariance C/n, where C is the covariance of the rest. An edit
that used the raw means would write that noise into every image, as a new code for the cell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float64
from torch import Tensor

from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.point import Hook
from vitpe_interp.memory import require_memory
from vitpe_interp.precision import precise
from vitpe_interp.streaming import read_images
from vitpe_interp.token_layout import TokenLayout
from vitpe_interp.vit import HookedViT

_N_GROUPS = 10  # of images, whose differences are noise alone
# Below these, what is left is fp32's rounding.
_MIN_VARIANCE = 1e-12  # of a channel, relative to its mean square
_MIN_EIGENVALUE = 1e-9  # of a covariance of standardised channels

_Cells = Float64[Tensor, "patch width"]


class Whitening(NamedTuple):
    """`x @ forward` has the identity as its covariance, and `... @ backward` undoes that."""

    forward: Float64[Tensor, "width direction"]
    backward: Float64[Tensor, "direction width"]


@dataclass
class CellStatistics:
    """Sums over images of the tokens at one point, which `add` gathers a batch at a time.

    Args:
        n_images: How many images it will see.
    """

    n_images: int

    def __post_init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts = [0] * min(_N_GROUPS, self.n_images)
        self.layout: TokenLayout

    def add(self, x: Tensor, hook: Hook) -> None:
        self.name, self.layout = hook.name, hook.run.layout
        patches = precise(hook.patches(x, self.layout))
        patches = patches.reshape(len(x), self.layout.n_patches, -1)
        if not self.sums:
            self._start(patches)
        contexts = patches.mean(1)
        centred = (patches - contexts[:, None]).flatten(0, 1)
        for name, rows in (("within", centred), ("between", contexts)):
            self.sums[name] += rows.T @ rows
        for image in patches:
            group = sum(self.counts) % len(self.counts)
            self.sums["groups"][group] += image
            self.counts[group] += 1

    def _start(self, patches: Float64[Tensor, "batch patch width"]) -> None:
        n_patches, width = patches.shape[1:]
        needed = 2 + math.ceil(2 * width / max(1, n_patches - 1))
        if self.n_images < needed:
            raise ValueError(
                f"Telling position from noise in the {width} channels of {self.name} takes "
                f"{needed} images or more on this grid, and there are {self.n_images}."
            )
        square = (width, width)
        shapes = {"groups": (_N_GROUPS, n_patches, width), "within": square, "between": square}
        n_bytes = 24 * sum(map(math.prod, shapes.values()))  # with the copies that solving makes
        require_memory(n_bytes, patches.device, f"Fitting at {self.name}", "Take a narrower site.")
        self.sums = {name: patches.new_zeros(shape) for name, shape in shapes.items()}

    @property
    def mean(self) -> Float64[Tensor, " width"]:
        """Over images and cells."""
        return self.sums["groups"].sum(0).mean(0) / self.n_images

    @property
    def raw_component(self) -> _Cells:
        """Each cell's mean less the global mean, noise included."""
        return self.sums["groups"].sum(0) / self.n_images - self.mean

    def component(self) -> tuple[_Cells, int]:
        """The positional component above its noise, and its rank."""
        patterns = self.patterns()
        return patterns @ (patterns.T @ self.raw_component), patterns.shape[1]

    def patterns(
        self, among: Float64[Tensor, "patch _"] | None = None
    ) -> Float64[Tensor, "patch rank"]:
        """Orthonormal patterns over the cells, along which the means stand above their noise.

        Args:
            among: Look only in the span of these orthonormal, centred patterns.
        """
        means, n_images = self.raw_component, self.n_images
        n_patterns, width = len(means) - 1 if among is None else among.shape[1], means.shape[1]
        draws = torch.cat([means[None], self._noises()]) * n_images**0.5
        draws = draws if among is None else among.T @ draws
        freedom = (n_images - 1) * (len(means) - 1)
        rest = (self.sums["within"] - draws[0].T @ draws[0]) / freedom
        whitened = draws @ self._whitening(rest, floored=True).forward
        # The covariance was estimated from the noises too, and not from the means: undo that.
        noise = torch.linalg.svdvals(whitened[1:]).max()
        noise = noise / (1 - noise**2 / freedom).clamp(min=_MIN_EIGENVALUE).sqrt()
        # White noise reaches √P + √D (Marchenko and Pastur). Neighbouring patches of a photo are
        # alike, which lifts a few directions above that, so the noise is measured too.
        margin = 1 + 1 / (len(draws) - 1)  # a ninth, or more where there are few draws of it
        edge = margin * max(n_patterns**0.5 + width**0.5, float(noise))
        found, singular, _ = torch.linalg.svd(whitened[0], full_matrices=False)
        kept: Tensor = found[:, singular > edge]
        return kept if among is None else among @ kept

    def whitening(self) -> Whitening:
        """Of the tokens of all cells and images together, less directions that do not vary."""
        return self._whitening(self._covariance(), floored=False)

    def _noises(self) -> Float64[Tensor, "draw patch width"]:
        """Contrasts between groups of images. Each has the noise of the means, and no signal."""
        counts = self.sums["groups"].new_tensor(self.counts)
        contrasts = torch.linalg.svd(counts.sqrt()[None]).Vh[1:] / (counts * self.n_images).sqrt()
        noises = torch.tensordot(contrasts, self.sums["groups"][: len(counts)], 1)
        return torch.sub(noises, noises.mean(1, keepdim=True))

    def _covariance(self) -> Float64[Tensor, "width width"]:
        second = self.sums["within"] / self.layout.n_patches + self.sums["between"]
        return second / self.n_images - self.mean.outer(self.mean)

    def _whitening(self, covariance: Float64[Tensor, "width width"], floored: bool) -> Whitening:
        """Directions with no variance are dropped, or with `floored` given a tiny one."""
        variance = self._covariance().diagonal()
        scale = variance.rsqrt().where(variance > _MIN_VARIANCE * self.mean.square(), 0)
        values, vectors = torch.linalg.eigh(covariance * scale.outer(scale))
        kept = slice(None) if floored else values > _MIN_EIGENVALUE
        roots, vectors = values[kept].clamp(min=_MIN_EIGENVALUE).sqrt(), vectors[:, kept]
        deviation = scale.reciprocal().where(scale > 0, 0)
        return Whitening(scale[:, None] * vectors / roots, (vectors * roots).T * deviation)


def cell_statistics(
    model: HookedViT,
    images: Images,
    names: Sequence[str],
    interventions: Interventions,
    size: Size | None,
) -> dict[str, CellStatistics]:
    """The statistics of each of these points, from one pass over `images`."""
    found = {name: CellStatistics(len(images)) for name in names}
    read_images(model, images, {name: found[name].add for name in names}, interventions, size)
    for name, statistics in found.items():
        require_finite(statistics.sums["within"], name)
    return found


def require_finite(statistic: Tensor, name: str) -> None:
    if not statistic.isfinite().all():
        raise ValueError(f"Activations are not finite at {name}, so nothing can be fitted there.")
