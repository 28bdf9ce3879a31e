"""An installed copy works away from the checkout, so it holds every file that it needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

USES_EVERY_DATA_FILE = """
import sys, vitpe_interp as vi
assert vi.__file__.startswith(sys.argv[1]), vi.__file__
model = vi.HookedViT.from_pretrained("cifar10-rope")
x = model.preprocess(vi.load_images()[:1])
vi.show_attention(model.run_with_cache(x, interventions=vi.Stylize())[1]).html
vi.load_study("geometry")
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def pip(action, *arguments):
    run(sys.executable, "-m", "pip", action, "--no-deps", "--no-build-isolation", *arguments)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_writes_the_default_report(source, tmp_path):
    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("This copy is not a git repository")
    site = tmp_path / "site"
    pip("install", "--target", site, requirement)
    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}

    assert (site / "vitpe_interp" / "py.typed").exists()
    run(sys.executable, "-c", USES_EVERY_DATA_FILE, site, **elsewhere)
    printed = run(site / "bin" / "vitpe-interp", "report", **elsewhere)
    assert "crops" in printed
    assert "ssdc" in (tmp_path / "report" / "table.csv").read_text("utf-8")
    assert "<h1>" in (tmp_path / "report" / "report.html").read_text("utf-8")


def test_the_package_and_its_help_do_not_wait_for_torch():
    script = (
        "import sys, vitpe_interp.cli.main as m; m.main(['--help']); print('torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", script).split()[-1] == "False"
