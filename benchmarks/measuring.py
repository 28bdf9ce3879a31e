"""What `measure` costs over a bare forward pass, and how it grows with the number of images."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.timing import duration, header, race, row, seconds
from vitpe_interp.model.streaming import default_batch_size

N_IMAGES = 500


def repeated(images, count):
    return images[np.arange(count) % len(images)]


@torch.no_grad()
def overhead(images, device):
    """From files, decoding included, against a pass over pixels that are ready in memory."""
    images = repeated(images, N_IMAGES)
    header(f"{N_IMAGES} images", "Bare pass", "Geometry, 12 layers", "Linear probes, 12 layers")
    for title, name in peers.MODELS.items():
        model = vi.HookedViT.from_pretrained(name, device=device)
        batches = model.preprocess(images).split(default_batch_size(model))
        vi.measure(model, images[:8], progress=False)
        work = {
            "bare": lambda model=model, batches=batches: [model(x) for x in batches],
            "geometry": lambda model=model: vi.measure(model, images, progress=False),
            "probes": lambda m=model: vi.measure(m, images, vi.PositionProbe(), progress=False),
        }
        bare, *others = race(work, budget=40).values()
        row(title, duration(bare), *(f"{duration(t)} ({t / bare - 1:+.0%})" for t in others))


def _time_and_memory(images, count, device):
    model, images = (
        vi.HookedViT.from_pretrained(peers.VIT_TINY, device=device),
        repeated(images, count),
    )
    measure, start = vi.measure, time.perf_counter()
    measure(model, images, progress=False)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def growth(images, device):
    """The geometry metrics on ViT-Tiny, each count in a process of its own."""
    header("Images", "Time", "Peak memory")
    for count in (N_IMAGES, 10 * N_IMAGES):
        # A fork server's children start small; others inherit this process's peak.
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            taken, megabytes = pool.submit(_time_and_memory, images, count, device).result()
        row(f"{count:,}", duration(taken), f"{megabytes:,.0f} MB")


def fast_path(images, device):
    """The geometry metrics on ViT-B/16 from decoded images, and the error of half precision."""
    exact = vi.HookedViT.from_pretrained(peers.VIT_B, device=device)
    count = 64 if exact.device.type == "cpu" else 40 * default_batch_size(exact)
    distinct = np.stack([np.asarray(image.resize((224, 224))) for image in images.sample(count)])
    decoded, tables = repeated(vi.load_images(distinct), count), []
    header(f"ViT-B/16, {count:,} decoded images", "img/s", "Largest error in SSDC")
    for title, model in {"fp32": exact, "fast path": exact.accelerated()}.items():
        vi.measure(model, decoded[: default_batch_size(model)], progress=False)
        taken = seconds(lambda m=model: tables.append(vi.measure(m, decoded, progress=False).table))
        error = (tables[-1].value - tables[0].value)[tables[0].metric == "ssdc"].abs().max()
        row(title, f"{count / taken:,.1f}", f"{error:.4f}")
