"""What all figures share: one look for each condition, plain text, and a canvas without pyplot."""

import io
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, final

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.legend import Legend

# For anything that a user named: matplotlib would otherwise read `$` as the start of a formula.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

PANEL = (4.2, 3.0)  # inches
_SMALL_MAP = 2.0
GREY = "#767676"

# Okabe and Ito's colours without the yellow, then three of Paul Tol's.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288"),
)
_MARKERS = "os^DvPX<>*h"
_DASHES = ("-", "--", "-.")
_USUAL_SLOTS = {
    **{"intact": 0, "permuted": 1, "no PE": 2},
    **{"learned": 0, "sincos": 4, "rope": 3, "relative": 2, "relative_bias": 5, "none": 6},
    **{"alibi": 7, "causal": 8, "manifold": 9, "RPT": 1, "untrained": 5},
}


class LineStyle(NamedTuple):
    """How one condition is drawn. The fields are matplotlib's keywords."""

    color: str
    marker: str
    linestyle: str


def line_styles(names: Iterable[str], in_order: bool = False) -> dict[str, LineStyle]:
    """A distinct style for each name.

    A look follows from the name, so it is the same in every figure. Only where two names ask for
    one colour does the later one move to the next that is free. `in_order` gives unfamiliar names
    the first free colours instead, which are the easiest to tell apart.
    """
    names, n_colours = list(dict.fromkeys(names)), len(_COLOURS)
    slots: dict[str, int] = {}
    for name in sorted(names, key=lambda name: name not in _USUAL_SLOTS):
        by_name = 3 + zlib.crc32(name.encode()) % (n_colours - 3)
        wanted = _USUAL_SLOTS.get(name, 0 if in_order else by_name)
        lap = len(slots) // n_colours * n_colours
        candidates = (lap + (wanted + step) % n_colours for step in range(n_colours))
        slots[name] = next(slot for slot in candidates if slot not in slots.values())
    return {name: _look(slots[name]) for name in names}


def _look(slot: int) -> LineStyle:
    return LineStyle(*(kind[slot % len(kind)] for kind in (_COLOURS, _MARKERS, _DASHES)))


def png(figure: Figure, dpi: int = 110) -> bytes:
    """`figure` as a PNG file."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi, facecolor="white")
    return file.getvalue()


@final
class _ShownFigure(Figure):
    """Notebooks only know how to show a `Figure` once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return png(self)


@final
class _ShownAxes(Axes):
    """The only axes of a figure, which stands for the figure at the end of a notebook cell."""

    def _repr_png_(self) -> bytes:
        return png(figure_of(self))


def figure_of(ax: Axes) -> Figure:
    """The whole figure that holds `ax`."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def new_figure(width: float, height: float) -> Figure:
    """A figure of this size in inches that pyplot does not know of, so it shows only once."""
    return _ShownFigure(figsize=(width, height), layout="constrained")


def one_axes(ax: Axes | None, size: tuple[float, float] = PANEL) -> Axes:
    """`ax`, or the only axes of a new figure."""
    return new_figure(*size).add_subplot(axes_class=_ShownAxes) if ax is None else ax


def many_axes(ax: Any, shape: tuple[int, int]) -> np.ndarray:
    """The caller's axes in this shape, or new ones with room for a colour bar."""
    rows, columns = shape
    if ax is None:
        figure = new_figure(_SMALL_MAP * columns + 1.5, _SMALL_MAP * rows + 0.6)
        return np.asarray(figure.subplots(rows, columns, squeeze=False))
    given = np.asarray(ax, dtype=object)
    if given.size != rows * columns:
        raise ValueError(f"This figure needs {rows}×{columns} axes, and ax holds {given.size}.")
    return given.reshape(shape)


def tidy(ax: Axes, xlabel: str, ylabel: str) -> None:
    """Label a chart's axes, and quieten its frame."""
    ax.set_xlabel(xlabel, **AS_TEXT)
    ax.set_ylabel(ylabel, **AS_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#ececec", linewidth=0.7)
    ax.set_axisbelow(True)


def set_title(ax: Axes, *parts: object, layer: int | None = None) -> None:
    """Say above a panel what it shows, leaving out the parts that are None or empty."""
    words = [str(part) for part in parts if part not in (None, "")]
    words += [] if layer is None else [f"layer {layer}"]
    ax.set_title(", ".join(words), fontsize="medium", **AS_TEXT)


def add_legend(on: Axes | FigureBase, entries: Mapping[str, Artist], **options: Any) -> Legend:
    """A legend that shows every name as it is written, even one that starts with `_`."""
    options = {"frameon": False, "fontsize": "small", **options}
    legend = on.legend(list(entries.values()), ["name"] * len(entries), **options)
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, **AS_TEXT)
    return legend
