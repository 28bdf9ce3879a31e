import subprocess
import sys

import pandas as pd
import pytest

import vitpe_interp as vi
from tests.helpers import small_model
from vitpe_interp.cli.main import main

TINY = "--limit 80 --d-model 16 --n-layers 1 --n-heads 2 --epochs 2"


def command(out, extra="", data="shapes"):
    return main(["train", data, "--out", str(out), *TINY.split(), *extra.split()])


def test_it_trains_saves_and_resumes(tmp_path, capsys):
    assert command(tmp_path, "--scheme learned+rope --permute") == 0
    cfg, history = vi.HookedViT.from_pretrained(tmp_path).cfg, pd.read_csv(tmp_path / "history.csv")
    assert (cfg.schemes, cfg.class_names[0]) == (("learned", "rope"), "red square")
    assert cfg.provenance["interventions"] == ["PermuteTokens()"]
    assert cfg.provenance["data"].startswith("72 images")
    assert cfg.provenance["accuracy"] == history["eval_accuracy"][1]
    assert "right on 8 images" in capsys.readouterr().out

    assert command(tmp_path, "--scheme learned+rope --permute") == 0
    assert pd.read_csv(tmp_path / "history.csv").equals(history)
    assert command(tmp_path, "--scheme rope") == 1
    assert "another run" in capsys.readouterr().err


def test_an_eval_split_leaves_all_images_for_training(tmp_path):
    assert command(tmp_path, "--eval-split test") == 0
    record = vi.HookedViT.from_pretrained(tmp_path).cfg.provenance
    assert record["data"].startswith("80 images")
    assert record["eval_data"].endswith("shapes (test)")


def test_it_never_replaces_another_model(tmp_path, capsys):
    small_model().save_pretrained(tmp_path)
    assert command(tmp_path) == 1
    assert "already holds a model" in capsys.readouterr().err


def test_it_never_replaces_a_model_that_was_changed_since(tmp_path, capsys):
    assert command(tmp_path) == 0
    tuned = vi.HookedViT.from_pretrained(tmp_path)
    tuned.W_pos.data.zero_()
    tuned.save_pretrained(tmp_path)
    assert command(tmp_path) == 1
    assert not vi.HookedViT.from_pretrained(tmp_path).W_pos.any()


@pytest.mark.parametrize(
    ("data", "extra", "message"),
    [
        ("shapes", "--scheme rop", "Did you mean 'rope'"),
        ("sample", "", "needs labels"),
        ("shapes", "--device xpu:7", "no such GPU"),
        ("shapes", "--d-mlp 100000000000", "GB"),
    ],
)
def test_mistakes_end_in_a_message(tmp_path, capsys, data, extra, message):
    assert command(tmp_path, extra, data) == 1
    assert message in capsys.readouterr().err


def test_help_does_not_import_torch():
    code = (
        "import sys; from vitpe_interp.cli.main import main; main(['train', '--help']); "
        "sys.exit('torch' in sys.modules)"
    )
    assert b"--permute" in subprocess.check_output([sys.executable, "-c", code])


def test_it_does_not_score_the_training_images(tmp_path, capsys):
    assert main(["train", "shapes", "--eval-data", "shapes", "--out", str(tmp_path)]) == 1
    assert "among the training images" in capsys.readouterr().err
