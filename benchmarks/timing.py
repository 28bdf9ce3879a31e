"""Timing contenders in turns, and printing them as a Markdown table."""

import statistics
import time
from functools import cache

import torch

from vitpe_interp.model.matmul import linear


def seconds(function):
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(contenders, budget=3.0, min_rounds=1):
    """The median seconds of each. They take turns, so that drift in the machine hits all alike.

    The first round is dropped as a warm-up, unless it is the only one that the budget allows.
    """
    rounds = []
    while len(rounds) < min_rounds or (sum(map(sum, rounds)) < budget and len(rounds) < 50):
        rounds.append([seconds(function) for function in contenders.values()])
    medians = map(statistics.median, zip(*(rounds[1:] or rounds), strict=True))
    return dict(zip(contenders, medians, strict=True))


@cache
@torch.no_grad()
def peak_flops(device="cpu"):
    """The rate of the fastest large fp32 matrix product here."""
    x, weight = torch.ones(2048, 768, device=device), torch.ones(1536, 768, device=device)
    fastest = min(seconds(lambda: linear(x, weight)) for _ in range(20))
    return 2 * 2048 * 768 * 1536 / fastest


def floor(cfg, n_images, size=None, device="cpu"):
    """Seconds for the matrix products of whole passes, at that rate."""
    rows, columns = cfg.grid if size is None else cfg.grid_of(size, size)
    tokens, width = cfg.n_prefix + rows * columns, cfg.d_model
    block = 4 * width**2 + 2 * width * cfg.d_mlp + 2 * tokens * width
    per_image = 2 * tokens * (cfg.n_layers * block + 3 * cfg.patch_size**2 * width)
    return n_images * per_image / peak_flops(device)


def duration(value):
    if value is None:
        return ""
    return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms"


def header(*columns):
    print()
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
