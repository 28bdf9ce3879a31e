"""Choosing, for some units, as many others that write as much and carry little position."""

import warnings

import numpy as np
import pandas as pd

_LITTLE_POSITION = 0.05  # a `pos_share` below this
_LEEWAY = 0.05  # a seed chooses among units whose length is this close to the nearest one's
_TOO_WEAK = 0.5


def matched_rows(table: pd.DataFrame, chosen: pd.DataFrame, seed: int) -> pd.DataFrame:
    """For each of the rows `chosen` of `table`, another of its layer, with none used twice."""
    rng, partners = np.random.default_rng(seed), {}
    others = table.drop(chosen.index)
    others = others[others["pos_share"].fillna(0) < _LITTLE_POSITION]
    for layer, own in chosen.groupby(chosen["layer"].fillna(-1)):
        pool = others[others["layer"].fillna(-1) == layer]
        if len(pool) < len(own):
            raise ValueError(
                f"A control for {len(own)} units of one layer needs as many others there "
                f"that carry little position, and there are {len(pool)}. Choose fewer units."
            )
        # Ablation removes a vector, so units are compared by that vector's typical length.
        lengths, free = np.sqrt(pool["total_written"].to_numpy()), np.ones(len(pool), dtype=bool)
        for index, written in own["total_written"].sort_values(ascending=False).items():
            gaps = np.where(free, np.abs(lengths - np.sqrt(written)), np.inf)
            partner = rng.choice(np.flatnonzero(gaps <= gaps.min() + _LEEWAY * np.sqrt(written)))
            partners[index], free[partner] = pool.index[partner], False
    matched = table.loc[[partners[index] for index in chosen.index]]
    theirs, ours = matched["total_written"].sum(), chosen["total_written"].sum()
    if theirs < _TOO_WEAK * ours:
        warnings.warn(
            f"The control's units write {theirs / ours:.0%} as much as the chosen ones, since no "
            "others in their layers are as large. Say so beside any comparison of the two.",
            stacklevel=3,
        )
    return matched
