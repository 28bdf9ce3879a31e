import base64
import io
import re

import pandas as pd
from PIL import Image

from vitpe_interp.viz.page import Section, render_page, render_table
from vitpe_interp.viz.style import one_axes

ODD = '</script><b x="1">'


def test_every_text_is_escaped():
    ax = one_axes(None)
    ax.set_title(ODD)
    section = Section(ODD, [ODD], [ax], [pd.DataFrame({ODD: [ODD]})], ODD)
    page = render_page(ODD, [section], {ODD: ODD})
    assert "<b " not in page
    assert "</script>" not in page
    assert page.count("&lt;/script&gt;&lt;b x=&#34;1&#34;&gt;") == 10


def test_figures_are_inside_and_nothing_else_is_linked():
    page = render_page("Title", [Section("Part", figures=[one_axes(None, (2, 1))])])
    icon, picture = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert icon == "data:,"
    data = base64.b64decode(picture.removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(data)).size == (300, 150)


def test_cells_keep_their_kind():
    table = pd.DataFrame({"layer": pd.array([3, None], "Int64"), "value": [-1e-9, 0.12345]})
    cells = re.findall(r"<td>(.*?)</td>", render_page("Title", [Section("Part", tables=[table])]))
    assert cells == ["3", "0.000", "–", "0.123"]


def test_a_notebook_is_told_not_to_typeset_a_table():
    opening = re.match(r'<table class="(.*?)">', render_table(pd.DataFrame({"$a$": ["$b$"]})))
    assert set(opening[1].split()) == {"tex2jax_ignore", "mathjax_ignore"}  # MathJax 2 and 3
