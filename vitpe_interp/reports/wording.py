"""What all reports share: when a number counts as clear, and how it is written."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.analysis.tables import GROUPS

# The best of many layers or heads often clears one 95% interval by luck. So a level counts as
# cleared only by twice the interval's margin, and only with an image in every jackknife group.
_MARGINS = 2
MIN_IMAGES = 10
MIN_POSITIONAL_SCORE = 0.05  # below this, a score is too small to matter however sure it is

CONDITIONS = {
    "intact": "Intact is the model as it is.",
    "permuted": "Permuted shuffles each image's patches while position stays with the slot.",
    "no PE": "No PE sets the position encoding to zero; a causal mask or windows, if any, stay.",
}
OUTLIERS = "An outlier is a token whose norm is over 3 times the median in its image."


def clears(row: Any, level: float) -> bool:
    """Whether a row's value is clearly above `level`. One without an interval never is."""
    cautious = row.value - _MARGINS * (row.value - row.low)
    return bool(row.n_images >= MIN_IMAGES and cautious > level)


def with_interval(row: Any, style: str, sign: str = "") -> str:
    """Such as "0.59 (0.57 to 0.61)". `sign` is "+" to write that of positive numbers too."""
    value, low, high = (
        format(number, sign + "z" + style) for number in (row.value, row.low, row.high)
    )
    return value if low == high or pd.isna(row.low) else f"{value} ({low} to {high})"


def gap_with_interval(row: Any, style: str, sign: str = "") -> str:
    """Likewise for a difference. That of two percentages is in points, lest it pass for a ratio."""
    return with_interval(row, style, sign).replace("%", " points", 1).replace("%", "")


def listed(parts: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def grouping_caution(result: Result) -> list[str]:
    """A sentence if many images are only a few independent units, as crops of a few photos are."""
    if result.replicates is None or result.about["n_images"] < MIN_IMAGES:
        return []
    n_groups = int(result.replicates[GROUPS].notna().any().sum())
    if n_groups == len(GROUPS):
        return []
    return [
        f"These {result.about['n_images']:,} images count as only {max(n_groups, 1)}, since those "
        "that belong together, such as crops of one photo, are one unit. So intervals are wide, "
        "and the chance level of the positional share, which counts every image, may be too low. "
        "Use more images for numbers that you will quote."
    ]


def image_facts(about: Any) -> dict[str, object]:
    """What a page says under its heading about the images, from the `about` of one model."""
    facts = {"Images": f"{about['n_images']:,} from {about['images']}", "Seed": about["seed"]}
    if about["size"]:
        facts["Size"] = "The whole picture, stretched to {}×{} pixels".format(*about["size"])
    return facts
