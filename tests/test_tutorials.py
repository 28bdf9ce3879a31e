"""The tutorials run and read well as stored, and the API reference leaves nothing out."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import vitpe_interp as vi

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "tutorials").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(notebook, kind):
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def outputs(notebook):
    return [output for cell in cells(notebook, "code") for output in cell.outputs]


def n_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_a_tutorial_runs_and_draws_its_pictures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = n_pictures(notebook)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    assert n_pictures(notebook) == stored > 0


@each_notebook
def test_a_stored_tutorial_is_whole_clean_and_small(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in cells(notebook, "code")]
    assert counts == list(range(1, len(counts) + 1)), "Run it from top to bottom."
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", "Clear the warning or progress bar."
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w/])/\w+/\w+", text), "An output holds a path."
    assert path.stat().st_size < 600_000


@each_notebook
def test_the_links_of_a_tutorial_lead_somewhere(path):
    prose = "\n".join(cell.source for cell in cells(nbformat.read(path, as_version=4), "markdown"))
    links = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert links
    assert [link for link in links if not (path.parent / link).exists()] == []


def test_the_manual_lists_the_tutorials():
    listed = re.findall(r"^\| `(\d_\w+)` \|", (ROOT / "docs/index.md").read_text("utf-8"), re.M)
    assert listed == [path.stem for path in NOTEBOOKS]


def methods_and_properties(cls):
    """Those that this package defines, on the class or on a base."""
    return [
        name
        for base in cls.__mro__
        if base.__module__.startswith("vitpe_interp")
        for name, member in vars(base).items()
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property))
    ]


def test_the_api_reference_has_every_public_name(tmp_path):
    build = ["mkdocs", "build", "--quiet", "--no-strict", "--site-dir", tmp_path]
    subprocess.run([sys.executable, "-m", *build], cwd=ROOT, check=True)
    pages = "".join(page.read_text("utf-8") for page in (tmp_path / "api").glob("*.html"))
    documented = set(re.findall(r'<h\d id="vitpe_interp\.([\w.]+)"', pages))

    public = {*vi.__all__, "model.call.CallOptions", *(f"plot.{name}" for name in vi.plot.__all__)}
    for cls in (vi.HookedViT, vi.ActivationCache):
        public |= {f"{cls.__name__}.{name}" for name in methods_and_properties(cls)}
    assert public - documented == set()
