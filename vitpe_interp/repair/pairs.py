"""Which photos the same-place test pairs: those that follow one another in a chain."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self, final

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vitpe_interp.data.images import Images, units_of
from vitpe_interp.metrics.activation import N_GROUPS, Stage

_LONGEST = 16  # units in a chain, so that many processes can share the chains


def with_copies_together(images: Images) -> Images:
    """`images`, in which files with the same content belong to one unit."""
    first_with: dict[int, int] = {}
    _, units = np.unique(units_of(images), return_inverse=True)
    twins = units.copy()
    for index, row in enumerate(images.rows.tolist()):
        with suppress(OSError):  # which the pass over the images reports, or skips
            twins[index] = first_with.setdefault(hash(images.source.content(row)), units[index])
    if (twins == units).all():
        return images
    links = coo_array((np.ones(len(units)), (units, twins)), shape=(units.max() + 1,) * 2)
    return replace(images, groups=connected_components(links, directed=False)[1][units].astype(int))


@final
@dataclass(frozen=True, eq=False)
class Chains:
    """The images in a seeded order, cut into chains. No chain spans two stages or splits a unit.

    A photo is paired with the few before it in its chain, so only those need to be held.

    Attributes:
        by_stage: The indices of each chain's images, in the order in which they are read.
        of_image: The number of each image's chain.
        units: The number of each image's unit.
    """

    by_stage: Mapping[Stage, list[np.ndarray]]
    of_image: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, images: Images, stages: Mapping[Stage, np.ndarray], seed: int) -> Self:
        """Ten chains or more, as far as each can have two units."""
        units, rng = units_of(images), np.random.default_rng(seed)
        n_units, by_stage = len(np.unique(units)), {}
        for stage, indices in stages.items():
            _, unit_of = np.unique(units[indices], return_inverse=True)
            n_own = int(unit_of.max()) + 1
            wanted = max(round(N_GROUPS * n_own / n_units), math.ceil(n_own / _LONGEST))
            n_chains = max(1, min(wanted, n_own // 2))
            places = pd.Series(rng.permutation(n_own)[unit_of], index=indices)
            # Units take turns, so that an image's neighbours in the chain belong to others.
            ordered = places.iloc[np.lexsort((places, places.groupby(places).cumcount()))]
            by_stage[stage] = [
                own.index.to_numpy() for _, own in ordered.groupby(ordered % n_chains)
            ]
        of_image = np.empty(len(images), dtype=np.int64)
        for number, chain in enumerate(chain for own in by_stage.values() for chain in own):
            of_image[chain] = number
        return cls(by_stage, of_image, units)

    def share(self, rank: int, n_ranks: int) -> dict[Stage, np.ndarray]:
        """The images of each stage that one of several processes reads: whole chains."""
        return {
            stage: np.concatenate([np.empty(0, np.int64), *chains[rank::n_ranks]])
            for stage, chains in self.by_stage.items()
        }

    def are_paired(self, image: int, other: int) -> bool:
        is_one_chain = self.of_image[image] == self.of_image[other]
        return bool(is_one_chain and self.units[image] != self.units[other])
