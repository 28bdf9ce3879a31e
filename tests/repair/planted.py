"""Features with a known positional part, and photos with a layout in common."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model

SIZE, WIDTH = (24, 32), 32  # a 6×8 grid
IMAGES = noise_images(60, SIZE)


def blind_model(**settings):
    """With no position encoding, its features follow the content wherever that goes."""
    return small_model("none", **{"image_size": SIZE, "n_layers": 1} | settings)


@dataclass(frozen=True)
class AtTheOutput(vi.Intervention):
    """Replaces the patch features with `make(features, noise)`, where each pass draws its noise."""

    make: Any

    def resolve(self, model):
        def plant(x, hook):
            patches = x[:, hook.run.n_prefix :]
            noise = hook.run.draws.normal(0, "plant", patches[0].numel()).view(patches.shape)
            patches.copy_(self.make(patches, noise))

        return [("ln_final_out", plant)]


def positional_part(sizes, seed=0, noise=0.5):
    """An edit that adds a map over the cells, of each of these sizes, along random directions."""
    generator = torch.Generator().manual_seed(seed)
    directions = torch.linalg.qr(torch.randn(WIDTH, len(sizes), generator=generator)).Q.T
    maps = torch.randn(48, len(sizes), generator=generator)
    maps = torch.linalg.qr(maps - maps.mean(0)).Q * 48**0.5 * torch.tensor(sizes)
    return AtTheOutput(lambda x, drawn: x + maps @ directions + noise * drawn), directions


def landscapes(n=60, seed=0):
    """Noise under a blue sky and over a green ground."""
    pixels = np.random.default_rng(seed).integers(0, 100, (n, *SIZE, 3), dtype=np.uint8)
    pixels[:, :8, :, 2] += 150
    pixels[:, -8:, :, 1] += 150
    return vi.load_images(pixels)
