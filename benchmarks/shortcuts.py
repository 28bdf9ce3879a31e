"""What each shortcut gains, and what conditions save by sharing their passes."""

from functools import partial
from unittest.mock import patch

import pandas as pd
import torch

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.timing import duration, header, race, row
from vitpe_interp import matmul
from vitpe_interp.analysis.passes import Pass
from vitpe_interp.cache import buffers
from vitpe_interp.model.kernels import attention, blocks

WITHOUT = {
    "oneDNN's products": (matmul, "onednn_is_faster", lambda: False),
    "Attention in steps": (attention, "_steps_beat_the_kernel", lambda *_: False),
    "A few images at a time": (blocks, "_count_chunks", lambda *_: 1),
    "No patches in the last MLP": (blocks, "_patches_end_at", lambda *_: False),
    "Reusing a cache's memory": (buffers, "_SMALLEST", 2**60),
}


def without(change, work):
    with patch.object(*change):
        work()


@torch.no_grad()
def shortcuts(images, device):
    """The time without each shortcut, as a multiple of the time with all of them."""
    tiny, vit_b = (vi.HookedViT.from_pretrained(name) for name in peers.MODELS.values())
    small, x = vi.HookedViT.from_pretrained("cifar10-learned"), torch.randn(64, 3, 224, 224)
    works = {
        "0.8M model, batch 256": partial(small, torch.randn(256, 3, 32, 32)),
        "ViT-Tiny, batch 64": partial(tiny, x),
        "ViT-Tiny, batch 16, full cache": partial(tiny.run_with_cache, x[:16]),
        "ViT-B/16, batch 16, 12 streams": partial(vit_b.run_with_cache, x[:16], "resid_pre"),
    }
    header("Work", "Time", *WITHOUT)
    for title, work in works.items():
        others = {name: partial(without, change, work) for name, change in WITHOUT.items()}
        every, *times = race({"all": work, **others}, budget=10, min_rounds=6).values()
        row(title, duration(every), *(f"{time / every:.2f}" for time in times))


def shared_passes(images, device):
    """`measure` on ViT-B/16 with ablations of a head, in units of the intact condition alone."""
    model = vi.HookedViT.from_pretrained(peers.VIT_B, device=device)
    last = vi.MeanCosine(site="ln_final_out")
    measure = partial(vi.measure, model, images.sample(8), last, progress=False)
    cases = {
        "Intact, and one in each of 12 blocks": {"intact": []}
        | {str(layer): vi.Ablate("z", layers=layer, heads=0) for layer in range(12)},
        "Eight, spread over the last three blocks": {
            str(head): vi.Ablate("z", layers=9 + head % 3, heads=head) for head in range(8)
        },
        "Eight, each in all of the last three": {
            str(head): vi.Ablate("z", layers=[9, 10, 11], heads=head) for head in range(8)
        },
    }
    header("Conditions", "Passes", "Unshared", "Largest difference")
    for title, conditions in cases.items():
        tables = []

        def work(conditions=conditions, tables=tables):
            tables.append(measure(conditions).table.value)

        unshared = partial(without, (Pass, "follow", lambda *_: None), work)
        one, shared, apart = race({"one": measure, "a": work, "b": unshared}, 1, 4).values()
        difference = pd.concat(tables, axis=1).diff(axis=1).abs().max(axis=None)
        row(title, f"{shared / one:.2f}", f"{apart / one:.2f}", f"{difference:.0e}")
