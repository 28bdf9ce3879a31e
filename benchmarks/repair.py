"""The command that debiases DINOv2-S, and what applying its fix adds to a pass."""

import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from torch.nn import functional as F

import vitpe_interp as vi
from benchmarks.commands import PROGRAM
from benchmarks.timing import duration, header, race, row
from vitpe_interp.model.call import Call

DINOV2_S = "facebook/dinov2-small"
COUNTS = (200, 500)  # both of which fill every batch and every chain of pairs


def _time_and_memory(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def debias_command(images, device):
    """`vitpe-interp debias` on DINOv2-S, from start to exit."""
    header("Photos", "Time", "Peak memory")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            photos = Path(scratch, "photos")
            photos.mkdir()
            for index in range(count):
                # A copy of a photo gets another quality, lest the probe refuse to score it.
                lap, own = divmod(index, len(images))
                images[own].save(photos / f"{index}.jpg", quality=95 - lap)
            options = ["--images", photos, "--device", device, "--out", Path(scratch, "out")]
            command = [*PROGRAM, "debias", DINOV2_S, *options]
            # A fork server's children start small; others inherit this process's peak.
            with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
                taken, megabytes = pool.submit(_time_and_memory, command).result()
        row(count, duration(taken), f"{megabytes:,.0f} MB")


@torch.no_grad()
def applying_a_fix(images, device):
    """All that a fix adds to `patch_features` of DINOv2-S, timed alone: it is lost in a pass."""
    model = vi.HookedViT.from_pretrained(DINOV2_S, device=device)
    fix = vi.Debias.fit(model, method="black")  # of rank 20, which is more than photos give
    header("Images in the batch", "A pass", "The intervention", "The exported map")
    for count in (1, 4, 16):
        x = model.preprocess(images[:count])
        stream, features = model(x, stop_at_layer=model.cfg.n_layers), model.patch_features(x)

        def final_norm(interventions, x=x, stream=stream):
            return model.ln_final(stream, Call(model, x, {"interventions": interventions}).run)

        work = {
            "pass": partial(model.patch_features, x),
            "with": partial(final_norm, fix),
            "without": partial(final_norm, None),
            "exported": partial(F.linear, features, fix.weight, fix.bias),
        }
        whole, edited, plain, exported = race(work, budget=8).values()
        shares = (f"{duration(t)} ({t / whole:.2%})" for t in (edited - plain, exported))
        row(count, duration(whole), *shares)
