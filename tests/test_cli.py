import os
import subprocess
import sys

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.cli.main import main
from vitpe_interp.reports import page as report_page
from vitpe_interp.viz import page


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current folder: a model, photos, bad inputs, and an earlier report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "png", lambda figure, dpi: b"")
    small_model(n_layers=1).save_pretrained("model")
    for name in ("photos", "broken", "empty", "report"):
        (tmp_path / name).mkdir()
    for index, image in enumerate(noise_images(8)):
        image.save(f"photos/{index}.png")
        image.save(f"broken/{index}.png")
    (tmp_path / "broken/cut.png").write_bytes((tmp_path / "photos/0.png").read_bytes()[:100])
    earlier = vi.measure(small_model(), noise_images(3), vi.Loss())
    earlier.save("report", extra={"report.html": "earlier"})
    return tmp_path


def earlier_is_whole(workspace):
    folder = workspace / "report"
    held = vi.Result.load(folder).about["n_images"], (folder / "report.html").read_text("utf-8")
    return held == (3, "earlier") and len(list(folder.iterdir())) == 4


def run_python(code, **environment):
    command = [sys.executable, "-c", f"from vitpe_interp.cli.main import main\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_report_prints_a_table_and_writes_its_files(workspace, capsys):
    options = "--images photos --limit 6 --batch-size 4 --seed 2 --device cpu --fast"
    assert main(["report", "model", *options.split()]) == 0
    printed = capsys.readouterr().out
    assert "SSDC, highest" in printed
    assert "Left out: Accuracy" in printed
    about = vi.Result.load("report").about
    assert (about["n_images"], about["seed"]) == (6, 2)
    assert "<h1>Position in model</h1>" in (workspace / "report/report.html").read_text("utf-8")


def test_several_models_give_one_page(workspace, capsys):
    small_model("none", n_layers=2).save_pretrained("other")
    assert main(["report", "model", "other", "--images", "photos"]) == 0
    assert "Left out: The condition 'no PE', for other." in capsys.readouterr().out
    assert vi.Result.load("report").models == ["model", "other"]


def test_skipped_files_are_listed(workspace, capsys):
    assert main(["report", "model", "--images", "broken", "--skip-unreadable", "--out", "o"]) == 0
    assert "cut.png" in capsys.readouterr().out
    assert earlier_is_whole(workspace)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("./no-such-model", "no-such-model"),
        ("empty", "empty"),
        ("model model", "twice"),
        ("model --images broken", "cut.png"),
        ("model --images empty", "empty"),
        ("model --images nowhere", "nowhere"),
        ("model --images photos --split val", "val"),
        ("model --limit 0", "limit"),
        ("model --batch-size 0", "batch_size"),
        ("model --seed=-1", "seed"),
        ("model --device abacus", "abacus"),
        ("model --out photos/0.png", "0.png"),
    ],
)
def test_bad_input_gets_one_message(workspace, capsys, arguments, cause):
    assert main(["report", *arguments.split()]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("vitpe-interp: ")
    assert cause in message
    assert earlier_is_whole(workspace)


def test_ctrl_c_gets_one_message(workspace, capsys, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(report_page, "render_page", interrupt)
    assert main(["report", "model", "--images", "photos"]) == 130
    assert capsys.readouterr().err == "vitpe-interp: Interrupted.\n"
    assert earlier_is_whole(workspace)


def test_a_full_gpu_gets_one_message(workspace, capsys, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(report_page, "render_page", run_out)
    assert main(["report", "model", "--images", "photos"]) == 1
    assert capsys.readouterr().err.endswith("CUDA out of memory. Use a smaller batch size.\n")
    assert earlier_is_whole(workspace)


def test_a_model_that_cannot_be_downloaded_gets_one_message(workspace):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(workspace / "empty")}
    done = run_python("raise SystemExit(main(['report']))", **offline)
    assert done.returncode == 1
    (message,) = done.stderr.splitlines()
    assert "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k" in message
    assert earlier_is_whole(workspace)


def test_help_does_not_wait_for_torch():
    done = run_python("import sys; main(['report', '--help']); assert 'torch' not in sys.modules")
    assert done.returncode == 0, done.stderr
    assert "--skip-unreadable" in done.stdout
