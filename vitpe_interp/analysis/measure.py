"""`measure`: every metric under every condition, in one sweep over the images."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np
import torch

from vitpe_interp import distributed
from vitpe_interp.analysis.measurement import Measurement
from vitpe_interp.analysis.processes import solve_together
from vitpe_interp.analysis.result import Result
from vitpe_interp.checkpoints.load import read_checkpoint
from vitpe_interp.config import Size
from vitpe_interp.data.batches import Batch
from vitpe_interp.data.images import Images, units_of
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.intervention import Composed, Interventions, flatten
from vitpe_interp.metrics.activation import N_GROUPS, BatchInfo, Stage
from vitpe_interp.metrics.base import Metric
from vitpe_interp.metrics.geometry import EffectiveRank, MeanCosine
from vitpe_interp.metrics.ssdc import SSDC
from vitpe_interp.storage import StrPath
from vitpe_interp.streaming import progress_bar, shared_batches
from vitpe_interp.vit import HookedViT

MIN_IMAGES_TO_FIT = 5

Model = HookedViT | StrPath


@torch.inference_mode(False)  # metrics are checked by version counters, which it drops
@torch.no_grad()
def measure(
    model: Model | Mapping[str, Model] | Sequence[StrPath],
    images: Any,
    metrics: Metric | Sequence[Metric] | None = None,
    conditions: Mapping[str, Interventions] | None = None,
    *,
    size: Size | None = None,
    per_image: bool = False,
    device: str | torch.device | None = None,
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
        model: A model, or a name that `HookedViT.from_pretrained` takes; or several, by label or as
            a list of names. Models share each decoded image, and those given by name are loaded
            one at a time. A model's hooks and open scopes apply under every condition.
        images: Anything that `load_images` takes.
        metrics: By default `SSDC`, `EffectiveRank` and `MeanCosine`.
        conditions: Interventions by name; by default `{"intact": []}`. Paired metrics such as
            fragility compare with the first.
        size: Keep the whole picture, stretched to this size, as `model.preprocess` does.
        per_image: Keep each image's values too, in `Result.per_image`.
        device: Where to load the models that are given by name. By default, the CPU.
        batch_size: By default, one that suits the model, the grid, the metrics and the device.
        seed: Fixes the split of the images for probes, and their controls.
        skip_unreadable: Leave out files that cannot be decoded, and list them in `Result.skipped`.
        progress: Show a bar on long work.

    Returns:
        A `Result`, whose `table` has a row for each model, condition, metric, layer and head.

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
    chosen, models = checked_conditions(conditions), checked_models(model, device)

    def run(loaded: Mapping[str | None, HookedViT]) -> dict[Any, Result]:
        jobs = {}
        for label, each in loaded.items():
            with about_model(label):
                jobs[label] = Measurement(each, images, metrics, chosen, seed, size)
        rank, n_ranks = distributed.world()
        staged = stages(images, any(metric.fits for metric in metrics), seed)
        mine = {stage: order[rank::n_ranks] for stage, order in staged.items()}
        stream = (batch_size, size, per_image, skip_unreadable, progress)
        skipped = show_images(jobs, images, mine, *stream)
        return {label: job.result(skipped, per_image) for label, job in jobs.items()}

    live = {label: each for label, each in models.items() if isinstance(each, HookedViT)}
    results = run(live) if live else {}
    for label, name in models.items():
        if not isinstance(name, HookedViT):
            results |= run({label: HookedViT.from_pretrained(name, device=device)})
    return results.get(None) or Result.from_models({str(label): results[label] for label in models})


def show_images(
    jobs: Mapping[str | None, Measurement],
    images: Images,
    orders: Mapping[Stage, np.ndarray],
    batch_size: int | None,
    size: Size | None,
    per_image: bool,
    skip_unreadable: bool,
    progress: bool,
) -> list[str]:
    """Show this process's images of each stage to every job. Returns all skipped files' names."""
    conditions = [condition for job in jobs.values() for condition in job.conditions]
    batch_size = min(each.batch_size() for each in conditions) if batch_size is None else batch_size
    models = [job.model for job in jobs.values()]
    skipped: list[str] = []
    on_unreadable = skipped.append if skip_unreadable else None
    with progress_bar(sum(map(len, orders.values())), "Measuring", progress) as bar:
        for stage, mine in orders.items():
            if "fit" in orders and stage == "test":
                solve_together(conditions)
            for xs, batch in shared_batches(models, images, batch_size, mine, on_unreadable, size):
                for (label, job), x in zip(jobs.items(), xs, strict=True):
                    with about_model(label):
                        job.update(x, batch_info(images, batch, stage, x.device, per_image))
                bar.update(len(batch.ids))
    skipped = sorted(name for names in distributed.gather(skipped) for name in names)
    if len(skipped) == len(images):
        raise OSError(f"None of the {len(images)} images can be read. The first is {skipped[0]}.")
    return skipped


@contextmanager
def about_model(label: str | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if label is not None:
            error.args = (f"With the model {label!r}: {error}",)
        raise


def checked_models(given: Any, device: object) -> dict[str | None, Model]:
    """By label, which is None for a single model."""
    if isinstance(given, list | tuple):
        if not all(isinstance(name, str | PathLike) for name in given):
            raise TypeError("Give several models their labels, as in {'mae': mae, 'dino': dino}.")
        if len(set(map(str, given))) < len(given):
            raise ValueError("The list of models names one twice.")
        given = {str(name): name for name in given}
    if isinstance(given, Mapping) and not (given and all(isinstance(k, str) and k for k in given)):
        raise ValueError(f"Models need one or more labels, each a string. Got {list(given)!r}.")
    models: dict[str | None, Any] = dict(given) if isinstance(given, Mapping) else {None: given}
    names = [each for each in models.values() if not isinstance(each, HookedViT)]
    if strays := [each for each in names if not isinstance(each, str | PathLike)]:
        kind = type(strays[0]).__name__
        raise TypeError(
            f"Expected a HookedViT or its name, not a {kind}. See HookedViT.from_model."
        )
    if device is not None and not names:
        raise ValueError("device is for a model given by name. Move a HookedViT with .to().")
    for name in names if len(models) > 1 else ():
        read_checkpoint(name)  # so that a wrong name shows now, and not after the others' work
    return models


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


def checked_conditions(conditions: Mapping[str, Interventions] | None) -> dict[str, Composed]:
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
    units = units_of(images)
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


def batch_info(
    images: Images, batch: Batch, stage: Stage, device: torch.device, per_image: bool = False
) -> BatchInfo:
    """Image i is in jackknife group i mod 10. Images that belong together share a group."""
    units = (
        batch.ids if images.groups is None else torch.as_tensor(images.groups[batch.ids.numpy()])
    )
    labels = None if batch.labels is None else batch.labels.to(device)
    return BatchInfo(batch.ids.to(device), (units % N_GROUPS).to(device), labels, stage, per_image)
