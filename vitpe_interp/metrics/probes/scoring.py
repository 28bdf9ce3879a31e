"""Scoring probes on images that they were not fitted on."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.data.images import Images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Array, Row, Tally
from vitpe_interp.metrics.intervals import Estimate
from vitpe_interp.metrics.probes.readout import Readout
from vitpe_interp.metrics.probes.task import Task

_SCORES = ("probe_r2", "probe_accuracy", "probe_distance")


def image_marks(images: Images, ids: Int[Tensor, " batch"]) -> Int[Tensor, "batch 3"]:
    """A hash of each image's content, in 16-bit parts so that an fp32 array holds it exactly."""
    rows = images.rows[ids.cpu().numpy()].tolist()
    digests = b"".join(hashlib.sha256(images.source.content(row)).digest()[:6] for row in rows)
    return torch.from_numpy(np.frombuffer(digests, "<u2").astype(np.int64)).view(-1, 3)


def unseen_rows(
    images: Images, ids: Int[Tensor, " batch"], known: Collection[tuple[int, ...]]
) -> Int[Tensor, " scored"]:
    """The rows of a batch whose content is not among the `known` marks."""
    marks = map(tuple, image_marks(images, ids).tolist())
    return ids.new_tensor([row for row, mark in enumerate(marks) if mark not in known])


def add_scores(
    tally: Tally,
    activation: Activation,
    task: Task,
    readouts: Sequence[Readout],
    labels: Int[Tensor, "2 batch patch"],
    rows: Int[Tensor, " scored"],
) -> None:
    """Score the probe on the true labels and the control on the shuffled ones.

    Args:
        rows: The rows of the batch that count.
    """
    if not len(rows):
        return
    layer = activation.hook.block
    patches, cells, ids = (
        activation.patches[rows],
        task.cells(activation.hook.run)[rows],
        activation.batch.ids[rows],
    )
    activation.require_room_for_pairs(n_bytes=8 * task.n_classes // activation.layout.n_patches)
    answers = [readout(patches, task) for readout in readouts]
    guesses, estimates = (torch.stack(parts) for parts in zip(*answers, strict=True))
    coordinates = task.coordinates(patches.device)
    true, guessed = coordinates[labels[:, rows]], coordinates[guesses]
    distance = (guessed - true).abs().sum(-1).float()
    explained = 1 - (estimates - true).square().sum(-1) / task.variance
    scores = torch.stack([explained, (distance == 0).float(), distance], -1).mean(2)
    batch = replace(activation.batch, ids=ids, groups=activation.batch.groups[rows], labels=None)
    scored = replace(activation, batch=batch)
    for name, values in zip(_SCORES, scores[0].T, strict=True):
        tally.keep_per_image(name, values, scored)
    tally.add_by_group(("scores", layer), scores.transpose(0, 1), scored)

    by_cell = distance.new_zeros(cells.shape[1]).index_add_(0, cells.ravel(), distance[0].ravel())
    tally.add(("errors", layer), by_cell)
    for index, (axis, side) in enumerate(zip(task.axes, task.sides, strict=True)):
        pairs = (true[0, ..., index] * side + guessed[0, ..., index]).flatten()
        tally.add(("confusion", layer, axis), pairs.bincount(minlength=side**2).view(side, side))

    # The example is the scored image with the lowest id, on whichever rank that turns up.
    first = ids.argmin()
    example = distance.new_full((cells.shape[1], 2, 2), torch.nan)
    example[:, 0] = torch.stack(torch.unravel_index(cells[first], task.grid), -1)
    example[:, 1, list(task.axes)] = guessed[0, first].float()
    known = tally.kept.get(("example id", layer))
    if known is None or int(ids[first]) < int(known[0]):
        tally.kept["example id", layer] = [ids[first].cpu()]
        tally.kept["example", layer] = [example.cpu()]


def findings(tally: Tally, layer: int | None, task: Task) -> Iterator[Row | Array]:
    """The rows and the arrays for plots, from what `add_scores` gathered."""
    if not tally.sums:
        raise NotApplicableError(
            "No image is left to score the probe on: it was fitted or tuned on every one that can "
            "be read, or on a copy of it."
        )
    means, n_images = tally.mean(("scores", layer)), tally.count(("scores", layer))
    scales = [(0.0, None, 1), (1 / task.n_classes, 0, 1), (task.chance_distance, 0, None)]
    for index, (name, (chance, lowest, highest)) in enumerate(zip(_SCORES, scales, strict=True)):
        estimate = Estimate(*(part[0, index] for part in means)).clip(lowest, highest)
        yield Row(name, estimate, n_images, layer, chance=chance, control=means.value[1, index])

    errors = tally.sums["errors", layer].cpu().numpy()
    yield Array("probe_error_map", errors.reshape(task.grid) / n_images, layer)
    predicted = np.full((2, max(task.grid), 3), np.nan)
    for axis, side in zip(task.axes, task.sides, strict=True):
        predicted[axis, :side] = _band(tally.sums["confusion", layer, axis].cpu()).numpy()
    yield Array("probe_predicted", predicted, layer)
    first = int(torch.stack(tally.kept["example id", layer]).argmin())
    yield Array("probe_example", tally.kept["example", layer][first].numpy(), layer)


def _band(confusion: Float[Tensor, "side side"]) -> Float[Tensor, "side 3"]:
    """For each true index, the mean guess and its 2.5th and 97.5th percentiles."""
    totals = confusion.sum(1, keepdim=True)
    mean = (confusion / totals) @ torch.arange(len(confusion)).to(confusion)
    low, high = ((confusion.cumsum(1) < share * totals).sum(1) for share in (0.025, 0.975))
    return torch.stack([mean, low.to(mean), high.to(mean)], -1)
