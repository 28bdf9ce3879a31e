"""Distribution shifts: corruptions of the pixels, as interventions at `hook_input`."""

import importlib.resources
import io
import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from numbers import Integral, Real
from typing import Any, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from PIL import Image, ImageOps
from torch import Tensor

from vitpe_interp.config import Size, height_width
from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.data.preprocess import denormalize, normalize
from vitpe_interp.hooks.intervention import Edits, Intervention
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import Run
from vitpe_interp.interventions.stylize import Moments, Pixels, moments, networks, restyle
from vitpe_interp.memory import require_memory
from vitpe_interp.vit import HookedViT

_Resized = Float[Tensor, "batch 3 new_height new_width"]

_DEFAULT_STYLES = (
    *("brick.png", "grass.png", "gravel.png", "ihc.png", "hubble_deep_field.jpg"),
    *("retina.jpg", "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"),
)


def _require_amount(name: str, value: Any, most: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and 0 <= value <= most):
        valid = "0 or more" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a finite number, {valid}, not {value!r}.")


def _require_whole(name: str, value: Any, least: int, most: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")


class Shift(Intervention):
    """Undoes the model's normalisation, acts on fp32 pixels in [0, 1], and redoes it."""

    @abstractmethod
    def apply(self, pixels: Pixels, run: Run) -> _Resized:
        """The shifted pixels. Random numbers come from `run.draws`."""

    def resolve(self, model: HookedViT) -> Edits:
        prep = model.cfg.transform

        def shift(x: Pixels, hook: Hook) -> _Resized:
            with torch.autocast(x.device.type, enabled=False):
                return normalize(self.apply(denormalize(x, prep), hook.run), prep)

        return [("hook_input", shift)]


@final
@dataclass(frozen=True)
class JPEG(Shift):
    """Compress each image with Pillow's JPEG codec and read it back. No gradient passes through.

    Args:
        quality: From 1 (worst) to 100.
    """

    quality: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_whole("quality", self.quality, 1, 100)

    def apply(self, pixels: Pixels, run: Run) -> Pixels:
        levels = (255 * pixels.detach().clamp(0, 1)).round().byte()
        images = levels.permute(0, 2, 3, 1).contiguous().cpu().numpy()
        for image in images:
            file = io.BytesIO()
            Image.fromarray(image).save(file, "JPEG", quality=int(self.quality))
            image[:] = np.asarray(Image.open(file))
        return torch.from_numpy(images).to(pixels.device).permute(0, 3, 1, 2) / 255


@final
@dataclass(frozen=True)
class GaussianBlur(Shift):
    """Blur with an untruncated Gaussian, mirroring the image at its edges.

    Args:
        sigma: The deviation, in pixels of the input. The default suits 224 px; at 32 px, try 1.
    """

    sigma: float = 2.5

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_amount("sigma", self.sigma)

    def apply(self, pixels: Pixels, run: Run) -> Pixels:
        down, across = (self._matrix(side, pixels.device) for side in pixels.shape[2:])
        return down @ pixels @ across

    def _matrix(self, side: int, device: torch.device) -> Float[Tensor, "side side"]:
        """The blur of one axis. A mirrored line repeats, so any kernel folds into one period."""
        period = 2 * side
        # Beyond these bounds, the result is the input or its mean to fp32's precision.
        sigma = min(max(self.sigma, 0.01), period)
        reach = math.ceil(6 * sigma / period) * period
        weights = (-((torch.arange(-reach, reach, device=device) / sigma) ** 2) / 2).softmax(0)
        folded = weights.view(-1, period).sum(0)
        index = torch.arange(side, device=device)
        return folded[(index[:, None] - index) % period] + folded[index[:, None] + index + 1]


@final
@dataclass(frozen=True)
class GaussianNoise(Shift):
    """Add independent noise to each channel of each pixel, and clip to [0, 1].

    Args:
        std: The deviation before clipping, where black is 0 and white is 1.
        seed: With the image's id and the training step, it fixes the draw.
    """

    std: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_amount("std", self.std)

    def apply(self, pixels: Pixels, run: Run) -> Pixels:
        noise = run.draws.normal(self.seed, "gaussian noise", pixels[0].numel())
        return (pixels + self.std * noise.view(pixels.shape)).clamp(0, 1)


@cache
def _default_styles() -> Images:
    folder = importlib.resources.files("skimage") / "data"
    return load_images([str(folder / name) for name in _DEFAULT_STYLES])


@lru_cache(maxsize=4096)
def _style_moments(
    styles: Images, index: int, height: int, width: int, device: torch.device
) -> Moments:
    """Those of one style, cropped to the content's aspect and resized to its size."""
    fitted = np.array(ImageOps.fit(styles[index], (width, height)))
    encoder, _ = networks(device)
    return moments(encoder(torch.from_numpy(fitted).to(device).permute(2, 0, 1)[None] / 255))


@final
@dataclass(frozen=True)
class Stylize(Shift):
    """Move each image's colour and texture toward those of a style, by AdaIN on its features.

    The encoder is the start of ResNet-18, downloaded on first use, not the original's VGG.

    Args:
        alpha: From 0, which only encodes and decodes, to 1, the style's statistics in full.
        styles: Anything that `load_images` takes. Each image draws one. By default, ten photos
            and textures that scikit-image ships.
        seed: With the image's id and the training step, it fixes the draw.
    """

    alpha: float = 0.1
    styles: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_amount("alpha", self.alpha, 1)
        if self.styles is not None:  # a wrong path shows now, not in the middle of a run
            object.__setattr__(self, "styles", load_images(self.styles))

    @cached_property
    def _images(self) -> Images:
        return _default_styles() if self.styles is None else load_images(self.styles)

    def apply(self, pixels: Pixels, run: Run) -> Pixels:
        drawn = run.draws.integers(self.seed, "style", 1)[:, 0] % len(self._images)
        where = (*pixels.shape[2:], pixels.device)
        styles = [_style_moments(self._images, index, *where) for index in drawn.tolist()]
        return restyle(pixels, torch.cat(styles), self.alpha)


@final
@dataclass(frozen=True)
class Resize(Shift):
    """Run at another resolution, by antialiased bicubic interpolation of the model's input.

    Args:
        size: One number for a square, or (height, width). The patch size must divide it.
    """

    size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        height_width(self.size)

    def resolve(self, model: HookedViT) -> Edits:
        model.cfg.grid_of(*height_width(self.size))
        return super().resolve(model)

    def apply(self, pixels: Pixels, run: Run) -> _Resized:
        size = height_width(self.size)
        if size == pixels.shape[2:]:
            return pixels
        what = f"Resizing {len(pixels)} images to {size[0]}×{size[1]}"
        n_bytes = 4 * len(pixels) * 3 * size[0] * size[1] * pixels.element_size()  # with copies
        require_memory(n_bytes, pixels.device, what, "Use a smaller size or batch_size.")
        return F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(0, 1)
