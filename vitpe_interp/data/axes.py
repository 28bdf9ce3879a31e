"""Which axis of an array is which. A shape that can be read in two ways is refused."""

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

Array = Shaped[np.ndarray, "..."] | Shaped[Tensor, "..."]

_CHANNELS = (1, 3, 4)
_MOST_BANDS = 16  # of a multispectral image


def as_one_image(array: Array) -> Shaped[np.ndarray, "height width channel"]:
    """A view of one image, which is grey or has its channels first or last."""
    return np.asarray(_channels_last(array[None], f"an image of shape {tuple(array.shape)}")[0])


def as_stack(array: Array) -> Shaped[np.ndarray, "image height width channel"]:
    """A view of one image or of several."""
    shape = tuple(array.shape)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS):
        array = array[None]
    elif len(shape) == 3 and shape[0] in (3, 4):
        raise ValueError(
            f"An array of shape {shape} may be one colour image or {shape[0]} grey ones. "
            "Add an axis: array[None] is one image, and array[:, None] is grey ones."
        )
    elif len(shape) == 3 and shape[2] <= _MOST_BANDS and shape[2] < min(shape[:2]):
        raise ValueError(
            f"An array of shape {shape} may be one image with {shape[2]} channels or {shape[0]} "
            "grey ones. Keep 1 or 3 channels, or add an axis: array[:, None] is grey images."
        )
    return _channels_last(array, f"an array of shape {shape}")


def _channels_last(stack: Array, what: str) -> Shaped[np.ndarray, "image height width channel"]:
    if isinstance(stack, Tensor):
        stack = (stack.float() if stack.dtype == torch.bfloat16 else stack).numpy(force=True)
    if stack.dtype.kind not in "buif":
        raise ValueError(f"Pixels are real numbers, and {what} holds {stack.dtype}.")
    if stack.ndim == 3 and 0 not in stack.shape[1:]:
        return stack[..., None]
    axes = [axis for axis in (1, 3) if stack.ndim == 4 and stack.shape[axis] in _CHANNELS]
    if not axes or 0 in stack.shape[1:]:
        raise ValueError(
            "An image is (height, width), with 1, 3 or 4 channels before or after those, and "
            f"several have one more axis in front. Got {what}."
        )
    axes = [axis for axis in axes if stack.shape[axis] == 3] or axes  # RGB is the usual case.
    if len(axes) > 1:
        raise ValueError(
            f"The channels of {what} may come before or after the height and width. "
            "Pass PIL images or image files."
        )
    return np.moveaxis(stack, axes[0], -1)
