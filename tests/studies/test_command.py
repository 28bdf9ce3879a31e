import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import vitpe_interp as vi
from tests.helpers import torchrun
from vitpe_interp.cli.main import main
from vitpe_interp.storage import read_tensors

SCRIPT = "import sys; from vitpe_interp.cli.main import main; sys.exit(main())"


def test_a_printed_preset_is_the_same_study_and_needs_no_torch(tmp_path):
    script = SCRIPT.replace("main())", "main() or 'torch' in sys.modules)")
    command = [sys.executable, "-c", script, "study", "anchoring", "--print"]
    copy = tmp_path / "anchoring.toml"
    copy.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    assert vi.load_study(copy) == vi.load_study("anchoring")


def test_overrides_reach_the_run(tiny, out, capsys):
    options = (
        "--seeds 1 --epochs 1 --runs plain --limit 6 --set train.batch_size=4 --set title=Mine"
    )
    assert main(["study", str(tiny), "--out", str(out), *options.split()]) == 0
    result = vi.StudyResult.load(out / "tiny")
    (model,) = result.about["models"]
    assert (model["recipe"]["epochs"], model["recipe"]["batch_size"]) == (1, 4)
    assert (result.about["title"], set(result.table["n_images"])) == ("Mine", {6})
    assert "not run" in capsys.readouterr().out


def test_a_killed_study_resumes_to_the_same_table(tiny, out, tmp_path, capsys):
    arguments = ["study", str(tiny), "--seeds", "1", "--epochs", "60", "--out"]
    process = subprocess.Popen([sys.executable, "-c", SCRIPT, *arguments, out])
    try:
        while not (saved := list(out.glob("runs/learned-*/checkpoint/training.safetensors"))):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        assert main([*arguments, str(out)]) == 1
        assert "Another process is writing to" in capsys.readouterr().err
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL
    before = read_tensors(saved[0])["history"]
    assert 0 < len(before) < 60

    assert main([*arguments, str(out)]) == 0
    assert "plain" not in capsys.readouterr().err
    # The very same times show that these epochs were not run again.
    history = pd.read_csv(saved[0].parents[1] / "history.csv")
    assert list(history["seconds"][: len(before)]) == pytest.approx(before[:, 5].tolist(), 1e-9)
    assert main([*arguments, str(tmp_path / "unbroken")]) == 0
    table = "tiny/table.csv"
    assert (out / table).read_bytes() == (tmp_path / "unbroken" / table).read_bytes()


def test_two_processes_share_the_runs(tiny, out, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, pathlib, contextlib, vitpe_interp as vi\n"
        "log = pathlib.Path(__file__).with_name('rank' + os.environ['RANK'])\n"
        "with contextlib.redirect_stderr(log.open('w', 1, 'utf-8')):\n"
        "    result = vi.run_study(vi.load_study(sys.argv[1], seeds=3), sys.argv[2])\n"
        "assert (result.folder / 'report.html').exists()\n"
    )
    torchrun(script, tiny, out)
    logs = [(tmp_path / f"rank{rank}").read_text(encoding="utf-8") for rank in (0, 1)]
    assert [log.count(": training") for log in logs] == [3, 3]
    alone = vi.run_study(vi.load_study(tiny, seeds=3), tmp_path / "alone", progress=False)
    pd.testing.assert_frame_equal(vi.StudyResult.load(out / "tiny").table, alone.table, atol=1e-4)
