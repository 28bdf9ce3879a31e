"""The Python blocks of the README and the manual run, and the manual's tables are true."""

import re
import sys
import types
from pathlib import Path

import pytest

import vitpe_interp as vi
from tests.helpers import SCHEMES, pixels, small_model

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def in_folder_with_photos(tmp_path, monkeypatch):
    for index, image in enumerate(vi.load_images(limit=24)):
        folder = tmp_path / "photos" / ("n01440764", "n02102040")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index}.jpg")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("in_folder_with_photos")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, monkeypatch):
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, notebook.__name__, notebook)
    for index, block in enumerate(BLOCK.findall(page.read_text("utf-8")), 1):
        exec(compile(block, f"{page.name}, block {index}", "exec"), vars(notebook))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_table_of_which_intervention_acts_on_which_scheme(scheme):
    table = (ROOT / "docs/schemes.md").read_text("utf-8").split("## Which intervention")[1]
    (row,) = re.findall(rf"^\| `{scheme}` \|(.*)\|$", table, re.MULTILINE)
    columns = [
        vi.ScalePE(0.5),
        vi.ScalePE(0.5, layers=0),
        vi.ScalePE(0.5, heads=0),
        vi.ScalePE(0.5, axis="row"),
        vi.ScalePE(0.5, band=0),
        vi.AblatePE("mean"),
        vi.MovePositions(shift=(0, 1), wrap=True),
    ]
    model, x = small_model(scheme), pixels()
    for cell, intervention in zip(row.split("|"), columns, strict=True):
        if cell.strip():
            assert (model(x, interventions=intervention) - model(x)).abs().max() > 1e-4
        else:
            with pytest.raises(vi.NotApplicableError):
                model(x, interventions=intervention)
