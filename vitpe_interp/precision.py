"""The floats that statistics are computed in, since real activations have huge outliers."""

import torch
from jaxtyping import Shaped
from torch import Tensor


def widened(tensor: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """In fp32 or better."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def precise(device: torch.device) -> torch.dtype:
    """The widest float that `device` has, for sums over many images."""
    return torch.float32 if device.type == "mps" else torch.float64
