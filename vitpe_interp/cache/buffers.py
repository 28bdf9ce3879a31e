"""Host memory for large cached tensors, which one cache hands on to the next.

Fresh memory costs a page fault for every 4 kB, and for a full cache that can take longer than the
pass. A block whose tensor has died is marked free, so the system may take it at any time, and is
used again as it is if the system has not.
"""

import math
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 2**21  # bytes; one huge page

_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, from an earlier cache's memory where there is some."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or device.type != "cpu" or n_bytes < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    block = _take(n_bytes)
    array = np.frombuffer(block, np.uint8)  # lives as long as any view of the tensor
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.from_numpy(array).view(dtype).view(*shape)


def _take(n_bytes: int) -> mmap.mmap:
    with suppress(IndexError):
        return _idle[n_bytes].pop()
    # Idle blocks of other sizes make room, so no more is ever held than was once in use.
    released = 0
    for blocks in list(_idle.values()):
        with suppress(IndexError):
            while released < n_bytes:
                released += len(blocks.pop())
    block = mmap.mmap(-1, n_bytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    with suppress(OSError):  # a block that cannot be marked free is let go
        block.madvise(mmap.MADV_FREE)
        _idle[len(block)].append(block)
