"""`patching_sweep`: which part of the model carries the difference between two runs?"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from vitpe_interp.analysis.measure import stages
from vitpe_interp.config import Size
from vitpe_interp.errors import require_choice, require_positive
from vitpe_interp.hooks.intervention import Interventions, flatten
from vitpe_interp.hooks.names import Indices
from vitpe_interp.model.call import with_points_of
from vitpe_interp.patching.runs import Runs, loaded
from vitpe_interp.patching.scores import Score
from vitpe_interp.patching.sweeps.cells import Plan
from vitpe_interp.patching.sweeps.result import Sweep
from vitpe_interp.patching.sweeps.sweeper import Sweeper
from vitpe_interp.region import Where
from vitpe_interp.storage import StrPath
from vitpe_interp.streaming import default_batch_size, progress_bar
from vitpe_interp.vit import HookedViT


@torch.inference_mode(False)
@torch.no_grad()
def patching_sweep(
    model: HookedViT | StrPath,
    images: Any,
    over: Literal["component", "head", "patch", "region", "unit"] | str = "head",
    *,
    source: Interventions = None,
    target: Interventions = None,
    source_images: Any = None,
    ablate: Literal["zero", "mean"] | str | None = None,
    score: Score = None,
    method: Literal["exact", "attribution", "layerwise"] | str = "exact",
    point: str | Sequence[str] | None = None,
    layers: Indices = None,
    heads: Indices = None,
    regions: Mapping[str, Where] | None = None,
    units: Indices = None,
    size: Size | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Sweep:
    """Copy one activation at a time from a source run into a target run, and score each result.

    Args:
        model: The model, or its name. Its hooks and open scopes apply to both runs.
        images: The target's input: a float tensor of normalised pixels, or anything else that
            `load_images` takes, which is streamed.
        over: What is replaced in each layer: each `"component"`, `"head"`, `"patch"`, `"region"`
            or `"unit"`.
        source: The interventions of the run that activations come from; none by default.
        target: The interventions of the run that they go into.
        source_images: The source's input, if not `images`: as many images, or one.
        ablate: Replace with `"zero"` or `"mean"`, as `Ablate` does, in place of patching.
        score: A function from a batch's output to a number for each image, or to their mean. Or a
            metric, whose first quantity is averaged over its layers and heads. By default, the
            logit of the class that the source predicts; with no head, the length of the features
            along the source's.
        method: `"attribution"` estimates every cell from one gradient, to first order.
            `"layerwise"` is a better estimate, which takes one more gradient for each point and
            layer; with three cells or fewer in each, it is the exact method, which costs no more.
        point: Short names. By default `"z"` for heads (try `"q"`, `"k"`, `"v"` and `"pattern"`);
            `"resid_pre"` for patches and regions; `"resid_pre"`, `"attn_out"` and `"mlp_out"` for
            components; and for units `"post"`, the neurons (try `"sae_acts"`).
        layers: All by default.
        heads: With `over="head"`; all by default.
        regions: With `over="region"`: regions by name, each as `Patch` takes one.
        units: With `over="unit"`; all by default, which only an estimate takes.
        size: Keep the whole picture, stretched to this size, as `model.preprocess` does.
        batch_size: Images in a batch. By default a tensor is one batch.
        progress: Show a bar on long work.

    Returns:
        A `Sweep`, whose `table` has a row for each thing that was replaced.

    Example:
        ```python
        sweep = vi.patching_sweep(model, images, "head", target=vi.AblatePE())
        sweep.table.nlargest(3, "recovered")
        sweep.plot()
        ```
    """
    require_choice("method", method, ("exact", "attribution", "layerwise"))
    _require_a_difference(source, target, source_images, ablate)
    if (over, method) == ("unit", "exact") and units is None:
        raise ValueError(
            "An exact sweep takes a pass for each unit. Rank them all with method='attribution', "
            "then pass the strongest as units=."
        )
    model = loaded(model)
    with with_points_of(model, target):
        plan = Plan(model, over, point, layers, heads, regions, units)
        swept = [model.points[name] for name in plan.names.values()]
    runs = Runs(model, images, source, target, source_images, score, size)
    inputs, fits = runs.inputs, runs.metric.fits
    suitable = default_batch_size(model, inputs.layout, swept, gradients=method != "exact")
    per_pass = suitable if batch_size is None else batch_size
    require_positive(batch_size=per_pass)
    count = len(inputs) if batch_size is None and inputs.pixels is not None else per_pass
    sweeper = Sweeper(plan, runs, ablate, method, per_pass)

    orders = stages(inputs.images, fits, seed=0)
    if not fits:
        orders["test"] = inputs.scorable(runs.metric)
    n_images = sum(map(len, orders.values()))
    with progress_bar(n_images * len(plan.names), "Sweeping", progress, "img·point") as bar:
        for stage, order in orders.items():
            if fits and stage == "test":
                sweeper.solve()
            for pixels in runs.batches(order, count, stage):
                sweeper.update(pixels, bar)
    return sweeper.finish(n_images)


def _require_a_difference(
    source: Interventions, target: Interventions, source_images: Any, ablate: str | None
) -> None:
    has_source = bool(flatten(source)) or source_images is not None
    if ablate is not None:
        require_choice("ablation", ablate, ("zero", "mean"))
        if has_source:
            raise ValueError("An ablation copies nothing, so it takes no source or source_images.")
    elif not has_source and not flatten(target):
        raise ValueError(
            "The source and target runs are the same, so patching changes nothing. Pass "
            "target=vi.AblatePE() or the like, source_images=, or ablate='zero'."
        )
