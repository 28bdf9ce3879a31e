"""How often `Result.compare`'s 95% intervals cover zero, where there is no true difference.

Each trial plants tokens with a position code under two conditions. An image has the same content
in both, as in a real comparison, and noise of its own in each.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

import vitpe_interp as vi

CONFIG = vi.HookedViTConfig(image_size=24, d_model=16, n_layers=1, n_heads=1, d_mlp=16, n_classes=3)
CODE = 0.5 * torch.cartesian_prod(*[torch.arange(6.0)] * 2).sub(2.5) @ torch.eye(2, 16)
METRICS = [
    vi.SSDC(),
    vi.PositionProbe(),
    vi.EffectiveRank(),
    vi.PositionalComponents(),
    vi.Accuracy(),
    vi.Loss(),
]
ROWS = ["ssdc", "probe_r2", "probe_accuracy", "effective_rank", "pos_variance", "accuracy", "loss"]


@dataclass(frozen=True)
class Planted(vi.Intervention):
    trial: int
    condition: str

    def resolve(self, model):
        def plant(stream, hook):
            shared, own = (
                hook.run.draws.normal(self.trial, kind, stream[0].numel()).view_as(stream)
                for kind in ("content", self.condition)
            )
            stream[:] = shared + 0.7 * own
            stream[:, 1:] += CODE

        return [("resid_pre", plant)]


def coverage(n_trials, n_images=200):
    """The share of trials whose interval holds zero, for each metric."""
    model, covered = vi.new_model(CONFIG), []
    for trial in range(n_trials):
        rng = np.random.default_rng(trial)
        pixels = rng.integers(0, 256, (n_images, 24, 24, 3), dtype=np.uint8)
        images = vi.load_images(pixels, labels=rng.integers(0, 3, n_images))
        conditions = {name: Planted(trial, name) for name in "ab"}
        result = vi.measure(model, images, METRICS, conditions, seed=trial, progress=False)
        table = result.compare("a", "b").set_index("metric").loc[ROWS]
        covered.append((table["low"] <= 0) & (table["high"] >= 0))
    return pd.concat(covered, axis=1).mean(axis=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    print(coverage(parser.parse_args().trials).to_string(float_format="{:.1%}".format))
