"""The picture under a view: what the model saw, patch by patch."""

from typing import Any

import einops
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.data.load import load_images
from vitpe_interp.data.preprocess import denormalize, preprocess
from vitpe_interp.viz.viewer.patterns import Patterns

COLOUR_MAP = "inferno"  # of the attention that is drawn over it
_CACHE_THE_INPUT = "add 'hook_input' to names_filter"


def seen_picture(patterns: Patterns, images: Any) -> Image.Image:
    """The model's input, with each patch in the slot where it was seen."""
    cfg, (rows, columns) = patterns.cache.model.cfg, patterns.cache.grid
    x = _model_input(patterns, images)
    expected = (3, rows * cfg.patch_size, columns * cfg.patch_size)
    if x.shape != expected:
        raise ValueError(
            f"The picture is {x.shape[1]}×{x.shape[2]} pixels, but the model saw {expected[1]}×"
            f"{expected[2]}. Pass the pixels that it ran on, or {_CACHE_THE_INPUT}."
        )
    return rearranged(x, cfg, patterns.origins)


def rearranged(
    x: Float[Tensor, "3 height width"], cfg: HookedViTConfig, origins: Int[Tensor, " patch"]
) -> Image.Image:
    """The normalised pixels `x` as a picture, whose slot i holds the patch `origins[i]`."""
    rows, columns = cfg.grid_of(*x.shape[1:])
    pixels = (
        (255 * denormalize(x.detach().cpu(), cfg.transform).clamp(0, 1)).round().to(torch.uint8)
    )
    patches = einops.rearrange(
        pixels, "c (row h) (col w) -> (row col) h w c", row=rows, col=columns
    )
    seen = einops.rearrange(
        patches[origins.cpu()], "(row col) h w c -> (row h) (col w) c", row=rows
    )
    return Image.fromarray(seen.numpy())


def _model_input(patterns: Patterns, images: Any) -> Float[Tensor, "3 height width"]:
    cache, row = patterns.cache, patterns.image
    if images is not None:
        images = _opened(images)
        if len(images) != patterns.n_images:
            raise ValueError(
                f"Got {len(images):,} images for a cache of {patterns.n_images:,}. "
                "Pass the batch that the model ran on, and choose from it with image=."
            )
    if "hook_input" in cache:
        return cache.batched("hook_input")[row]
    if "hook_input" in cache.edited:
        raise ValueError(f"The pixels were edited before the model saw them: {_CACHE_THE_INPUT}.")
    if images is None:
        raise ValueError(f"The cache holds no picture. Pass images, or {_CACHE_THE_INPUT}.")
    if isinstance(images, Tensor):
        return images[row]
    return preprocess(images[[row]], cache.model.cfg.transform)[0]


def _opened(images: Any) -> Any:
    """A batch of normalised pixels, or `Images`."""
    if not (isinstance(images, Tensor) and images.is_floating_point()):
        return load_images(images)
    if images.ndim not in (3, 4) or images.shape[-3] != 3:
        raise ValueError(
            f"Expected normalised pixels as (batch, 3, height, width), got {tuple(images.shape)}."
        )
    return images if images.ndim == 4 else images[None]
