"""What each shortcut gains, and what conditions save by sharing their passes."""

from dataclasses import replace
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
    "Dropping the last block's patches": (blocks, "_patches_end_at", lambda *_: False),
    "Scores window by window": (blocks, "_lone_window", lambda *_: None),
    "Reusing a cache's memory": (buffers, "_SMALLEST", 2**60),
}


def without(change, work):
    with patch.object(*change):
        work()


@torch.no_grad()
def shortcuts(images, device):
    """How much longer some work takes without each shortcut."""
    tiny, vit_b = (vi.HookedViT.from_pretrained(name) for name in peers.MODELS.values())
    small, x = vi.HookedViT.from_pretrained("cifar10-learned"), torch.randn(64, 3, 224, 224)
    streams = ("ViT-B/16, batch 16, 12 streams", partial(vit_b.run_with_cache, x[:16], "resid_pre"))
    windowed = vi.new_model(
        replace(tiny.cfg, class_token=False, pooling="mean", pos_encoding="rope", window=8)
    )
    cases = [
        ("Scores window by window", "Tiny, 512 px", partial(windowed, torch.randn(2, 3, 512, 512))),
        ("oneDNN's products", *streams),
        ("A few images at a time", *streams),
        ("Dropping the last block's patches", *streams),
        (
            "Dropping the last block's patches",
            "0.8M model",
            partial(small, torch.randn(256, 3, 32, 32)),
        ),
        ("Attention in steps", "ViT-Tiny, 448 px", partial(tiny, torch.randn(4, 3, 448, 448))),
        ("Reusing a cache's memory", "ViT-B/16, full cache", partial(vit_b.run_with_cache, x[:8])),
    ]
    header("Shortcut", "Work", "Time", "Without it")
    for name, title, work in cases:
        both = {"with": work, "without": partial(without, WITHOUT[name], work)}
        taken, slower = race(both, budget=6, min_rounds=6).values()
        row(name, title, duration(taken), f"{slower / taken - 1:+.0%}")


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
