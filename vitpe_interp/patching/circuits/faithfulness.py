"""How much of the difference a circuit carries on other images, against its size and chance."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd

from vitpe_interp.errors import require_positive
from vitpe_interp.metrics.intervals import Estimate, from_replicates
from vitpe_interp.patching.circuits.experiment import Experiment

_N_SIZES = 5  # up to the circuit's own; then come twice and four times that


@final
@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness:
    """What `Circuit.faithfulness` returns. 0 is the target's score, and 1 the source's.

    Attributes:
        value: The faithfulness of the circuit, with its 95% interval over images from `low` to
            `high`.
        without: The faithfulness of all the other edges: what is left when the circuit is cut.
        table: The curve, with a row for each `n_edges`. Smaller sets are the circuit's strongest
            edges, and larger ones add the next strongest of all. Each has its `faithfulness`, `low`
            and `high`. `random` is the mean of random sets of that size, among the edges that
            have any attribution, and `random_min` and `random_max` are their range.
        n_edges: The size of the circuit.
        n_images: How many images were run.
        n_seen: How many of those the circuit was found on. It should be 0.
    """

    value: float
    low: float
    high: float
    without: float
    table: pd.DataFrame
    n_edges: int
    n_images: int
    n_seen: int

    @property
    def _images(self) -> str:
        if self.n_seen:
            return f"{self.n_images} images, {self.n_seen} of them NOT held out"
        return f"{self.n_images} held-out image{'s' * (self.n_images > 1)}"

    def plot(self, ax: Any = None) -> Any:
        """The curve beside that of random sets. Returns the matplotlib Axes.

        Args:
            ax: The Axes to draw on; new ones by default.
        """
        from vitpe_interp.viz.faithfulness import faithfulness_curve

        return faithfulness_curve(self.table, self.n_edges, f"On {self._images}", ax)

    def _repr_png_(self) -> Any:
        return self.plot()._repr_png_()

    def __repr__(self) -> str:
        interval = "" if np.isnan(self.low) else f" [{self.low:.2f}, {self.high:.2f}]"
        random = self.table.set_index("n_edges")["random"][self.n_edges]
        return (
            f"Faithfulness({self.value:.2f}{interval} on {self._images}; random sets of "
            f"{self.n_edges:,}: {random:z.2f}; all the other edges: {self.without:z.2f})"
        )


def trace_curve(
    experiment: Experiment,
    ranking: np.ndarray,
    n_edges: int,
    found_on: set[int],
    n_random: int,
    seed: int,
) -> Faithfulness:
    """Run the first edges of `ranking`, at several sizes around `n_edges`, in one sweep."""
    require_positive(n_random=n_random)
    wanted = [*np.geomspace(1, n_edges, _N_SIZES).round(), 2 * n_edges, 4 * n_edges]
    sizes = np.unique(np.minimum(wanted, len(ranking))).astype(int)
    generator, every = np.random.default_rng(seed), np.arange(experiment.wiring.n_edges)
    orders = [ranking, *(generator.permutation(ranking) for _ in range(n_random))]
    sets = [np.isin(every, order[:size]) for order in orders for size in sizes]
    shares = experiment.keep_only([*sets, ~np.isin(every, ranking[:n_edges])])
    ranked: Estimate = from_replicates(shares[: len(sizes), 0], shares[: len(sizes), 1:])
    random = shares[len(sizes) : -1, 0].reshape(n_random, -1)
    table = pd.DataFrame(
        {"n_edges": sizes, "faithfulness": ranked.value, "low": ranked.low, "high": ranked.high}
    ).assign(random=random.mean(0), random_min=random.min(0), random_max=random.max(0))
    value, low, high = (float(part[sizes == n_edges][0]) for part in ranked[:3])
    n_images, n_seen = len(experiment.order), sum(bool(c & found_on) for c in experiment.contents)
    return Faithfulness(value, low, high, float(shares[-1, 0]), table, n_edges, n_images, n_seen)
