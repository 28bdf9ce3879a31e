"""What a device can hold: refusing work that cannot fit, before anything is allocated."""

import psutil
import torch

# Asking the system takes longer than a small forward pass, and this much always fits.
_ALWAYS_FITS = 2**28


def free_bytes(device: torch.device) -> int:
    """The memory that new tensors on `device` can use."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return psutil.virtual_memory().available


def require_memory(n_bytes: int, device: torch.device, what: str, advice: str) -> None:
    """Raise `MemoryError` if `what` needs more than `device` has free."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := free_bytes(device)):
        raise MemoryError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB free. "
            f"{advice}"
        )


def precise(device: torch.device) -> torch.dtype:
    """The widest float that `device` has, for sums over many images."""
    return torch.float32 if device.type == "mps" else torch.float64
