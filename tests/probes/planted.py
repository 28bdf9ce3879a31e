"""Streams with a known answer, and the plain caches that oracles start from."""

from dataclasses import dataclass
from typing import Any

import torch

import vitpe_interp as vi
from vitpe_interp.analysis.measure import stages

GRID = (3, 4)
COORDINATES = torch.cartesian_prod(*map(torch.arange, GRID)).float()


@dataclass(frozen=True)
class Plant(vi.Intervention):
    """Replaces the patch tokens entering block 0 with `make(noise)`, drawn for each image."""

    make: Any

    def resolve(self, model):
        def plant(x, hook):
            patches = x[:, hook.run.n_prefix :]
            noise = hook.run.draws.normal(0, "plant", patches[0].numel()).view(patches.shape)
            patches.copy_(self.make(noise))

        return [(("resid_pre", 0), plant)]


def with_coordinates(noise):
    """Row in channel 0 and column in channel 1, with a huge channel and two constant ones."""
    noise[..., :2] = COORDINATES + 0.02 * noise[..., :2]
    noise[..., 2] = 3000 + 500 * noise[..., 2]
    noise[..., 3], noise[..., 4] = 0.0, 123.456
    return noise


def streams(model, images, layer, interventions=None, site="resid_pre"):
    """Patch tokens as (image, patch, width) in double precision, with the draws of `measure`."""
    x, ids = model.preprocess(images), range(len(images))
    _, cache = model.run_with_cache(x, site, interventions=interventions, image_ids=ids)
    return cache[site, layer][:, model.cfg.n_prefix :].double()


def split(images):
    """Indices of the fit, validation and test images."""
    return stages(images, True, 0).values()


def row(result, metric, **where):
    table = result.table[result.table.metric == metric]
    for column, value in where.items():
        table = table[table[column] == value]
    assert len(table) == 1
    return table.iloc[0]
