"""What `find_artifacts` returns, and how it reads in words."""

import textwrap
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any, Literal, final

import numpy as np
import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.features.artifacts.search import MAX_NEURONS
from vitpe_interp.features.artifacts.survey import AFFECTED
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.metrics.intervals import wilson

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FOLLOWS = 0.15  # a share of the artifacts above chance, at the low end of its interval
_FEWEST_TO_JUDGE = 10  # artifacts in all the permuted images
_SURVIVING = 0.25  # below this share of the intact ones, those that are left are not typical


@final
@dataclass(frozen=True, eq=False, repr=False)
class Artifacts:
    """A model's high-norm patch tokens. `find_artifacts` makes it, and it prints as sentences.

    A layer here is a block's output, `resid_post`.

    Attributes:
        table: A row for each layer: artifacts `per_image`, the share of `images_with_any`, the
            `largest_ratio` of a patch's norm to the median in a typical image, and that
            `prefix_ratio` for the class token and registers. Then, with patches shuffled: artifacts
            `per_permuted_image`, and the shares of them in the `same_slot` and on the
            `same_content` as one of the intact image, beside `chance`.
        maps: The share of the images with an artifact in each cell, as (layer, rows, columns).
        ratio: An artifact's norm is over this many times the median of its image's patches.
        n_images: How many images were surveyed.
        first_layer: Where the artifacts begin, or None if there are none.
        layer: Where they are strongest, or None.
        units: The neurons that write them at `layer`, strongest first: `layer`, `unit`, the norm
            that each has `written`, its `share` of an artifact's, and whether it is `ablated`.
        ablation: The intervention that zeroes those neurons on the patches. It is None if there are
            no artifacts, or if no ablation of a few neurons removes them.
        cost: The conditions `"intact"` and `"ablated"` on held-out images: `artifacts` per image in
            each layer, `output_cosine`, and where they apply, `top1_agreement` and `accuracy`.

    Example:
        ```python
        artifacts = vi.find_artifacts(model, images)
        if artifacts.found:
            artifacts.plot()
        ```
    """

    table: pd.DataFrame
    maps: np.ndarray
    ratio: float
    n_images: int
    first_layer: int | None
    layer: int | None
    units: pd.DataFrame
    ablation: Intervention | None = None
    cost: Result | None = None

    @property
    def found(self) -> bool:
        """Whether a tenth of the images or more have an artifact in some layer."""
        return self.layer is not None

    @property
    def map(self) -> np.ndarray:
        """`maps` at `layer`, as (rows, columns). It is zero if none were found."""
        return np.asarray(0 * self.maps[0] if self.layer is None else self.maps[self.layer])

    @property
    def follows(self) -> Literal["slot", "content", "both", "neither"] | None:
        """What artifacts keep to when patches are shuffled. None if too few are left to tell."""
        if not self.found:
            return None
        peak = self._peak
        n_shuffled = peak["per_permuted_image"] * self.n_images
        if n_shuffled < max(_FEWEST_TO_JUDGE, _SURVIVING * peak["per_image"] * self.n_images):
            return None
        slot, content = (
            wilson(peak[same] * n_shuffled, n_shuffled).low - peak["chance"]
            for same in ("same_slot", "same_content")
        )
        least = max(_FOLLOWS, slot / 2, content / 2)
        if slot >= least:
            return "both" if content >= least else "slot"
        return "content" if content >= least else "neither"

    def plot(self, *, ax: Any = None) -> "Figure":
        """The largest norm and the number of artifacts in each layer, and their map.

        Args:
            ax: Three axes to draw on.
        """
        from vitpe_interp.viz.artifacts import artifact_panels

        counts = None if self.cost is None else self.cost.table.query("metric == 'artifacts'")
        return artifact_panels(self.table, counts, self.map, self.layer, self.ratio, ax)

    @property
    def _peak(self) -> Any:
        return self.table.set_index("layer").loc[self.layer]

    def _sentences(self) -> list[str]:
        return [self._where(), self._shuffled(), self._removal()] if self.found else [self._none()]

    def _none(self) -> str:
        text = (
            f"No artifacts: in no layer do {AFFECTED:.0%} of the {self.n_images:,} images have a "
            f"patch token whose norm is over {self.ratio:g} times their median."
        )
        if (prefix := self.table["prefix_ratio"].max()) > self.ratio:
            text += f" The class token or a register does reach {prefix:.1f} times the median."
        return text

    def _where(self) -> str:
        peak = self._peak
        return (
            f"Artifacts, patch tokens with over {self.ratio:g} times their image's median norm, "
            f"appear in the output of layer {self.first_layer}. They are strongest in layer "
            f"{self.layer}, where {peak['images_with_any']:.0%} of the {self.n_images:,} images "
            f"have some, and an image has {peak['per_image']:.2f} on average."
        )

    def _shuffled(self) -> str:
        peak = self._peak
        if self.follows is None:
            return (
                f"With patches shuffled an image has {peak['per_permuted_image']:.2f}, which is "
                "too few to say whether they follow the slot or the content."
            )
        what = {
            "slot": "the slot",
            "content": "the content",
            "both": "both slot and content",
            "neither": "neither slot nor content",
        }[self.follows]
        return (
            f"They follow {what}: with patches shuffled, {peak['same_slot']:.0%} are in a slot "
            f"that had one, and {peak['same_content']:.0%} on content that had one, where chance "
            f"is {peak['chance']:.0%}."
        )

    def _removal(self) -> str:
        if self.cost is None:
            return f"The search found no {MAX_NEURONS} neurons or fewer that remove them."
        table, neurons = self.cost.table, self.units[self.units["ablated"]]
        table = table[(table["layer"] >= self.first_layer).fillna(True)]
        value = table.groupby(["condition", "metric"])["value"].max()  # in the worst layer
        layers = ", ".join(map(str, sorted(set(neurons["layer"]))))
        what = f"{len(neurons)} neurons in layer{'s' * (',' in layers)} {layers}"
        if len(neurons) == 1:
            what = f"neuron {neurons['unit'].item()} of layer {layers}"
        text = (
            f"On {self.cost.about['n_images']:,} held-out images, zeroing {what} takes the "
            f"artifacts per image from {value['intact', 'artifacts']:.2f} to "
            f"{value['ablated', 'artifacts']:.2f} "
            f"(the most in any layer from {self.first_layer} on)."
        )
        if ("intact", "accuracy") in value:
            before, after = value["intact", "accuracy"], value["ablated", "accuracy"]
            return f"{text} Accuracy goes from {before:.1%} to {after:.1%}."
        if ("ablated", "top1_agreement") in value:
            same = value["ablated", "top1_agreement"]
            return f"{text} The top class stays the same for {same:.0%} of them."
        cosine = value["ablated", "output_cosine"]
        return f"{text} The output keeps a cosine of {cosine:.3f} with the intact one."

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(sentence)}</p>" for sentence in self._sentences())

    def __repr__(self) -> str:
        return "\n".join(textwrap.fill(sentence, 100) for sentence in self._sentences())
