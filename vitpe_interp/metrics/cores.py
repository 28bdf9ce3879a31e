"""Spreading many small NumPy jobs over the CPU's cores."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Job = TypeVar("Job")
Done = TypeVar("Done")

_libraries = cache(ThreadpoolController)
_turn = threading.Lock()  # the limit holds for the process, and each caller restores what it found


def on_all_cores(work: Callable[[Job], Done], jobs: Iterable[Job]) -> list[Done]:
    """`work` of each job. NumPy's own threads stay off, or they would spin beside torch's."""
    with (
        _turn,
        _libraries().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        return list(pool.map(work, jobs))
