"""What an activation owes to its cell, whatever is shown there.

A cell's mean over photos is no measure of that. Photos share a layout, and a mean of few images
keeps their content. So each image is run twice, with its patches rolled round the grid by two
random offsets. The difference of the runs, with their content lined up, holds no content: it is the
position less a rolled copy of itself, which least squares undoes one spatial frequency at a time.
The estimate has no bias, and in a model that cannot tell its cells apart it is zero.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.memory import require_memory
from vitpe_interp.model.call import Call, CallOptions
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.network import Pixels
from vitpe_interp.precision import widened
from vitpe_interp.region import rolled
from vitpe_interp.token_layout import TokenLayout

MIN_PAIRS = 2  # one gap cannot reach every cell of a grid
_N_DESIGNS = 256  # sets of gaps, of which the most informative is used

_Grid = tuple[int, int]
_Offsets = Int[Tensor, "batch 2"]


class MeanAndPosition(NamedTuple):
    """Two parts of an activation. A prefix token has a mean of its own, and no position."""

    mean: Float[Tensor, "estimate token head d_head"]
    position: Float[Tensor, "estimate token head d_head"]


class RolledRuns:
    """Independent estimates of the mean and position at some points, a batch of images at a time.

    Args:
        names: Points with the axes (batch, token, head, d_head).
        n_estimates: How many. They take the images in turn.
        n_pairs: The pairs of runs behind each.
    """

    def __init__(
        self,
        model: Hookable,
        names: Sequence[str],
        interventions: Interventions,
        n_estimates: int,
        n_pairs: int,
        seed: int = 0,
    ) -> None:
        self.model, self.names, self.interventions = model, names, interventions
        self.n_estimates, self.n_pairs = n_estimates, n_pairs
        generator = torch.Generator().manual_seed(seed)
        self._starts = torch.randint(2**30, (n_estimates * n_pairs, 2), generator=generator)
        self._pairs = torch.arange(0)  # those of the present batch
        self._sums: dict[str, Tensor] = {}
        self._layout: TokenLayout
        self.n_left = n_estimates * n_pairs

    def add(self, x: Pixels, rows: BatchRows, edited_pixels: bool = False) -> None:
        """Run a pair for each image of `x`, or as many as are left.

        Args:
            edited_pixels: `x` comes from `hook_input`, so the edits there are not made again.
        """
        n, done = min(len(x), self.n_left), len(self._starts) - self.n_left
        self._pairs, twice = torch.arange(done, done + n), torch.arange(n).repeat(2)
        rows = BatchRows(rows.indices[twice], rows.n_images)
        options: CallOptions = {"interventions": self.interventions, "image_ids": rows.indices}
        call = Call(self.model, x[:n].repeat(2, 1, 1, 1), options | {"rows": rows})
        if edited_pixels:
            call.run.hooks.pop("hook_input", None)
        call.at("hook_patch_embed").edits.append(self._roll)
        call.read(dict.fromkeys(self.names, self._read))
        self.n_left -= n

    def _gaps(self, grid: _Grid) -> _Offsets:
        """How much further the first run of each pair is rolled than the second."""
        return _design(grid, self.n_pairs)[self._pairs // self.n_estimates]

    def _roll(self, content: Float[Tensor, "batch patch d_model"], hook: Hook) -> Tensor:
        starts, grid = self._starts[self._pairs], hook.run.grid
        return _rolled(content, torch.cat([starts + self._gaps(grid), starts]), grid)

    def _read(self, tensor: Tensor, hook: Hook) -> None:
        """Row 0 of a sum is for the mean patch. The prefix tokens and the patches follow."""
        self._layout = layout = hook.run.layout
        first, second = widened(tensor).chunk(2)
        both, gaps, patches = (first + second) / 2, self._gaps(layout.grid), layout.patches
        change = first[:, patches] - _rolled(second[:, patches], gaps, layout.grid)
        parts = [both[:, patches].mean(1, keepdim=True), both[:, : layout.n_prefix]]
        values = torch.cat([*parts, change - _rolled(change, -gaps, layout.grid)], 1)
        if hook.name not in self._sums:
            n_bytes = 3 * self.n_estimates * values[0].nbytes * (len(self.names) - len(self._sums))
            require_memory(n_bytes, values.device, "Estimating position", "Ask for fewer layers.")
            self._sums[hook.name] = values.new_zeros(self.n_estimates, *values.shape[1:])
        estimates = (self._pairs % self.n_estimates).to(values.device)
        self._sums[hook.name].index_add_(0, estimates, values)

    def solve(self, name: str) -> MeanAndPosition:
        """The estimates at one point, once no pair is left."""
        sums, layout = self._sums.pop(name), self._layout
        patch, prefix, changes = sums.split([1, layout.n_prefix, layout.n_patches], 1)
        mean = torch.cat([prefix, patch.expand_as(changes)], 1) / self.n_pairs
        gain = 1 / _information(layout.grid, _design(layout.grid, self.n_pairs))
        gain[0, 0] = 0  # what all cells share is the mean
        on_grid = changes.cpu().unflatten(1, layout.grid)
        spectrum = torch.fft.rfft2(on_grid, dim=(1, 2)) * gain[..., None, None].to(on_grid)
        cells = torch.fft.irfft2(spectrum, layout.grid, dim=(1, 2)).flatten(1, 2).to(sums.device)
        return MeanAndPosition(mean, torch.cat([torch.zeros_like(prefix), cells], 1))


def _rolled(
    patches: Float[Tensor, "batch patch *width"], by: _Offsets, grid: _Grid
) -> Float[Tensor, "batch patch *width"]:
    """Each image's patches, moved down and right by its own offset, and wrapped round."""
    return rolled(torch.unflatten(patches, 1, grid), by, (0, 1)).flatten(1, 2)


def _information(
    grid: _Grid, gaps: Int[Tensor, "*design pair 2"]
) -> Float[Tensor, "*design row column"]:
    """How strongly pairs with these gaps see each spatial frequency."""
    down, across = torch.fft.fftfreq(grid[0])[:, None], torch.fft.rfftfreq(grid[1])
    turns = gaps[..., 0, None, None] * down + gaps[..., 1, None, None] * across
    return (2 - 2 * torch.cos(2 * math.pi * turns)).sum(-3)


@lru_cache(maxsize=8)
def _design(grid: _Grid, n_pairs: int) -> Int[Tensor, "pair 2"]:
    """Gaps that see every frequency well."""
    drawn = torch.randint(2**30, (_N_DESIGNS, n_pairs, 2), generator=torch.Generator())
    drawn[0, :MIN_PAIRS] = torch.eye(2)  # so that one design, at least, misses no frequency
    gaps = drawn % torch.tensor(grid)
    return gaps[(1 / _information(grid, gaps).flatten(1)[:, 1:]).sum(1).argmin()]
