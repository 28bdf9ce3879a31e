"""Augmentation: of whole batches on the device, and the crops of streamed images."""

import math

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig, height_width
from vitpe_interp.training.recipe import Recipe

# The largest change of each kind, at full strength. Lengths are shares of a side.
_TURN, _LOG_ZOOM, _SHEAR, _SHIFT = math.radians(15), 0.2, 0.15, 0.125
_BRIGHTNESS, _CONTRAST, _SATURATION = 0.3, 0.3, 0.4
_CUTOUT_SIDE, _CUTOUT_CHANCE = 0.4, 0.5
_CROP_AREA_LOST, _CROP_LOG_ASPECT = 0.75, math.log(4 / 3)

_DRAWS_BY_USE = [1, 1, 3, 5, 3]
N_DRAWS = sum(_DRAWS_BY_USE)

_Pixels = Float[Tensor, "batch 3 height width"]
_Targets = Float[Tensor, "batch classes"]


def augment(
    pixels: _Pixels,
    targets: _Targets,
    draws: Float[Tensor, "batch draw"],
    strength: float,
    mixup: float,
    cropped: bool,
) -> tuple[_Pixels, _Targets]:
    """Flip, affine jitter (unless `cropped` at random already), colour jitter, cutout and mixup.

    Pixels lie in [0, 1], targets are probabilities, and each image has `N_DRAWS` uniform draws.
    """
    flip, share, cut, affine, colour = draws.split(_DRAWS_BY_USE, dim=1)
    pixels = torch.where(flip[..., None, None] < 0.5, pixels.flip(3), pixels)
    if not cropped:
        pixels = _warp(pixels, strength * (2 * affine - 1))
    pixels = _cut_out(_recolour(pixels, strength * (2 * colour - 1)), cut, strength)
    share = strength * mixup * share
    mixed = pixels.lerp(pixels.roll(1, 0), share[..., None, None])
    return mixed, targets.lerp(targets.roll(1, 0), share)


def _centres(pixels: _Pixels) -> tuple[Float[Tensor, "height 1"], Float[Tensor, " width"]]:
    """The centre of each row and each column, where the edges are -1 and 1."""
    y, x = ((2 * torch.arange(n, device=pixels.device) + 1) / n - 1 for n in pixels.shape[2:])
    return y[:, None], x


def _warp(pixels: _Pixels, amounts: Float[Tensor, "batch 5"]) -> _Pixels:
    """Nearest sampling, since interpolation would blur the training images and no others."""
    turn, zoom, shear, right, down = amounts[..., None, None].unbind(1)
    scale, aspect = (_LOG_ZOOM * zoom).exp(), pixels.shape[2] / pixels.shape[3]
    cos, sin = scale * (_TURN * turn).cos(), scale * (_TURN * turn).sin()
    y, x = _centres(pixels)
    from_x = cos * x + ((_SHEAR * shear - sin) * aspect * y + 2 * _SHIFT * right)
    from_y = sin / aspect * x + (cos * y + 2 * _SHIFT * down)
    grid = torch.stack([from_x, from_y], -1)
    return F.grid_sample(pixels, grid, "nearest", "reflection", align_corners=False)


def _recolour(pixels: _Pixels, amounts: Float[Tensor, "batch 3"]) -> _Pixels:
    brightness, contrast, saturation = amounts[..., None, None, None].unbind(1)
    grey = pixels.mean(1, keepdim=True)
    pixels = pixels.lerp(grey, _SATURATION * saturation)
    pixels.lerp_(grey.mean((2, 3), keepdim=True), _CONTRAST * contrast)
    return pixels.mul_(1 + _BRIGHTNESS * brightness).clamp_(0, 1)


def _cut_out(pixels: _Pixels, draws: Float[Tensor, "batch 3"], strength: float) -> _Pixels:
    chance, row, column = draws[..., None, None].unbind(1)
    reach = (chance < _CUTOUT_CHANCE) * (strength * _CUTOUT_SIDE)
    y, x = _centres(pixels)
    inside = ((y + 1 - 2 * row).abs() < reach) & ((x + 1 - 2 * column).abs() < reach)
    return pixels.masked_fill(inside[:, None], 0.5)


def random_crop(
    image: Image.Image, index: int, *, epoch: int, recipe: Recipe, cfg: HookedViTConfig
) -> UInt8[Tensor, "3 height width"]:
    """A random part of `image`, of about the model's shape, resized to the model's size."""
    area, aspect, left, top = np.random.default_rng([recipe.seed, epoch, index]).random(4).tolist()
    height, width = height_width(cfg.image_size)
    ratio = width / height * math.exp(recipe.augment * _CROP_LOG_ASPECT * (2 * aspect - 1))
    side = math.sqrt(1 - recipe.augment * _CROP_AREA_LOST * area)
    crop_width = side * min(image.width, image.height * ratio)
    crop_height = side * min(image.height, image.width / ratio)
    left, top = left * (image.width - crop_width), top * (image.height - crop_height)
    box = (left, top, min(left + crop_width, image.width), min(top + crop_height, image.height))
    resampling = Image.Resampling[cfg.transform.interpolation.upper()]
    return torch.from_numpy(np.array(image.resize((width, height), resampling, box))).permute(
        2, 0, 1
    )
