"""What a device can hold: refusing work that cannot fit, before anything is allocated."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# Asking the system takes longer than a small forward pass, and this much always fits.
_ALWAYS_FITS = 2**28

_ROOT = Path("/")
# By the controller's name in /proc/self/cgroup, so version 2 and then 1: the files of a group's
# limit and usage, and the entries of its memory.stat that the system takes back when it must.
_CGROUPS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_bytes(device: torch.device) -> int:
    """The memory that new tensors on `device` can use."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """What is left of each limit that a container or scheduler has set on this process."""
    membership = _ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        limit, usage, reclaimable = _CGROUPS[controller]
        own = Path(name.lstrip("/"))
        for ancestor in (own, *own.parents):
            group = _ROOT / "sys/fs/cgroup" / controller / ancestor
            with suppress(OSError, ValueError):  # a group out of sight, or a limit of "max"
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = map(str.split, (group / "memory.stat").read_text().splitlines())
                yield room + sum(int(size) for key, size in stat if key in reclaimable)


def require_memory(n_bytes: int, device: torch.device, what: str, advice: str) -> None:
    """Raise `MemoryError` if `what` needs more than `device` has free."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := free_bytes(device)):
        raise MemoryError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB free. "
            f"{advice}"
        )


def keep_freed_memory() -> None:
    """Let a pass reuse its temporaries, and not get each one fresh from the system.

    glibc keeps freed memory up to twice the largest block that it has seen freed, counting blocks
    up to 32 MB. So show it one. The block is never touched, and other allocators do not mind.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")
