"""From images to the normalised pixels that a model takes, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from vitpe_interp.config import Preprocessing
from vitpe_interp.data.batches import batches
from vitpe_interp.data.load import load_images
from vitpe_interp.memory import require_memory


def _per_channel(values: Sequence[float], like: Tensor) -> Float[Tensor, "3 1 1"]:
    # Filled on the device: a copy from the host would wait for it, and break a CUDA graph.
    return torch.stack([like.new_full((1, 1), value) for value in values])


def normalize(
    pixels: UInt8[Tensor, "*batch 3 height width"] | Float[Tensor, "*batch 3 height width"],
    prep: Preprocessing,
) -> Float[Tensor, "*batch 3 height width"]:
    """The model's float32 input, from pixels in 0 to 255 (uint8) or in [0, 1] (floating point)."""
    scaled = pixels.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if pixels.dtype == torch.uint8:
        scaled.div_(255)
    return scaled.sub_(_per_channel(prep.mean, scaled)).div_(_per_channel(prep.std, scaled))


def denormalize(
    x: Float[Tensor, "*batch 3 height width"], prep: Preprocessing
) -> Float[Tensor, "*batch 3 height width"]:
    """The inverse of `normalize`: float32 on the scale of [0, 1], not clamped."""
    x = x.float()
    return x * _per_channel(prep.std, x) + _per_channel(prep.mean, x)


def preprocess(source: Any, prep: Preprocessing) -> Float[Tensor, "batch 3 height width"]:
    """All of `source`, which is anything that `load_images` takes, as one batch for the model."""
    images = load_images(source)
    first = next(batches(images, prep, 1, order=[0])).pixels[0]
    require_memory(
        4 * len(images) * first.numel(),
        first.device,
        f"A tensor of {len(images):,} images of {first.shape[1]}×{first.shape[2]} pixels",
        "Preprocess a slice such as images[:64], or use measure, which streams.",
    )
    x = first.new_empty((len(images), *first.shape), dtype=torch.float32)
    for batch in batches(images, prep, 32):
        x[batch.ids] = normalize(batch.pixels, prep)
    return x
