"""Stored work is reused only while all that a user's code reads stays the same."""

import subprocess
import sys
from dataclasses import replace
from types import ModuleType

import pytest

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.fingerprint import fingerprint

HEADER = """
import argparse, dataclasses, enum, functools, types
import einops, numpy as np, torch, torch.nn.functional as F, vitpe_interp as vi
from einops import rearrange
from math import pi, sin
"""
READER = """
class Mine(vi.PerImageMetric):
    def scores(self, seen):
        return use(seen)
value = Mine()
"""
# Each defines the global `use`, with {n} wherever its behaviour is set.
GLOBALS = {
    "number": "use = {n}",
    "tensor": "use = torch.zeros(5000); use[2000] = {n}",
    "complex tensor": "use = torch.tensor([{n}j])",
    "dictionary": "use = dict(scales=[1, {n}], names=set('abc'))",
    "namespace": "use = argparse.Namespace(table=np.full(3, 1 + {n} * 1e-12))",
    "generator": "use = np.random.default_rng({n})",
    "choice of a function": "use = [torch.sin, torch.cos][{n}]",
    "helper's code": "def use(x): return x + {n}",
    "helper's global": "K = {n}\ndef use(x): return [K * each for each in x]",
    "helpers in a ring": "K = {n}\ndef other(x): return use(K)\ndef use(x): return other(x)",
    "cached helper": "K = {n}\n@functools.cache\ndef use(x): return K",
    "decorated helper": "K = {n}\n@torch.no_grad()\ndef use(x): return K",
    "compiled helper": "K = {n}\n@torch.compile\ndef use(x): return K",
    "partial": "K = {n}\nuse = functools.partial(lambda x, by: K, by=1)",
    "class": "class use:\n  scale = {n}",
    "class in a table": "K = {n}\nclass A:\n  def __getitem__(self, i): return K\nuse = dict(a=A)",
    "slots": "@dataclasses.dataclass(slots=True)\nclass A:\n  k: int\nuse = A({n})",
    "enum": "use = enum.Enum('Kind', 'a b')({n} + 1)",
    "module's attribute": "use = torch.nn.Sequential(torch.nn.Identity()); use[0].scale = {n}",
    "model": "use = vi.new_model(vi.HookedViTConfig(n_layers=1), {n})",
    "intervention": "use = vi.ScalePE({n})",
    "settings file": "import mine\nK = {n}\ndef use(x): return mine.K",
    "import in a function": "K = {n}\ndef use(x):\n  from mine import K as k\n  return k",
}
OTHER_READERS = {
    "function": "K = {n}\nvalue = vi.MovePositions(to=lambda p: p + K)",
    "own slots": "@dataclasses.dataclass(frozen=True, slots=True)\n"
    "class A(vi.Intervention):\n  k: int\n  resolve = None\nvalue = A({n})",
    "property": "K = {n}\nclass A:\n  k = property(lambda self: K)\nvalue = A()",
    "base": "K = {n}\nclass A:\n  def f(self): return K\nclass B(A): pass\nvalue = B()",
    "decorated": "K = {n}\nclass A:\n  @torch.no_grad()\n  def f(self): return K\nvalue = A()",
    "attribute": "K = types.SimpleNamespace(k={n})\nclass A:\n  settings = K\nvalue = A()",
    "factory": "def g(k):\n  class A:\n    def f(self): return k\n  return A()\nvalue = g({n})",
}
SOURCES = {name: source + READER for name, source in GLOBALS.items()} | OTHER_READERS


def script(source, file="mine.py"):
    """The module `mine`, as after running `source` in a new process."""
    module = sys.modules["mine"] = ModuleType("mine")
    module.__file__ = file
    exec(HEADER + source, vars(module))
    return module


def hash_of(source, **options):
    return fingerprint(script(source, **options).value)


@pytest.mark.parametrize("kind", SOURCES)
def test_the_hash_follows_what_the_code_reads_and_nothing_else(kind):
    one, other = (SOURCES[kind].format(n=n) for n in (0, 1))
    assert hash_of(one) == hash_of(f"UNREAD = 5\n{one}") != hash_of(other)


def test_the_hash_is_the_same_in_another_process():
    code = (
        f"from {__name__} import SOURCES, hash_of\n"
        "print(*(hash_of(source.format(n=0)) for source in SOURCES.values()))"
    )
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    mine = {kind: hash_of(source.format(n=0)) for kind, source in SOURCES.items()}
    assert dict(zip(SOURCES, theirs, strict=True)) == mine


