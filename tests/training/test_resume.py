import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp import storage
from vitpe_interp.training import loop, resume
from vitpe_interp.training.step import Step

RESULTS = ["epoch", "loss", "train_accuracy", "eval_accuracy", "lr"]


def run(folder, model=None, **changes):
    model = model or small_model(dropout=0.1)
    options = {
        "images": noise_images(32),
        "eval_images": noise_images(8, seed=3),
        "interventions": vi.PermuteTokens(),
        "epochs": 3,
        "batch_size": 16,
    }
    return model, vi.train(model, checkpoint=folder, progress=False, **options | changes)


def assert_same(first, second):
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)
    assert first[1][RESULTS].equals(second[1][RESULTS])
    assert first[0].cfg.provenance == second[0].cfg.provenance


@pytest.mark.parametrize("stop_at", [1, 3, 4])
def test_an_interrupted_run_ends_with_the_same_bits(tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr(resume, "_SECONDS_BETWEEN_SAVES", 0)
    model, steps = small_model(dropout=0.1), []

    take_step = Step.__call__

    def interrupt_once(step, *batch):
        steps.append(int(step.number))
        if len(steps) == stop_at + 1:
            raise KeyboardInterrupt
        take_step(step, *batch)

    unbroken = run(None)
    monkeypatch.setattr(Step, "__call__", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, model)
    assert_same(run(tmp_path, model), unbroken)
    assert steps == [*range(stop_at + 1), *range(stop_at // 2 * 2, 6)]


def test_a_finished_run_is_loaded_and_not_repeated(tmp_path, monkeypatch):
    (model, history), unsaved = run(tmp_path), run(None)
    monkeypatch.setattr(Step, "__call__", lambda *_: pytest.fail("a finished run took a step"))
    for again in (small_model(dropout=0.1), model):
        assert run(tmp_path, again)[1].equals(history)
        assert_same((again, history), unsaved)


def test_hooks_and_open_interventions_are_part_of_the_run(tmp_path):
    def run_under(edit):
        model = small_model()
        with model.hooks([("z", lambda z, hook: z / model.cfg.n_heads)]), model.intervene(edit):
            return run(tmp_path, model)

    first = run_under(vi.ScalePE(0.5))
    assert "ScalePE(alpha=0.5)" in first[0].cfg.provenance["scopes"]
    assert_same(run_under(vi.ScalePE(0.5)), first)
    with pytest.raises(ValueError, match="it has hooks = "):
        run_under(vi.AblatePE())
    with pytest.raises(ValueError, match="it has hooks = "):
        run(tmp_path, small_model())


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    run(tmp_path)
    before = (tmp_path / "training.safetensors").read_bytes()
    for name, changes in [
        ("epochs", {"epochs": 4}),
        ("muon_lr", {"muon_lr": 0.01}),
        ("images", {"images": noise_images(32, seed=9)}),
        ("eval_images", {"eval_images": None}),
        ("interventions", {"interventions": vi.PermuteTokens(seed=1)}),
        ("pos_encoding", {"model": small_model("rope", dropout=0.1)}),
        ("initial weights", {"model": small_model(seed=1, dropout=0.1)}),
    ]:
        with pytest.raises(ValueError, match=f"another run: it has {name} = "):
            run(tmp_path, **changes)
    assert (tmp_path / "training.safetensors").read_bytes() == before


def test_a_checkpoint_outlives_a_release_that_adds_a_setting(tmp_path, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(vi.Recipe):
        clip: float = field(default=0.0, metadata={"added_later": True})

    history = run(tmp_path / "earlier")[1]
    monkeypatch.setattr(loop, "Recipe", Later)
    assert run(tmp_path / "earlier")[1].equals(history)
    run(tmp_path / "clipped", clip=1.0)
    for folder, clip in [("earlier", 1.0), ("clipped", 0.0)]:
        with pytest.raises(ValueError, match="it has clip = "):
            run(tmp_path / folder, clip=clip)


def test_a_truncated_checkpoint_is_named(tmp_path):
    run(tmp_path)
    state = tmp_path / "training.safetensors"
    state.write_bytes(state.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"training\.safetensors is truncated"):
        run(tmp_path)


def test_a_crash_between_the_two_files_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "_SECONDS_BETWEEN_SAVES", 0)
    real, renamed = Path.replace, []

    def fail_once(path, target):
        renamed.append(target)
        if len(renamed) == 4:
            raise OSError(28, "No space left on device")
        return real(path, target)

    monkeypatch.setattr(Path, "replace", fail_once)
    with pytest.raises(OSError, match="No space left"):
        run(tmp_path)
    assert len(storage.read_tensors(tmp_path / "training.safetensors")["history"]) == 1
    assert_same(run(tmp_path), run(None))


def test_two_runs_cannot_share_a_folder(tmp_path):
    hold = "import filelock, sys\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    command = [sys.executable, "-c", hold, str(tmp_path / ".vitpe-interp.lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(OSError, match="Another process"):
            run(tmp_path)
        other.communicate(b"\n")


def test_a_users_edited_code_or_attribute_is_another_run(tmp_path):
    class Scale(vi.Intervention):
        def __init__(self, factor):
            self.factor = factor

        def resolve(self, model):
            return [("pos_embed", lambda table, hook: self.factor * table)]

    def train(factor):
        model = small_model("ramp", n_layers=1)
        vi.train(model, noise_images(), interventions=Scale(factor), epochs=1, checkpoint=tmp_path)

    class Ramp(vi.PositionScheme, name="ramp"):
        def embed(self, at):
            return at.coordinates[..., :1].expand(-1, -1, 32)

    train(1)
    train(1)
    with pytest.raises(ValueError, match="interventions"):
        train(0)
    Ramp.embed = lambda self, at: at.coordinates[..., 1:].expand(-1, -1, 32)
    with pytest.raises(ValueError, match="the code of ramp"):
        train(1)
