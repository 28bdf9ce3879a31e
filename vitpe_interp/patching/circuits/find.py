"""`score_edges` and `find_circuit`: which edges carry the difference between two runs?"""

from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from vitpe_interp.analysis.measure import measure
from vitpe_interp.config import Size
from vitpe_interp.errors import require_choice, require_positive
from vitpe_interp.hooks.intervention import Interventions, flatten
from vitpe_interp.metrics.intervals import from_replicates
from vitpe_interp.metrics.probes.probe import PositionProbe
from vitpe_interp.patching.circuits.circuit import Circuit, Question
from vitpe_interp.patching.circuits.experiment import Experiment
from vitpe_interp.patching.circuits.search import smallest_set
from vitpe_interp.patching.runs import loaded
from vitpe_interp.patching.scores import NO_GRADIENT, Score
from vitpe_interp.storage import StrPath
from vitpe_interp.vit import HookedViT

Method = Literal["integrated", "attribution"] | str


@torch.inference_mode(False)
@torch.no_grad()
def score_edges(
    model: HookedViT | StrPath,
    images: Any,
    *,
    source: Interventions = None,
    target: Interventions = None,
    source_images: Any = None,
    score: Score = None,
    method: Method = "integrated",
    confirm: int = 0,
    size: Size | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Estimate the effect of every edge, with no search. The arguments are those of `find_circuit`.

    Returns:
        A row for each edge, strongest first, with the columns of `Circuit.edges`.

    Example:
        ```python
        vi.score_edges(model, images, target=vi.AblatePE(), confirm=10).head(10)
        ```
    """
    question = _question(model, images, source, target, source_images, score, size, batch_size)
    table = _ranked(question.on(images, source_images, progress), method, confirm)
    return table.reset_index(drop=True)


@torch.inference_mode(False)
@torch.no_grad()
def find_circuit(
    model: HookedViT | StrPath,
    images: Any,
    *,
    source: Interventions = None,
    target: Interventions = None,
    source_images: Any = None,
    score: Score = None,
    faithfulness: float = 0.9,
    method: Method = "integrated",
    confirm: int = 30,
    size: Size | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Circuit:
    """Find a small set of edges that carries the difference between a source and a target run.

    An edge runs from a part that writes to the stream to a later part that reads it. To cut an edge
    is to let it carry what its sender wrote in the target. A circuit is the source run with every
    other edge cut, and its faithfulness is how far its score lies on the way from the target's (0)
    to the source's (1).

    Args:
        model: The model, or its name. Its hooks and open scopes apply to both runs.
        images: The target's input: a float tensor of normalised pixels, or anything else that
            `load_images` takes, which is streamed.
        source: The interventions of the run that is to be explained; none by default.
        target: Those of the run that lacks what is to be explained, such as `AblatePE()`.
        source_images: The source's input, if not `images`: as many images, or one.
        score: As in `patching_sweep`, if it has a gradient: a function of the output, or a metric
            such as `AttentionDistance(layers=2, heads=1)`. A `PositionProbe` is first fitted in the
            source, and the circuit is found on the fifth of the images that it did not use.
        faithfulness: What the circuit must reach on these images.
        method: How edges are ranked: by the mean of four gradients on the way from the target to
            the source (`"integrated"`), or by the source's own (`"attribution"`).
        confirm: How many of the strongest edges are also cut alone, for their exact effect.
        size: Keep the whole picture, stretched to this size, as `model.preprocess` does.
        batch_size: By default, one that suits the model and the device.
        progress: Show a bar on long work.

    Returns:
        A `Circuit`, with its `edges`, `faithfulness` on other images, and `plot`.

    Example:
        ```python
        local = vi.AttentionDistance(layers=2, heads=1)
        circuit = vi.find_circuit(model, images, target=vi.AblatePE(), score=local)
        circuit.edges, circuit.faithfulness(other_images), circuit.plot()
        ```
    """
    if not 0 < faithfulness <= 1:
        raise ValueError(f"faithfulness is a share, above 0 and at most 1, not {faithfulness!r}.")
    question = _question(model, images, source, target, source_images, score, size, batch_size)
    experiment = question.on(images, source_images, progress)
    experiment.require_edges_to_span_the_gap()
    table = _ranked(experiment, method, confirm)
    found: dict[bytes, float] = {}

    def faithfulness_of(edges: np.ndarray) -> float:
        if edges.tobytes() not in found:
            chosen = np.isin(np.arange(len(table)), edges)
            found[edges.tobytes()] = float(experiment.keep_only([chosen])[0, 0])
        return found[edges.tobytes()]

    edges = smallest_set(table, faithfulness_of, faithfulness)
    _confirm(table, experiment, edges[:confirm])
    return Circuit(question, experiment, table, edges, faithfulness_of(edges))


def _question(
    model: HookedViT | StrPath,
    images: Any,
    source: Interventions,
    target: Interventions,
    source_images: Any,
    score: Score,
    size: Size | None,
    batch_size: int | None,
) -> Question:
    if not (flatten(source) or flatten(target) or source_images is not None):
        raise ValueError(
            "The source and target runs are the same, so no edge carries anything. Pass "
            "target=vi.AblatePE() or the like, or source_images=."
        )
    model = loaded(model)
    if isinstance(score, PositionProbe):
        if source_images is not None or (torch.is_tensor(images) and images.is_floating_point()):
            raise ValueError(
                "A probe is fitted on images, so it takes neither pixels nor source_images. Pass "
                "images, or fit it with vi.measure and pass result.probe(...)."
            )
        fit = partial(measure, size=size, batch_size=batch_size, progress=False)
        score = fit(model, images, score, {"source": source}).probe()
    elif getattr(score, "fits", False):
        raise ValueError(NO_GRADIENT)
    return Question(model, flatten(source), flatten(target), score, size, batch_size)


def _ranked(experiment: Experiment, method: str, confirm: int) -> pd.DataFrame:
    """Every edge by its index in the wiring, strongest first."""
    require_choice("method", method, ("integrated", "attribution"))
    if confirm != 0:
        require_positive(confirm=confirm)
    table = experiment.wiring.table().assign(attribution=experiment.estimate(method))
    table[["effect", "effect_low", "effect_high"]] = np.nan
    _confirm(table, experiment, _strength(table).nlargest(confirm).index.to_numpy())
    return table.loc[_strength(table).sort_values(ascending=False, kind="stable").index]


def _strength(table: pd.DataFrame) -> "pd.Series[float]":
    """The larger of the two: an edge that another backs up has no effect when cut alone."""
    return table[["attribution", "effect"]].abs().max(axis=1)


def _confirm(table: pd.DataFrame, experiment: Experiment, edges: np.ndarray) -> None:
    edges = edges[table.loc[edges, "effect"].isna().to_numpy()]
    if len(edges):
        lost = experiment.cut_each(edges.tolist())
        effects = from_replicates(lost[:, 0], lost[:, 1:])
        table.loc[edges, ["effect", "effect_low", "effect_high"]] = np.column_stack(effects[:3])
