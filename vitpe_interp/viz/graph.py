"""A circuit as a graph in columns, whose edges go round the parts that they pass."""

import graphlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from vitpe_interp.viz.style import AS_TEXT, GREY, add_legend, one_axes, set_title

# By the input that an edge enters: its colour, and its name in the legend.
_INPUTS = {
    "q": ("#0072B2", "into queries"),
    "k": ("#D55E00", "into keys"),
    "v": ("#009E73", "into values"),
    "scores": ("#CC79A7", "into scores"),
    "z": ("#E69F00", "into the output"),
    "": (GREY, "into an MLP or the score"),
}
_ROOTS = {
    "embed": "content",
    "pos_embed": "position\ntable",
    "rot_angles": "rotation",
    "pos_bias": "position\nbias",
    "pos_values": "position\nvalues",
}
_COLUMN, _NODE, _LANE = 1.3, 0.5, 0.1  # inches: between columns, and the height each thing takes
_HALF_WIDTH = 0.25  # of a node, in columns


class Arrow(NamedTuple):
    """An edge between two nodes, the input that it enters, and its signed strength."""

    sender: str
    receiver: str
    input: str
    weight: float


def draw_graph(arrows: Sequence[Arrow], title: str, ax: Axes | None) -> Axes:
    """Width shows an arrow's strength, colour its input, and dashes that it works against."""
    routes, places = _lay_out(arrows)
    xs, ys = np.array(list(places.values())).T
    ax = one_axes(ax, (max(5.5, _COLUMN * (xs.max() + 1)), np.ptp(ys) + 1.7))
    strongest = max(abs(arrow.weight) for arrow in arrows) or 1
    used = [name for name in _INPUTS if any(arrow.input == name for arrow in arrows)]
    for arrow, route in zip(arrows, routes, strict=True):
        points = np.array([places[stop] for stop in route])
        inputs = [name for name in used if any(a[1:3] == (arrow[1], name) for a in arrows)]
        points[-1, 1] += 0.08 * ((len(inputs) - 1) / 2 - inputs.index(arrow.input))
        ax.plot(
            *_smooth(points),
            color=_INPUTS[arrow.input][0],
            linewidth=0.6 + 4.4 * abs(arrow.weight) / strongest,
            linestyle="-" if arrow.weight >= 0 else (0, (2, 1)),
            alpha=0.8,
            solid_capstyle="butt",
        )
    for node, place in places.items():
        if isinstance(node, str):
            fill = "#fff3d6" if node in _ROOTS else "#f2f2f2" if "_mlp" in node else "white"
            box = {"boxstyle": "round,pad=0.45", "facecolor": fill, "edgecolor": "#444444"}
            ax.text(*place, _name(node), ha="center", va="center", size=9, bbox=box, **AS_TEXT)
    entries: dict[str, Artist] = {
        _INPUTS[name][1]: Line2D([], [], color=_INPUTS[name][0], linewidth=2.5) for name in used
    }
    if any(arrow.weight < 0 for arrow in arrows):
        entries["works against"] = Line2D([], [], color="black", linestyle=(0, (2, 1)))
    add_legend(ax, entries, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3)
    ax.set(xlim=(-0.45, xs.max() + 0.45), ylim=(ys.min() - 0.35, ys.max() + 0.35))
    ax.set_axis_off()
    set_title(ax, title)
    return ax


def _name(node: str) -> str:
    layer, _, kind = node.partition("_")
    if node in _ROOTS or not kind:
        return _ROOTS.get(node, node)
    return f"MLP {layer}" if kind == "mlp_out" else f"{kind}\n{layer}"


def _lay_out(
    arrows: Sequence[Arrow],
) -> tuple[list[list[Hashable]], dict[Hashable, tuple[float, float]]]:
    """The stops of each arrow, and each stop's (column, height), after Sugiyama et al. (1981).

    In each column that an arrow passes it takes a lane, which it shares with its sender's others.
    """
    senders: dict[str, list[str]] = defaultdict(list)
    for arrow in arrows:
        senders[arrow.receiver].append(arrow.sender)
    column: dict[Hashable, int] = {}
    for node in graphlib.TopologicalSorter(senders).static_order():
        column[node] = 1 + max((column[sender] for sender in senders.get(node, ())), default=-1)
    routes: list[list[Hashable]] = []
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for sender, receiver, name, _ in arrows:
        passed = range(column[sender] + 1, column[receiver])
        lanes: dict[Hashable, int] = {(sender, name, index): index for index in passed}
        column |= lanes
        routes.append([sender, *lanes, receiver])
        for left, right in pairwise(routes[-1]):
            neighbours[left].append(right)
            neighbours[right].append(left)
    columns = [[s for s in column if column[s] == i] for i in range(max(column.values()) + 1)]
    height = dict.fromkeys(column, 0.0)
    for stops in [*columns, *columns[::-1]] * 6:  # each moves toward those that it is joined to
        stops.sort(key=lambda stop: float(np.mean([height[other] for other in neighbours[stop]])))
        room = np.array([_NODE if isinstance(stop, str) else _LANE for stop in stops])
        height.update(zip(stops, room.cumsum() - (room + room.sum()) / 2, strict=True))
    return routes, {stop: (float(column[stop]), height[stop]) for stop in column}


def _smooth(points: np.ndarray) -> np.ndarray:
    """A curve that runs level through each column, and bends only between them."""
    step = np.linspace(0, 1, 24)
    eased = step**2 * (3 - 2 * step)
    bends = [
        np.column_stack([x0 + _HALF_WIDTH + step * (1 - 2 * _HALF_WIDTH), y0 + eased * (y1 - y0)])
        for (x0, y0), (_, y1) in pairwise(points)
    ]
    return np.concatenate([points[:1], *bends, points[-1:]]).T
