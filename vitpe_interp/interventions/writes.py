"""What one part of the model writes to the residual stream."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.matmul import products
from vitpe_interp.precision import widened
from vitpe_interp.vit import HookedViT

Activations = Mapping[str, Tensor]  # of one run, by full name

_EMBEDDINGS, _FIRST_SCALE = ("hook_embed", "hook_pos_embed"), "ln_pre.hook_scale"


def points_behind(model: HookedViT, name: str) -> list[str]:
    """The points from which `write_difference` works out what the point `name` writes."""
    return [name, _FIRST_SCALE] if name in _EMBEDDINGS and model.ln_pre is not None else [name]


def write_difference(
    model: HookedViT, name: str, one: Activations, other: Activations, heads: Any = slice(None)
) -> Float[Tensor, "part batch token d_model"]:
    """What the point `name` writes in `one` run, less what it writes in the `other`.

    At `z` and `result` there is a part for each of `heads`, and elsewhere a single part. A norm on
    the way to the stream keeps each run's own scale, so that the parts sum to the stream.
    """
    runs = widened(one[name]), widened(other[name])
    if name in _EMBEDDINGS and (norm := model.ln_pre) is not None:
        scaled = runs[0] / one[_FIRST_SCALE] - runs[1] / other[_FIRST_SCALE]
        return (norm.centre(scaled) * norm.weight)[None]
    if runs[0].ndim == 3:
        return (runs[0] - runs[1])[None]
    block = model.blocks[int(name.split(".")[1])]
    gain = block.attn_gain
    if name.endswith("hook_z"):
        if block.attn.ln is None:  # which would tie the heads together
            z = (runs[0][:, :, heads] - runs[1][:, :, heads]).movedim(2, 0)
            weight = widened(block.attn.W_O[heads])
            written = products(z.flatten(1, 2), (weight if gain is None else weight * gain).mT)
            return torch.unflatten(written, 1, z.shape[1:3])
        runs = block.attn.head_results(runs[0]), block.attn.head_results(runs[1])
    written = (runs[0] - runs[1])[:, :, heads].movedim(2, 0)
    return written if gain is None else written * gain
