"""What each neuron adds to the norm of the artifacts in one layer."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.features.artifacts.subject import Subject
from vitpe_interp.features.writing import inner_gain, neuron_directions
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Tally
from vitpe_interp.model.block import Block


class Writers(NamedTuple):
    """Means over the artifacts at the output of one block.

    Attributes:
        written: What a neuron writes along an artifact's own direction, beyond what it writes on
            that image's other patches, as (layer, neuron) for the blocks up to this one.
        norm: An artifact's norm.
        excess: By how much that is above the threshold.
    """

    written: np.ndarray
    norm: float
    excess: float


def find_writers(
    subject: Subject, layer: int, order: np.ndarray, ablation: Interventions = None
) -> Writers:
    """The writers of block `layer`'s artifacts in `images[order]`, which must hold some."""
    model, tally, posts = subject.model, Tally(), list[Tensor]()

    def read(activation: Activation) -> None:
        if activation.hook.name != stream:
            posts.append(activation.patches)
            return
        found = subject.artifacts(activation)
        norms, threshold = activation.norms, subject.ratio * activation.norms.median(1).values
        sizes = torch.stack([torch.ones_like(norms), norms, norms - threshold[:, None]])
        tally.add("sizes", (sizes * found).sum((1, 2)))
        directions = F.normalize(activation.patches[found], dim=-1)
        written = [
            _written(block, post, found, directions)
            for block, post in zip(model.blocks, posts, strict=False)
        ]
        tally.add("written", torch.stack(written))
        posts.clear()

    (stream,) = subject.streams([layer])
    shown = [*model.points.expand("post", range(layer + 1)), stream]
    subject.read({subject.passing(shown, "the search for neurons", ablation): read}, order)
    count, norm, excess = tally.sums["sizes"].tolist()
    count = max(count, 1)
    return Writers(np.asarray(tally.sums["written"].cpu()) / count, norm / count, excess / count)


def _written(
    block: Block,
    post: Float[Tensor, "batch patch neuron"],
    found: Bool[Tensor, "batch patch"],
    directions: Float[Tensor, "artifact d_model"],
) -> Float[Tensor, " neuron"]:
    gain, images = inner_gain(block, post), found.nonzero()[:, 0]
    usual = torch.einsum("bp,bpn->bn", gain * ~found / (~found).sum(1, keepdim=True), post)
    beyond = post[found] * gain[found][:, None] - usual[images]
    return (beyond * (directions @ neuron_directions(block).T)).sum(0)
