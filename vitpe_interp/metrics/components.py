"""How much of the stream is position: h = μ + pos + ctx + rest (Song and Zhong, 2023)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import final

import numpy as np
import torch

from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup
from vitpe_interp.metrics.cores import on_all_cores
from vitpe_interp.metrics.intervals import Estimate, jackknife
from vitpe_interp.metrics.regional import NO_OUTLIERS, RegionalMetric, outliers
from vitpe_interp.precision import precise

_ROUNDING = 1e-12  # a variance below this share of the mean square is fp32's rounding


@final
@dataclass(frozen=True)
class PositionalComponents(RegionalMetric):
    """Split the patch tokens as h[image, cell] = μ + pos[cell] + ctx[image] + rest.

    Gives `pos_variance`, `ctx_variance` and `rest_variance`, shares that sum to 1, and `pos_rank`,
    the effective rank of `pos`. A mean over n images keeps 1/n of the noise, so the `chance` of
    `pos_variance` is the share that noise alone would have. The arrays are `"pos_component"`, and
    `"pos_spectrum"`: the share of its power by 2D frequency, with zero at the centre.

    A few tokens of huge norm that keep to fixed cells can make up nearly all of `pos_variance`.
    `pos_variance_no_outliers` leaves out those whose norm is over 3 times their image's median.

    Args:
        site: Any point with a token axis.
        layers: All by default.
        region: Only these cells: a `Region` or a boolean mask of the grid. `pos` is zero elsewhere.

    Example:
        ```python
        result = vi.measure(model, images, vi.PositionalComponents(), {"p": vi.PermuteTokens()})
        result.array("pos_component", layer=3)  # rows, columns, width
        ```
    """

    def start(self, setup: Setup) -> Accumulator:
        if np.ndim(self.region) > 2:  # type: ignore[arg-type]
            raise ValueError("PositionalComponents needs one region for all the images.")
        return _Decomposition(self, self.points(setup.model))


class _Decomposition(Accumulator):
    def __init__(self, metric: PositionalComponents, points: Sequence[str]) -> None:
        super().__init__(points)
        self.metric = metric

    def update(self, activation: Activation) -> None:
        inside = self.metric.in_region(activation)[0]
        self.tally.kept["inside"] = [inside.view(activation.grid).cpu()]
        cells = slice(None) if self.metric.region is None else inside
        patches = precise(activation.patches[:, cells])
        typical = precise(~outliers(activation)[:, cells])
        squares = torch.linalg.vector_norm(patches, dim=-1).square()
        typical_tokens, n_typical = patches * typical[..., None], typical.sum(1).clamp(min=1)
        typical_squares = [
            (squares * typical).sum(1),
            typical_tokens.sum(1).square().sum(1) / n_typical,
        ]
        sums = {
            "tokens": patches,
            "squares": torch.stack([squares.mean(-1), patches.mean(1).square().sum(-1)], 1),
            "typical tokens": typical_tokens,
            "typical counts": typical,
            "typical squares": torch.stack(typical_squares, 1),
        }
        for name, values in sums.items():
            self.tally.add_by_group((name, activation.hook.block), values, activation)

    def finish(self) -> Iterator[Row | Array]:
        layers = [layer for name, layer in self.tally.grouped() if name == "tokens"]
        return chain.from_iterable(on_all_cores(self._findings, layers))

    def _findings(self, layer: int | None) -> list[Row | Array]:
        def sums(*names: str) -> list[np.ndarray]:
            return [self.tally.by_group((name, layer))[1] for name in names]

        counts, tokens = self.tally.by_group(("tokens", layer))
        n_images = int(counts.sum())
        found = jackknife(_shares_and_rank, counts, tokens, *sums("squares"))
        pos, ctx, rest, rank = (Estimate(*parts) for parts in zip(*found, strict=True))
        typical = sums("typical tokens", "typical counts", "typical squares")
        found = jackknife(_share_of_some, counts, *typical)
        robust, robust_rest = (Estimate(*parts) for parts in zip(*found, strict=True))
        noise, robust_noise = np.maximum([rest.value, robust_rest.value], 0) / (
            n_images - 1 or np.nan
        )

        inside = self.tally.kept["inside"][0].numpy()
        component = np.zeros((*inside.shape, tokens.shape[-1]))
        component[inside] = (tokens.sum(0) - tokens.sum(0).mean(0)) / n_images
        power = np.square(np.abs(np.fft.fft2(component, axes=(0, 1)))).sum(-1)
        total = np.nan if np.isnan(rank.value) else power.sum()
        return [
            Row("pos_variance", pos.clip(0, 1), n_images, layer, chance=noise),
            Row(
                f"pos_variance{NO_OUTLIERS}",
                robust.clip(0, 1),
                n_images,
                layer,
                chance=robust_noise,
            ),
            Row("ctx_variance", ctx.clip(0, 1), n_images, layer),
            Row("rest_variance", rest.clip(0, 1), n_images, layer),
            Row("pos_rank", rank.clip(1, None), n_images, layer),
            Array("pos_component", component, layer),
            Array("pos_spectrum", np.fft.fftshift(power / total), layer),
        ]


def _share_of_some(
    n_images: float, tokens: np.ndarray, counts: np.ndarray, squares: np.ndarray
) -> np.ndarray:
    """The shares of `pos` and of `rest`, where each cell has its own number of tokens."""
    total, contexts = squares / counts.sum() - np.square(tokens.sum(0) / counts.sum()).sum()
    of_cells = (np.square(tokens).sum(1) / np.maximum(counts, 1)).sum() / counts.sum()
    pos = of_cells - np.square(tokens.sum(0) / counts.sum()).sum()
    varies = total > _ROUNDING * squares[0] / counts.sum()
    return np.asarray(np.array([pos, total - pos - contexts]) / (total if varies else np.nan))


def _shares_and_rank(count: float, tokens: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The three parts are orthogonal over (image, cell), so their variances add."""
    means = tokens / count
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
