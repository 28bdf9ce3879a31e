"""Timing contenders in turns, and printing them as a Markdown table."""

import statistics
import time
from functools import cache

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vitpe_interp.matmul import linear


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
def peak_flops(device):
    """The rate of the fastest large fp32 matrix product here."""
    x = torch.ones(2048, 768, device=device)
    weight = torch.ones(1536, 768, device=device)
    fastest = min(seconds(lambda: linear(x, weight)) for _ in range(100))
    return 2 * 2048 * 768 * 1536 / fastest


def floor(work):
    """Seconds for the matrix products and convolutions that `work` makes, at that rate."""
    rate = peak_flops("cuda" if torch.cuda.is_initialized() else "cpu")
    # The counter knows torch's plain products, and neither oneDNN's nor the fused attention.
    torch.backends.mkldnn.enabled = False
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    torch.backends.mkldnn.enabled = True
    return counter.get_total_flops() / rate


def versus(title, ours, baseline, *more):
    """A row: our time, the baseline's, and how many times faster we are."""
    mine, theirs = race({"ours": ours, "baseline": baseline}, budget=2, min_rounds=2).values()
    row(title, duration(mine), duration(theirs), f"{theirs / mine:.2f}×", *more)


def relative(work, budget=0.6):
    """The first one's time, then each other's as a multiple of it. In brackets, its floor."""
    base, *others = race(work, budget * len(work)).values()
    least, *floors = map(floor, work.values())
    multiples = (f"{t / base:.2f} ({f / base:.2f})" for t, f in zip(others, floors, strict=True))
    return [f"{duration(base)} ({least / base:.2f})", *multiples]


def duration(value):
    return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms"


def header(*columns):
    print()
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def columns(title, names, cases):
    header(title, *cases)
    for cells in zip(names, *cases.values(), strict=True):
        row(*cells)
