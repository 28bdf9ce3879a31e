"""Sharing work among the processes that `torchrun` starts. Alone, every call here is trivial."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_solo = ContextVar("vitpe_interp_solo", default=False)


def world() -> tuple[int, int]:
    """(this process's rank, the number of processes). Joins the process group on first use."""
    if _solo.get() or not dist.is_available():
        return 0, 1
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return 0, 1
        dist.init_process_group("gloo")  # only gradients need more; see `gradient_group`
        atexit.register(_leave)
    return dist.get_rank(), dist.get_world_size()


def _leave() -> None:
    # gloo's threads need the interpreter to let go of the last collective's tensors, and abort the
    # process if it is already shutting down. Give them their turn first.
    time.sleep(0.5)
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def gradient_group(device: torch.device) -> Any:
    """The group that averages gradients on `device`: NCCL's for CUDA, or None for the default."""
    use_nccl = device.type == "cuda" and dist.is_nccl_available()
    return dist.new_group(backend="nccl") if use_nccl else None


def is_main() -> bool:
    """Whether this is the process that writes files and shows progress."""
    return world()[0] == 0


def gather(value: T) -> list[T]:
    """Every process's `value`, by rank. All of them must call it."""
    size = world()[1]
    values: list[Any] = [value] * size
    if size > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def solo() -> Iterator[None]:
    """Inside the block this process works, and writes, as if it were the only one."""
    token = _solo.set(True)
    try:
        yield
    finally:
        _solo.reset(token)


def local_device(device: str | torch.device | None) -> torch.device:
    """`device`, where a bare `"cuda"` is this process's own GPU. None is the CPU."""
    try:
        chosen = torch.device(device or "cpu")
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Try 'cpu', 'cuda' or 'cuda:1'.") from None
    if chosen.type not in ("cpu", "meta"):
        present = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if present and present.type == chosen.type else 0
        if (chosen.index or 0) >= count:
            raise ValueError(f"device={device!r} was asked for, and torch sees no such GPU.")
    return chosen


def _take_own_gpu() -> None:
    if torch.cuda.current_device() == 0:  # any other is the script's own choice
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


# On import, so that every `.to("cuda")` comes later. Torch defers the call until CUDA is first
# used, so a job on the CPU touches no GPU.
if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1:
    torch.cuda._lazy_call(_take_own_gpu)
