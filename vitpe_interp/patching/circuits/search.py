"""From a ranking of all the edges to a small set that is faithful enough."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Int

from vitpe_interp.patching.circuits.wiring import node_of

Edges = Int[np.ndarray, " _"]  # indices among all the edges, strongest first

_PRECISION = 1 / 16  # of the shortest part of the ranking that suffices
_MOST_TRIALS = 64  # in one round of leaving edges out


def smallest_set(
    table: pd.DataFrame, faithfulness_of: Callable[[Edges], float], aim: float
) -> Edges:
    """The top of the ranking that reaches `aim`, less the edges that it can do without.

    Every step is kept only if an exact run confirms it.

    Args:
        table: All the edges, strongest first, indexed by their place in the wiring.
        faithfulness_of: Runs one set.
        aim: The faithfulness to reach.
    """

    def suffices(edges: Edges) -> bool:
        return faithfulness_of(edges) >= aim - 1e-5  # so that rounding cannot miss an aim of 1

    ranking = table.index.to_numpy()
    too_few, enough = 0, 1
    while enough < len(ranking) and not suffices(ranking[:enough]):
        too_few, enough = enough, min(4 * enough, len(ranking))
    while enough - too_few > max(1, _PRECISION * enough):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(ranking[:middle]) else (middle, enough)
    edges = ranking[:enough]
    while True:
        connected = _connected(table.loc[edges], table.sort_index())
        edges = connected if len(connected) < len(edges) and suffices(connected) else edges
        before = len(edges)
        for group in np.array_split(edges[::-1], min(before, _MOST_TRIALS)):
            rest = edges[~np.isin(edges, group)]
            edges = rest if len(rest) and suffices(rest) else edges
        # A small set ends when no edge can go, and a large one when few more do.
        if len(edges) == before or len(edges) > max(_MOST_TRIALS, 0.75 * before):
            return edges


def _connected(chosen: pd.DataFrame, every: pd.DataFrame) -> Edges:
    """Less the edges into parts that send nothing on, which are most of the waste in a ranking."""
    can_send = set(every["sender"])
    while True:
        nodes = chosen["receiver"].map(node_of)
        is_used = nodes.isin(chosen["sender"]) | ~nodes.isin(can_send)
        if is_used.all():
            return chosen.index.to_numpy()
        chosen = chosen[is_used]