def test_an_installed_package_that_extends_this_one_is_the_users():
    hashes = {hash_of(f"use = {n}{READER}", file="site-packages/mine.py") for n in (0, 1)}
    assert len(hashes) == 2


READS_ONLY_LIBRARIES = """
@dataclasses.dataclass(frozen=True)
class Mine(vi.Intervention):
    region: object = vi.Region(rows=0)
    extra: list = dataclasses.field(default_factory=list)
    limit = None
    def resolve(self, model):
        import scipy
        super(Mine, self).__post_init__()
        return rearrange, einops.reduce, F.relu, np.pi, sin(pi), len, vi.AblatePE()
kind = enum.Enum("Kind", "a b").a
value = [Mine(), vi.MovePositions(to=lambda p: torch.sin(p)), kind]
"""


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the hash is of 3.11's bytecode")
def test_code_that_reads_only_libraries_has_the_hash_of_the_first_release():
    assert hash_of(READS_ONLY_LIBRARIES) == "9414e8e8afc028a6"


EXTENSIONS = """
SCALE, GAIN, SHIFT, CALLS = 0.0, 1.0, 0.0, []
def wave(at): return SCALE * at.coordinates.sum(-1, keepdim=True).sin()
class Wave(vi.PositionScheme, name="wave"):
    def embed(self, at): return wave(at) * torch.linspace(-1, 1, self.cfg.d_model)
class Mean(vi.PerImageMetric):
    def scores(self, seen): return {"mean": GAIN * seen.patches[..., 0].mean(-1)}
class Counted(vi.PerImageMetric):
    def scores(self, seen):
        CALLS.append(1)
        return {"one": torch.ones(len(seen.patches))}
class Shift(vi.Intervention):
    def __init__(self): self.point = "embed"
    def resolve(self, model): return [(self.point, lambda x, hook: x + SHIFT)]
"""
STUDY = """
data = { source = "shapes", train_limit = 8, test_limit = 8 }
model = { d_model = 16, n_layers = 1, n_heads = 2, patch_size = 8, pos_encoding = "wave" }
runs.a.trained = false
measure.main.metrics = ["Loss"]
"""


def study_of(folder, metric, *edits):
    (folder / "s.toml").write_text(STUDY)
    study = vi.load_study(folder / "s.toml")
    block = replace(study.measurements["main"], metrics=[metric], conditions={"edited": edits})
    return replace(study, measurements={"main": block})


@pytest.mark.parametrize(("name", "n_models"), [("SCALE", 2), ("GAIN", 1), ("SHIFT", 1)])
def test_a_study_does_again_what_a_global_changes(name, n_models, tmp_path):
    mine = script(EXTENSIONS)
    study = study_of(tmp_path, mine.Mean(), mine.Shift())

    def value(out):
        return vi.run_study(study, tmp_path / out, progress=False).table.value[0]

    first = value("kept")
    assert value("kept") == first
    setattr(mine, name, 5.0)
    assert value("kept") == value("fresh") != first
    assert len(list(tmp_path.glob("kept/runs/*"))) == n_models
    assert len(list(tmp_path.glob("kept/runs/*/measured/*"))) == 2


def test_a_study_ends_though_its_metric_changes_a_global(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("It waits for finished work."))
    study = study_of(tmp_path, script(EXTENSIONS).Counted())
    assert vi.run_study(study, tmp_path, progress=False).table.value[0] == 1


def test_processes_with_different_globals_are_refused(tmp_path, monkeypatch):
    mine, gathered = script(EXTENSIONS), []
    study = study_of(tmp_path, mine.Mean())
    monkeypatch.setattr("vitpe_interp.distributed.gather", lambda v: gathered.append(v) or [v])
    vi.run_study(study, tmp_path, progress=False)
    mine.GAIN = 2.0
    monkeypatch.setattr("vitpe_interp.distributed.gather", lambda v: [gathered[0], v])
    with pytest.raises(ValueError, match="different studies"):
        vi.run_study(study, tmp_path, progress=False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("SCALE", "the code of wave"), ("SHIFT", "interventions"), ("GAIN", "hooks")],
)
def test_a_checkpoint_is_refused_after_a_global_changed(name, cause, tmp_path):
    mine = script(EXTENSIONS + "def amplify(z, hook): return GAIN * z")

    def train():
        model = small_model("wave", n_layers=1)
        model.add_hook("z", mine.amplify)
        options = {"interventions": mine.Shift(), "checkpoint": tmp_path, "progress": False}
        return vi.train(model, noise_images(8), epochs=1, **options)

    assert train().equals(train())
    setattr(mine, name, 5.0)
    with pytest.raises(ValueError, match=f"another run: it has {cause} = .*globals"):
        train()
