"""A self-contained HTML page of sentences, figures and tables."""

import base64
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import jinja2
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitpe_interp.viz.style import figure_of, png

_DPI = 150
_CSS_PIXELS_AN_INCH = 92


@final
@dataclass(frozen=True)
class Section:
    """One part of a page, shown in the order of its fields. All text is escaped.

    Attributes:
        heading: Its title.
        sentences: A paragraph each.
        figures: Figures, or an axes of each. They sit side by side where there is room.
        tables: Shown without their index. Floats get three decimals, and missing cells a dash.
        note: Small print under them: how to read the figures, or how they were made.
        code: Lines to copy. They come before the note.
    """

    heading: str
    sentences: Sequence[str] = ()
    figures: Sequence[Figure | Axes] = ()
    tables: Sequence[pd.DataFrame] = ()
    note: str = ""
    code: str = ""


def render_page(
    title: str,
    sections: Sequence[Section],
    facts: Mapping[str, object] | None = None,
    lead: Section | None = None,
) -> str:
    """One HTML file with its figures inside. It has no script and makes no request.

    Args:
        title: The page's heading.
        sections: Its parts, in order.
        facts: Short entries under the heading, such as `{"Model": ..., "Images": ...}`.
        lead: A part that comes before even those. Its heading is set as the page's first sentence.
    """
    page = _template("page.html.jinja")
    return page.render(title=title, sections=sections, facts=facts or {}, lead=lead)


def render_table(table: pd.DataFrame, caption: str = "") -> str:
    """`table` alone as HTML, as a page would show it."""
    return _template("table.html.jinja").render(table=table, caption=caption)


def cell_text(cell: Any) -> str:
    """How a table shows one value."""
    if pd.isna(cell):
        return "–"
    is_float = isinstance(cell, numbers.Real) and not isinstance(cell, numbers.Integral)
    return f"{cell:z.3f}" if is_float else str(cell)


def _picture(drawn: Figure | Axes) -> dict[str, object]:
    figure = drawn if isinstance(drawn, Figure) else figure_of(drawn)
    parts = [(ax.get_title(), ax.get_ylabel(), ax.get_xlabel()) for ax in figure.axes]
    words = [figure.get_suptitle(), *(text for part in parts for text in part)]
    return {
        "data": base64.b64encode(png(figure, _DPI)).decode(),
        "width": round(figure.get_figwidth() * _CSS_PIXELS_AN_INCH),
        "description": "; ".join(dict.fromkeys(filter(None, words))),
    }


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vitpe_interp.viz"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(picture=_picture, cell_text=cell_text)
    return environment.get_template(name)
