"""Showing a few passes over the same images to readers that keep what they need."""

from collections.abc import Mapping

import numpy as np
import torch

from vitpe_interp.analysis.measure import batch_info
from vitpe_interp.analysis.passes import Outcome, Pass, Show
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.interventions.tokens import PermuteTokens
from vitpe_interp.metrics.activation import Activation, BatchInfo
from vitpe_interp.model.call import CallOptions
from vitpe_interp.streaming import default_batch_size, pixel_batches, progress_bar


def own_shuffle(seed: int) -> PermuteTokens:
    """A shuffle unlike the user's of that seed, since one applied twice is not a uniform one."""
    return PermuteTokens(PermuteTokens(seed).seed ^ 2**40)


def read_passes(
    readers: Mapping[Pass, Show],
    images: Images,
    *,
    size: Size | None,
    batch_size: int | None = None,
    progress: bool = True,
    order: np.ndarray | None = None,
) -> None:
    """Run each pass on each batch of `images[order]`, and show its points to its reader.

    A pass starts where it first differs from an earlier one. Every process reads every image.
    """
    passes = list(readers)
    for index, each in enumerate(passes):
        each.follow(passes[:index])
    model = passes[0].model
    if batch_size is None:
        batch_size = min(_batch_size(each, size) for each in passes)
    with progress_bar(len(images if order is None else order), "Reading", progress) as bar:
        for x, batch in pixel_batches(model, images, batch_size, order, size):
            info, outcomes = batch_info(images, batch, "test", x.device), dict[Pass, Outcome]()
            options = call_options(images, info)
            for each, reader in readers.items():
                outcomes[each] = each.run(x, info, options, [_in_full_precision(reader)], outcomes)
            bar.update(len(x))


def call_options(images: Images, batch: BatchInfo) -> CallOptions:
    """What tells interventions which of `images` a batch holds."""
    return {"image_ids": batch.ids, "rows": BatchRows(batch.ids, len(images))}


def _batch_size(of: Pass, size: Size | None) -> int:
    read = [of.points[name] for name in (of.shown | of.kept) & of.points.all.keys()]
    return default_batch_size(of.model, of.model.cfg.layout_at(size), read)


def _in_full_precision(reader: Show) -> Show:
    def show(activation: Activation) -> None:
        with torch.autocast(activation.tensor.device.type, enabled=False):
            reader(activation)

    return show
