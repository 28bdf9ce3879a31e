"""How much of the stream is position: h = μ + pos + ctx + rest (Song and Zhong, 2023)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import final

import numpy as np
import torch

from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric
from vitpe_interp.metrics.cores import on_all_cores
from vitpe_interp.metrics.intervals import Estimate, jackknife
from vitpe_interp.precision import precise

_ROUNDING = 1e-12  # a variance below this share of the mean square is fp32's rounding


@final
@dataclass(frozen=True)
class PositionalComponents(SiteMetric):
    """Split the patch tokens as h[image, cell] = μ + pos[cell] + ctx[image] + rest.

    Gives `pos_variance`, `ctx_variance` and `rest_variance`, shares that sum to 1, and `pos_rank`,
    the effective rank of `pos`. A mean over n images keeps 1/n of the noise, so the `chance` of
    `pos_variance` is the share that noise alone would have. The arrays are `"pos_component"`, and
    `"pos_spectrum"`: the share of its power by 2D frequency, with zero at the centre.

    Example:
        ```python
        result = vi.measure(model, images, vi.PositionalComponents(), {"p": vi.PermuteTokens()})
        result.array("pos_component", layer=3)  # rows, columns, width
        ```
    """

    def start(self, setup: Setup) -> Accumulator:
        return _Decomposition(self.points(setup.model))


class _Decomposition(Accumulator):
    def update(self, activation: Activation) -> None:
        patches = precise(activation.patches)
        squares = [patches.square().sum(-1).mean(-1), patches.mean(1).square().sum(-1)]
        layer = activation.hook.block
        self.tally.add_by_group(
            ("tokens", layer), patches.unflatten(1, activation.grid), activation
        )
        self.tally.add_by_group(("squares", layer), torch.stack(squares, 1), activation)

    def finish(self) -> Iterator[Row | Array]:
        layers = [layer for name, layer in self.tally.grouped() if name == "tokens"]
        return chain.from_iterable(on_all_cores(self._findings, layers))

    def _findings(self, layer: int | None) -> list[Row | Array]:
        counts, tokens = self.tally.by_group(("tokens", layer))
        squares = self.tally.by_group(("squares", layer))[1]
        n_images = int(counts.sum())
        found = jackknife(_shares_and_rank, counts, tokens, squares)
        pos, ctx, rest, rank = (Estimate(*parts) for parts in zip(*found, strict=True))
        noise = max(rest.value, 0) / (n_images - 1) if n_images > 1 else np.nan
        mean = tokens.sum(0) / n_images
        component = mean - mean.mean((0, 1))
        power = np.square(np.abs(np.fft.fft2(component, axes=(0, 1)))).sum(-1)
        total = np.nan if np.isnan(rank.value) else power.sum()
        return [
            Row("pos_variance", pos.clip(0, 1), n_images, layer, chance=noise),
            Row("ctx_variance", ctx.clip(0, 1), n_images, layer),
            Row("rest_variance", rest.clip(0, 1), n_images, layer),
            Row("pos_rank", rank.clip(1, None), n_images, layer),
            Array("pos_component", component, layer),
            Array("pos_spectrum", np.fft.fftshift(power / total), layer),
        ]


def _shares_and_rank(count: float, tokens: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The three parts are orthogonal over (image, cell), so their variances add."""
    means = tokens.reshape(-1, tokens.shape[-1]) / count
    mu = means.mean(0)
    component = means - mu
    total, ctx = squares / count - mu @ mu
    pos = np.square(component).sum() / len(component)
    floor = _ROUNDING * squares[0] / count
    shares = np.array([pos, ctx, total - pos - ctx]) / (total if total > floor else np.nan)
    short = component if len(component) <= component.shape[1] else component.T
    gram = short @ short.T
    rank = np.trace(gram) ** 2 / np.square(gram).sum() if pos > floor else np.nan
    return np.append(shares, rank)
