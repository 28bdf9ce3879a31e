"""Choosing, for some units, as many others that write as much and carry little position."""

import warnings

import numpy as np
import pandas as pd

_LITTLE_POSITION = 0.05  # a `pos_share` below this
_LEEWAY = 0.05  # a seed chooses among units whose length is this close to the nearest one's
_TOO_WEAK = 0.5


def matched_rows(
    table: pd.DataFrame, chosen: pd.DataFrame, seed: int, top_up: bool = False
) -> pd.DataFrame:
    """A partner in `table` for each of its rows `chosen`, in their order; then any to `top_up`."""
    rng, partners, extras = np.random.default_rng(seed), dict[int, int](), list[int]()
    others = table.drop(chosen.index)
    others = others[others["pos_share"].fillna(0) < _LITTLE_POSITION]
    for layer, rows in chosen.groupby(chosen["layer"].fillna(-1)):
        pool = others.loc[others["layer"].fillna(-1) == layer, "total_written"]
        own = rows["total_written"].sort_values(ascending=False)
        taken = _nearest(own.to_numpy(), pool, rng)
        partners.update(zip(own.index, taken, strict=True))
        if top_up:
            rest = pool.drop(taken).sort_values(ascending=False)
            # A unit is added while that brings the two sums closer.
            extras += list(rest.index[rest.cumsum() - rest / 2 < own.sum() - pool[taken].sum()])
    matched = table.loc[[*map(partners.__getitem__, chosen.index), *extras]]
    theirs, ours = matched["total_written"].sum(), chosen["total_written"].sum()
    if theirs < _TOO_WEAK * ours:
        advice = "Choose fewer." if top_up else "top_up=True adds more units to make up for it."
        warnings.warn(
            f"The control's units write {theirs / ours:.0%} as much as the chosen ones, since the "
            f"others in their layers are smaller. {advice}",
            stacklevel=3,
        )
    return matched


def _nearest(written: np.ndarray, pool: "pd.Series[float]", rng: np.random.Generator) -> list[int]:
    """Ablation removes a vector, so units are compared by that vector's typical length."""
    if len(pool) < len(written):
        raise ValueError(
            f"A control for {len(written)} units of one layer needs as many others there that "
            f"carry little position, and there are {len(pool)}. Choose fewer units."
        )
    lengths, taken = np.sqrt(pool.to_numpy()), []
    for length in np.sqrt(written):
        gaps = np.abs(lengths - length)
        place = rng.choice(np.flatnonzero(gaps <= gaps.min() + _LEEWAY * length))
        taken.append(int(pool.index[place]))
        lengths[place] = np.inf
    return taken
