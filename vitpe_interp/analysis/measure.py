"""`measure`: every metric under every condition, in one sweep over the images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vitpe_interp import distributed
from vitpe_interp.analysis.condition import Condition, in_running_order, run_batch
from vitpe_interp.analysis.processes import merge_tallies, require_agreement, solve_together
from vitpe_interp.analysis.result import Result
from vitpe_interp.config import Size, height_width
from vitpe_interp.data.batches import Batch
from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.intervention import Composed, Interventions, flatten
from vitpe_interp.metrics.activation import N_GROUPS, BatchInfo, Stage
from vitpe_interp.metrics.base import Metric, Setup
from vitpe_interp.metrics.geometry import EffectiveRank, MeanCosine
from vitpe_interp.metrics.ssdc import SSDC
from vitpe_interp.streaming import pixel_batches, progress_bar
from vitpe_interp.vit import HookedViT

MIN_IMAGES_TO_FIT = 5


@torch.inference_mode(False)  # metrics are checked by version counters, which it drops
@torch.no_grad()
def measure(
    model: HookedViT,
    images: Any,
    metrics: Metric | Sequence[Metric] | None = None,
    conditions: Mapping[str, Interventions] | None = None,
    *,
    size: Size | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    progress: bool = True,
) -> Result:
    """Compute metrics over images, under each of several conditions.

    Each batch is decoded once, and one pass for each condition serves all metrics. Conditions
    share the blocks before their first difference. Memory does not grow with the number of images,
    and the numbers do not depend on `batch_size`. Under `torchrun` the processes share the images,
    and each returns the whole result.

    Args:
        model: The model. Its hooks and open scopes apply under every condition.
        images: Anything that `load_images` takes.
        metrics: By default `SSDC`, `EffectiveRank` and `MeanCosine`.
        conditions: Interventions by name; by default `{"intact": []}`. Paired metrics such as
            fragility compare with the first.
        size: Keep the whole picture, stretched to this size, as `model.preprocess` does.
        batch_size: By default, one that suits the model, the grid, the metrics and the device.
        seed: Fixes the split of the images for probes, and their controls.
        skip_unreadable: Leave out files that cannot be decoded, and list them in `Result.skipped`.
        progress: Show a bar on long work.

    Returns:
        A `Result`, whose `table` has a row for each condition, metric, layer and head.

    Example:
        ```python
        result = vi.measure(
            model, "photos/", [vi.SSDC(), vi.Accuracy()],
            conditions={"intact": [], "permuted": vi.PermuteTokens()},
        )
        result.table
        ```
    """
    images, metrics = load_images(images), _checked_metrics(metrics)
    chosen = _checked_conditions(conditions)
    runs = [
        Condition(Setup(model, images, name, tuple(chosen), seed, size), composed.parts, metrics)
        for name, composed in chosen.items()
    ]
    ordered = in_running_order(runs)
    if batch_size is None:
        batch_size = min(condition.batch_size() for condition in runs)
    fits = any(metric.fits for metric in metrics)
    rank, n_ranks = distributed.world()
    require_agreement(model, images, metrics, chosen, seed, size)
    skipped: list[str] = []
    on_unreadable = skipped.append if skip_unreadable else None

    with progress_bar(len(range(rank, len(images), n_ranks)), "Measuring", progress) as bar:
        for stage, order in stages(images, fits, seed).items():
            if fits and stage == "test":
                solve_together(runs)
            mine = order[rank::n_ranks]
            for x, batch in pixel_batches(model, images, batch_size, mine, on_unreadable, size):
                run_batch(ordered, x, batch_info(images, batch, stage, model.device), len(images))
                bar.update(len(x))
    merge_tallies(runs)

    skipped = sorted(name for names in distributed.gather(skipped) for name in names)
    if len(skipped) == len(images):
        raise OSError(f"None of the {len(images)} images can be read. The first is {skipped[0]}.")
    findings = [
        (condition.name, *metric.labels, finding)
        for condition in runs
        for metric, accumulator in zip(metrics, condition.accumulators, strict=True)
        for finding in accumulator.finish()
    ]
    about = {
        "model": repr(model),
        "n_layers": model.cfg.n_layers,
        "provenance": dict(model.cfg.provenance),
        "images": images.description,
        "n_images": len(images) - len(skipped),
        "size": None if size is None else list(height_width(size)),
        "conditions": {name: repr(composed) for name, composed in chosen.items()},
        "scopes": [repr(scope) for scope in model.scopes.active()],
        "metrics": [repr(metric) for metric in metrics],
        "seed": int(seed),
        "skipped": skipped,
    }
    return Result.from_findings(findings, about)


def _checked_metrics(metrics: Metric | Sequence[Metric] | None) -> list[Metric]:
    if metrics is None:
        return [SSDC(), EffectiveRank(), MeanCosine()]
    listed = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
    if not listed:
        raise ValueError("The list of metrics is empty.")
    for index, metric in enumerate(listed):
        if not isinstance(metric, Metric):
            raise TypeError(f"Expected a metric such as vi.SSDC(), got {metric!r}.")
        if any(type(m) is type(metric) and m.labels == metric.labels for m in listed[:index]):
            raise ValueError(
                f"The rows of {metric!r} could not be told from those of an earlier metric. "
                "Give one of them a variant='name'."
            )
    return listed  # type: ignore[return-value]


def _checked_conditions(conditions: Mapping[str, Interventions] | None) -> dict[str, Composed]:
    conditions = {"intact": []} if conditions is None else conditions
    if not isinstance(conditions, Mapping) or not all(isinstance(n, str) and n for n in conditions):
        raise TypeError(
            "conditions maps names to interventions, as in "
            f"{{'intact': [], 'permuted': vi.PermuteTokens()}}. Got {conditions!r}."
        )
    if not conditions:
        raise ValueError("There are no conditions. Leave the argument out for the intact model.")
    return {name: Composed(flatten(parts)) for name, parts in conditions.items()}


def stages(images: Images, fits: bool, seed: int) -> dict[Stage, np.ndarray]:
    """The indices of the images in each stage: a seeded 60/20/20 split, if any metric fits."""
    if not fits:
        return {"test": np.arange(len(images))}
    units = np.arange(len(images)) if images.groups is None else images.groups
    shuffled = np.random.default_rng(seed).permutation(np.unique(units))
    if len(shuffled) < MIN_IMAGES_TO_FIT:
        raise NotApplicableError(
            f"A probe needs {MIN_IMAGES_TO_FIT} or more distinct images, to fit on some and score "
            f"on others. There are {len(shuffled)}."
        )
    fifth = round(len(shuffled) / 5)
    test, validation, fit = (
        np.flatnonzero(np.isin(units, part)) for part in np.split(shuffled, [fifth, 2 * fifth])
    )
    return {"fit": fit, "validation": validation, "test": test}


def batch_info(images: Images, batch: Batch, stage: Stage, device: torch.device) -> BatchInfo:
    """Image i is in jackknife group i mod 10. Images that belong together share a group."""
    units = (
        batch.ids if images.groups is None else torch.as_tensor(images.groups[batch.ids.numpy()])
    )
    labels = None if batch.labels is None else batch.labels.to(device)
    return BatchInfo(batch.ids.to(device), (units % N_GROUPS).to(device), labels, stage)
