"""Where devices differ: compiling, seeding, and the precision of products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils import _triton


def can_compile(device: torch.device) -> bool:
    """Whether to use `torch.compile` on `device`.

    That is on a CUDA GPU with Triton, which Windows and old cards lack. A CPU gains nothing.
    """
    return device.type == "cuda" and _triton.has_triton()


def fastest_float(device: torch.device) -> torch.dtype:
    """bf16 where `device` has it natively, and otherwise fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's global generators for the CPU and `device`, and put them back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def fp32_convolutions() -> Iterator[None]:
    """Turn off TF32, with which cuDNN by default keeps only 10 bits of each fp32 input."""
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before
