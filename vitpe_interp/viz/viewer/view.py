"""A piece of HTML that shows in a notebook and saves as a page."""

from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import final

from vitpe_interp.storage import StrPath, write_files

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{title}</title>
<body style="margin: 24px">
{html}
</body>
</html>
"""


@dataclass(frozen=True, repr=False)
class View:
    """An interactive view that needs no server and no network. A notebook shows it.

    Attributes:
        html: A fragment with all its data, script and styles, to put in a page of your own.
        title: What it shows, in plain text.

    Example:
        ```python
        vi.find_units(model, images).show().save("units.html")
        ```
    """

    html: str
    title: str

    def save(self, path: StrPath) -> None:
        """Write the view as one HTML file, at `path`."""
        file = Path(path)
        if not file.name or file.expanduser().is_dir():
            raise ValueError(f"{file} is a folder. Name a file, such as {file / 'view.html'}.")
        write_files(
            file.parent, {file.name: _PAGE.format(title=escape(self.title), html=self.html)}
        )

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.title}, {len(self.html) / 1e6:.2f} MB>"


@final
class AttentionView(View):
    """The `View` that `show_attention`, `attention_heads` and `attention_pattern` return."""
