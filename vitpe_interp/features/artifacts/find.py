"""`find_artifacts`: a survey, a search for the neurons, and the cost of removing them."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from vitpe_interp.config import Size
from vitpe_interp.data.images import Images, units_of
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.features.artifacts.cost import measure_cost
from vitpe_interp.features.artifacts.result import Artifacts
from vitpe_interp.features.artifacts.search import Neuron, Search, ablation_of
from vitpe_interp.features.artifacts.subject import Subject
from vitpe_interp.features.artifacts.survey import Survey
from vitpe_interp.features.artifacts.writers import Writers, find_writers
from vitpe_interp.features.passes import own_shuffle
from vitpe_interp.hooks.intervention import Interventions, flatten
from vitpe_interp.metrics.regional import OUTLIER_RATIO
from vitpe_interp.vit import HookedViT, require_model

_MIN_IMAGES = 10
_SEARCH_IMAGES = 16
_LISTED = 0.002  # a neuron is listed if it writes this share of an artifact's norm


@torch.inference_mode(False)  # as in `measure`
@torch.no_grad()
def find_artifacts(
    model: HookedViT,
    images: Any,
    *,
    ratio: float = OUTLIER_RATIO,
    interventions: Interventions = None,
    size: Size | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Artifacts:
    """Find a model's high-norm patch tokens, the neurons that write them, and how to remove them.

    A few of the images choose the neurons, and the others show what ablating them does.

    Args:
        model: The model. Its hooks and open scopes apply.
        images: Anything that `load_images` takes: 10 or more. With labels, the cost has accuracy.
        ratio: An artifact's norm is over this many times the median of its image's patches.
        interventions: Edits that apply in every run.
        size: Keep the whole picture, stretched to this size, as in `measure`.
        batch_size: By default, one that suits the model.
        seed: Fixes the shuffle of the patches, and which images choose the neurons.
        progress: Show a bar on long work.

    Returns:
        `Artifacts`, which prints as a few sentences. If the model has none, it says so.

    Example:
        ```python
        artifacts = vi.find_artifacts(model, "photos/")
        print(artifacts)
        features = model.patch_features(x, interventions=artifacts.ablation)
        ```
    """
    require_model(model)
    if not 1 < ratio < np.inf:
        raise ValueError(f"ratio is a multiple of the median norm, so above 1. Got {ratio}.")
    images, shuffle = load_images(images), own_shuffle(seed)
    groups = _shuffled_groups(images, seed)
    subject = Subject(model, images, flatten(interventions), ratio, size, batch_size, progress)
    survey = Survey(subject, shuffle)
    facts = (survey.table, survey.maps, ratio, len(images))
    if (layers := survey.onset_and_peak()) is None:
        return Artifacts(*facts, None, None, _units(Writers(np.zeros((0, 0)), 1, 0), []))

    onset, peak = layers
    order = _search_images(groups, survey.counts[peak] > 0)
    most = int(survey.counts[onset:, order].sum(1).max())
    neurons = Search(subject, order, onset, most).smallest()
    units = _units(find_writers(subject, peak, order), neurons or [])
    if neurons is None:
        return Artifacts(*facts, onset, peak, units)
    ablation, held_out = ablation_of(neurons), images[~np.isin(groups, groups[order])]
    return Artifacts(
        *facts, onset, peak, units, ablation, measure_cost(subject, held_out, ablation)
    )


def _shuffled_groups(images: Images, seed: int) -> np.ndarray:
    """A number for each photo, in a seeded order. Crops of one photo share theirs."""
    distinct, groups = np.unique(units_of(images), return_inverse=True)
    if len(images) < _MIN_IMAGES or len(distinct) < 2:
        raise NotApplicableError(
            f"find_artifacts needs {_MIN_IMAGES} images or more, from 2 or more distinct photos. "
            f"There are {len(images)}, from {len(distinct)}."
        )
    return np.random.default_rng(seed).permutation(len(distinct))[groups]


def _search_images(groups: np.ndarray, affected: np.ndarray) -> np.ndarray:
    """Some `affected` images, spread over at most half of the groups that have any."""
    candidates = np.unique(groups[affected])
    taken = candidates[: max(1, len(candidates) // 2)]
    indices = np.flatnonzero(affected & np.isin(groups, taken))
    turn = pd.Series(groups[indices]).groupby(groups[indices]).cumcount()
    return indices[np.lexsort((groups[indices], turn))][:_SEARCH_IMAGES]


def _units(writers: Writers, ablated: list[Neuron]) -> pd.DataFrame:
    written = writers.written
    listed = {(int(at), int(unit)) for at, unit in np.argwhere(written >= _LISTED * writers.norm)}
    # An ablated neuron of a later layer has had no part in the artifacts at the peak.
    rows = [
        (at, unit, written[at, unit] if at < len(written) else 0.0, (at, unit) in ablated)
        for at, unit in sorted({*listed, *ablated})
    ]
    types = {"layer": int, "unit": int, "written": float, "ablated": bool}
    table = pd.DataFrame(rows, columns=list(types)).astype(types)
    table.insert(3, "share", table["written"] / writers.norm)
    return table.sort_values("written", ascending=False, ignore_index=True)
