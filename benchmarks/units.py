"""What `find_units` costs over its two passes, and what its browser and `find_artifacts` take."""

from functools import partial

import torch

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.timing import duration, header, race, row, seconds
from vitpe_interp.streaming import default_batch_size

N_IMAGES = 64


def plain_maps(model, batches):
    """Only the maps, as one would write it: a cache of each batch, summed."""
    for interventions in ([], vi.PermuteTokens()):
        total = 0
        for x in batches:
            _, cache = model.run_with_cache(x, "post", interventions=interventions)
            total += torch.stack([post[:, 1:].sum(0) for post in cache.values()])


@torch.no_grad()
def units(images, device):
    """All neurons, from files, against an intact and a permuted pass over pixels in memory."""
    images = images.sample(N_IMAGES)
    header(f"{len(images)} images", "Two passes", "find_units", "Plain maps", "show(), 200 units")
    for title, name in peers.MODELS.items():
        model = vi.HookedViT.from_pretrained(name, device=device)
        batches = model.preprocess(images).split(default_batch_size(model))
        find = partial(vi.find_units, model, images, progress=False)

        def passes(model=model, batches=batches):
            # Stopping at the stream keeps the last block whole, since its neurons are read.
            for interventions in ([], vi.PermuteTokens()):
                for x in batches:
                    model(x, interventions=interventions, stop_at_layer=model.cfg.n_layers)

        work = {"passes": passes, "find": find, "plain": partial(plain_maps, model, batches)}
        bare, ours, plain = race(work, budget=30, min_rounds=2).values()
        over = (f"{duration(t)} ({t / bare - 1:+.0%})" for t in (ours, plain))
        show, views = partial(find().show, progress=False), []
        taken = seconds(lambda show=show, views=views: views.append(show()))
        row(title, duration(bare), *over, f"{duration(taken)}, {len(views[0].html) / 1e6:.1f} MB")


def artifacts(images, device):
    """`find_artifacts` with no setting: the survey, the search for neurons, and the cost."""
    images = images.sample(N_IMAGES)
    header(f"{len(images)} images", "find_artifacts", "Neurons ablated")
    for title, name in peers.MODELS.items():
        model, found = vi.HookedViT.from_pretrained(name, device=device), []
        find = partial(vi.find_artifacts, model, images, progress=False)
        taken = seconds(lambda find=find, found=found: found.append(find()))
        row(title, duration(taken), found[0].units["ablated"].sum())
