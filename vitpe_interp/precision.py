"""The floats that statistics are computed in, since real activations have huge outliers."""

import torch
from jaxtyping import Float64, Shaped
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}  # types of device


def widened(tensor: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """In fp32 or better."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def precise_device(device: torch.device) -> torch.device:
    """Where the statistics of `device` are kept and solved: the CPU, if it has no float64."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


def precise(tensor: Shaped[Tensor, "*shape"]) -> Float64[Tensor, "*shape"]:
    """In double precision, on its `precise_device`."""
    moved = tensor.to(precise_device(tensor.device))
    return moved.to(torch.float64, memory_format=torch.contiguous_format)
