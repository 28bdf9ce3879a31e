"""Metrics that are a mean over images: the simplest kind to write."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric
from vitpe_interp.metrics.intervals import Estimate
from vitpe_interp.metrics.regional import NO_OUTLIERS

# For each name in the metric column: a value for each image, or for each image and head.
Scores = Mapping[str, Float[Tensor, "batch ..."]]


class Means(Accumulator):
    """The mean over images of whatever `scores` gives, by layer and head.

    Attributes:
        heads: Those that get rows; None for all.
    """

    heads: Collection[int] | None = None

    def __init__(
        self,
        scores: Callable[[Activation], Scores] | None,
        points: Sequence[str],
        sources: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        super().__init__(points, sources)
        self._scores = scores

    def scores(self, activation: Activation) -> Scores:
        """What the function gives. A subclass that has none overrides this."""
        assert self._scores is not None
        return self._scores(activation)

    def update(self, activation: Activation) -> None:
        for name, values in self.scores(activation).items():
            self.tally.add_by_group((name, activation.hook.block), values, activation)
            self.tally.keep_per_image(name, values, activation)

    def finish(self) -> Iterator[Row | Array]:
        for key in sorted(self.tally.grouped(), key=lambda key: key[0].endswith(NO_OUTLIERS)):
            name, layer = key
            mean, n_images = self.tally.mean(key), self.tally.count(key)
            if mean.value.ndim == 0:
                yield Row(name, mean, n_images, layer)
            else:
                for head, parts in enumerate(zip(*mean, strict=True)):
                    if self.heads is None or head in self.heads:
                        yield Row(name, Estimate(*parts), n_images, layer, head)


@dataclass(frozen=True)
class PerImageMetric(SiteMetric):
    """A number for each image, averaged with an interval. Subclass it for a metric of your own.

    Example:
        ```python
        class TokenNorm(vi.PerImageMetric):
            def scores(self, activation):
                return {"token_norm": activation.patches.norm(dim=-1).mean(-1)}

        vi.measure(model, images, [TokenNorm(site="resid_post")])
        ```
    """

    @abstractmethod
    def scores(self, activation: Activation) -> Scores:
        """Each image's value, as shape (batch,), under the name that the table will give it."""

    def start(self, setup: Setup) -> Accumulator:
        def checked(activation: Activation) -> Scores:
            scores = self.scores(activation)
            for name, values in scores.items():
                if values.shape != activation.tensor.shape[:1]:
                    raise ValueError(
                        f"{self!r} gave {name!r} the shape {tuple(values.shape)}. It must be one "
                        f"number for each of the {len(activation.tensor)} images."
                    )
            return scores

        return Means(checked, self.points(setup.model))
