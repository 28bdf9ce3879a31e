"""Finding the directions of the patch features that follow the place and not the content.

Each photo is run twice, rolled by two random offsets. The same content then lies at two places, so
the difference of its features holds no content, and no layout that photos share.
"""

import torch
from jaxtyping import Float, Float64, Int
from torch import Tensor

from vitpe_interp.hooks.draws import Draws
from vitpe_interp.memory import require_memory
from vitpe_interp.precision import precise
from vitpe_interp.region import rolled

_N_GROUPS = 10  # of images, each of which checks the directions that the others give
_STANDARD_ERRORS = 6  # by which their agreement must clear zero. The ten checks share images.
_MIN_SHARE = 0.005  # of the variance along a direction. With less, removing it costs only content.

_Features = Float[Tensor, "batch rows columns width"]
_Directions = Float64[Tensor, "rank width"]
_ByGroup = Float64[Tensor, "group direction"]


def random_offsets(draws: Draws, seed: int, grid: tuple[int, int]) -> Int[Tensor, "batch 2"]:
    """A uniform (rows, columns) for each image, which its batch has no part in."""
    drawn = draws.integers(seed, "roll", 2)
    return drawn % drawn.new_tensor(grid)


class BiasStatistics:
    """Sums over images that are seen at two offsets each, gathered a batch at a time."""

    def __init__(self, grid: tuple[int, int], width: int, device: torch.device) -> None:
        n_values = (_N_GROUPS + 6) * grid[0] * grid[1] * width + 3 * width**2
        require_memory(8 * n_values, device, "Fitting Debias", "Fit it at a smaller size.")
        zero = precise(torch.zeros((), device=device))
        self.changes = zero.new_zeros(_N_GROUPS, grid[0] * grid[1], width)
        self.counts = [0] * _N_GROUPS
        self.total, self.products = zero.new_zeros(width), zero.new_zeros(width, width)

    def add(self, first: _Features, second: _Features, apart: Int[Tensor, "batch 2"]) -> None:
        """Add the features of two rolls, of which `second` has moved by `apart` more cells."""
        first, second = precise(first), precise(second)
        # Each patch less the same content at its other place. That place is uniform on the grid,
        # so the mean over images is the cell's own part less the mean of all cells.
        change = first - rolled(second, -apart, (0, 1)) + second - rolled(first, apart, (0, 1))
        for image in change.flatten(1, 2) / 2:
            group = sum(self.counts) % _N_GROUPS
            self.changes[group] += image
            self.counts[group] += 1
        tokens = first.flatten(0, 2)
        self.total += tokens.sum(0)
        self.products += tokens.T @ tokens

    @property
    def mean(self) -> Float64[Tensor, " width"]:
        """Of the features, over images and cells."""
        return self.total / (sum(self.counts) * self.changes.shape[1])

    def directions(self) -> _Directions:
        """Orthonormal directions of the positional part, from the strongest to the weakest."""
        return principal_directions(self.changes.sum(0))

    def clear_directions(self) -> _Directions:
        """Those that hold on other images, and that position has a fair share of."""
        directions, (variances, agreements) = self.directions(), self._held_out()
        is_clear = agreements.mean(0) > _STANDARD_ERRORS * agreements.std(0) / _N_GROUPS**0.5
        second = self.products / (sum(self.counts) * self.changes.shape[1])
        whole = ((directions @ (second - self.mean.outer(self.mean))) * directions).sum(1)
        return directions[is_clear & (variances.mean(0) > _MIN_SHARE * whole)]

    def _held_out(self) -> tuple[_ByGroup, _ByGroup]:
        """Along each direction that the other groups give, how each group's map bears theirs out.

        Returns:
            The covariance of the two maps over the cells, and their correlation. Their noise is
            independent, so on average the covariance is the positional variance alone.
        """
        total, n_images = self.changes.sum(0), sum(self.counts)
        covariances, correlations = [], []
        for own, count in zip(self.changes, self.counts, strict=True):
            others = (total - own) / (n_images - count)
            directions = principal_directions(others)
            fitted, seen = others @ directions.T, own @ directions.T / count
            covariances.append((fitted * seen).mean(0))
            correlations.append(torch.cosine_similarity(fitted, seen, dim=0))
        return torch.stack(covariances), torch.stack(correlations)


def principal_directions(cells: Float64[Tensor, "patch width"]) -> _Directions:
    """Those of the centred `cells`, which span one dimension fewer than there are cells."""
    directions: Tensor = torch.linalg.svd(cells - cells.mean(0), full_matrices=False).Vh
    return directions[: len(cells) - 1]
