"""What `measure` costs over a bare forward pass, and how it grows with the number of images."""

import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.timing import duration, floor, header, race, row, seconds
from vitpe_interp.streaming import default_batch_size

N_IMAGES = 500


def repeated(images, count):
    return images[np.arange(count) % len(images)]


def plain_geometry(source, blocks, images, transform):
    """The geometry metrics as one would write them: hooks on the source library, and SciPy."""
    from scipy import stats

    cosines, ranks = [0] * len(blocks), [0] * len(blocks)

    def add(layer, module, inputs):
        patches = inputs[0][:, 1:]
        gram, unit = patches @ patches.mT, F.normalize(patches, dim=-1)
        ranks[layer] += (gram.diagonal(0, 1, 2).sum(1) ** 2 / gram.square().sum((1, 2))).sum()
        cosines[layer] += (unit @ unit.mT).sum(0)

    hooks = [b.register_forward_pre_hook(partial(add, layer)) for layer, b in enumerate(blocks)]
    device = next(source.parameters()).device
    for start in range(0, len(images), 16):
        source(torch.stack(list(map(transform, images[start : start + 16]))).to(device))
    for hook in hooks:
        hook.remove()
    pairs = np.triu_indices(196, 1)
    cells = np.indices((14, 14)).reshape(2, -1)
    closeness = -np.abs(cells[:, pairs[0]] - cells[:, pairs[1]]).sum(0)
    return [(stats.spearmanr(c.cpu().numpy()[pairs], closeness), c.mean()) for c in cosines], ranks


@torch.no_grad()
def overhead(images, device):
    """From files, decoding included, against a pass over pixels that are ready in memory."""
    import timm

    images, transform = repeated(images, N_IMAGES), timm.data.create_transform(224)
    tiny, vit_b = peers.load_timm().to(device), peers.load_transformers().to(device)
    sources = {"ViT-Tiny": (tiny, tiny.blocks), "ViT-B/16": (vit_b, vit_b.vit.layers)}
    header(
        f"{N_IMAGES} images", "Floor", "Bare pass", "Geometry", "Linear probes", "Plain geometry"
    )
    for title, name in peers.MODELS.items():
        model = vi.HookedViT.from_pretrained(name, device=device)
        batches = model.preprocess(images).split(default_batch_size(model))
        measure = partial(vi.measure, model, progress=False)
        least = floor(partial(measure, images[:1])) * N_IMAGES
        work = {
            "bare": lambda model=model, batches=batches: [model(x) for x in batches],
            "geometry": partial(measure, images),
            "probes": partial(measure, images, vi.PositionProbe()),
            "plain": partial(plain_geometry, *sources[title], images, transform),
        }
        bare, geometry, probes, plain = race(work, budget=60).values()
        over = (f"{duration(t)} ({t / bare - 1:+.0%})" for t in (geometry, probes))
        row(
            title,
            duration(least),
            duration(bare),
            *over,
            f"{duration(plain)} ({plain / geometry:.2f}×)",
        )


def _time_and_memory(work, name, images, count, device):
    model, images = vi.HookedViT.from_pretrained(name, device=device), repeated(images, count)
    taken = seconds(partial(work, model, images))
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def by_count(work, name, images, device, counts=(N_IMAGES, 10 * N_IMAGES)):
    """The time and peak memory of `work(model, images)`, in a process for each count."""
    header("Images", "Time", "Peak memory")
    for count in counts:
        # A fork server's children start small; others inherit this process's peak.
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            taken, peak = pool.submit(_time_and_memory, work, name, images, count, device).result()
        row(f"{count:,}", duration(taken), f"{peak:,.0f} MB")


def growth(images, device):
    """The geometry metrics on ViT-Tiny, each count in a process of its own."""
    by_count(partial(vi.measure, progress=False), peers.VIT_TINY, images, device)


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
