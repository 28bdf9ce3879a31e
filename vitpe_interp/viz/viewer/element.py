"""From a view's data to one self-contained element."""

import hashlib
import json
from html import escape
from importlib.resources import files
from typing import Any

MAX_MEGABYTES = 25


def element(kind: str, data: dict[str, Any]) -> str:
    """A custom element has no id to clash, and its shadow root keeps the page's styles out.

    Args:
        kind: Names the view's .js, .css and .html files. Its script defines the class `Viewer`.
        data: What that class finds in `this.data`.
    """
    script, style = (_read(f"shared.{end}") + _read(f"{kind}.{end}") for end in ("js", "css"))
    markup = f"<style>{style}</style>{_read(f'{kind}.html')}"
    # A page can define a tag once only, and a notebook may hold views from two releases.
    tag = f"vitpe-{kind}-{hashlib.sha256(script.encode()).hexdigest()[:8]}"
    view = json.dumps({**data, "markup": markup}, separators=(",", ":"), allow_nan=False)
    return (
        f'<{tag} class="vitpe-{kind}" data-view="{escape(view)}">'
        f"This view of {kind} needs JavaScript. In Jupyter, trust the notebook.</{tag}>\n"
        f"<script>(() => {{\n{script}\n"
        f'if (!customElements.get("{tag}")) customElements.define("{tag}", Viewer);\n'
        "})();</script>"
    )


def colours(name: str) -> list[list[int]]:
    """One of matplotlib's colour maps, as 256 RGBA bytes."""
    from matplotlib import colormaps

    return [list(map(int, rgba)) for rgba in colormaps[name](range(256), bytes=True)]


def _read(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")
