"""Nothing that the package writes costs a user a file, a result, or the end of a command."""

import io
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.cli.main import app, main
from vitpe_interp.reports import report as reports
from vitpe_interp.studies import runner
from vitpe_interp.training import loop
from vitpe_interp.viz import page

OUT = Path("out/tiny")
TRAIN = "train shapes --limit 20 --d-model 16 --n-layers 1 --n-heads 2 --epochs 1"
STUDY = """
data = { source = "shapes", train_limit = 8, test_limit = 8 }
model = { d_model = 16, n_layers = 1, n_heads = 2, d_mlp = 16, patch_size = 8 }
runs.plain.trained = false
measure.main.metrics = ["Loss"]
[[claims]]
text = "Positif, évidemment"
value = { metric = "loss", run = "plain", condition = "intact" }
at_least = 0
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "png", lambda figure, dpi: b"")
    Path("tiny.toml").write_text(STUDY, encoding="utf-8")


def report(n_images=6, out=OUT):
    return vi.report(small_model(n_layers=1), noise_images(n_images), out)


def save(n_images=6, **options):
    vi.measure(small_model(), noise_images(n_images), vi.Loss()).save(OUT, **options)


def train_command():
    app([*TRAIN.split(), "--out", str(OUT)])


def train():
    vi.train(small_model(), noise_images(8), epochs=1, checkpoint=OUT, progress=False)


def study():
    vi.run_study("tiny.toml", "out", progress=False)


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def assert_refused_before_the_work(write, name, monkeypatch):
    before = contents()
    for module, work in [(reports, "measure"), (loop, "Feed"), (runner, "_rehearse")]:
        monkeypatch.setattr(module, work, lambda *_, **__: pytest.fail("The work began."))
    with pytest.raises(FileExistsError, match=f"{name} is in the way"):
        write()
    assert contents() == before


WRITTEN = [
    *((report, name) for name in ("table.csv", "report.html", "result.json")),
    *((save, name) for name in ("table.csv", "result.json")),
    *((study, name) for name in ("table.csv", "claims.csv", "report.html", "study.json")),
    (train_command, "history.csv"),
    (train, "training.json"),
]


@pytest.mark.parametrize(("write", "name"), [*WRITTEN, (train, "training.safetensors")])
def test_a_users_file_is_never_replaced(write, name, monkeypatch):
    OUT.mkdir(parents=True)
    (OUT / name).write_text('{"format_version": 1, "mine": true}')
    assert_refused_before_the_work(write, name, monkeypatch)


@pytest.mark.parametrize(("write", "name"), WRITTEN)
def test_our_file_is_replaced_until_a_user_changes_it(write, name, monkeypatch):
    write()
    write()
    with (OUT / name).open("a") as file:
        file.write("my notes")
    assert_refused_before_the_work(write, name, monkeypatch)


def test_a_stored_result_vouches_only_for_its_own_files(monkeypatch):
    save()
    for name in ("report.html", "notes.txt"):
        (OUT / name).write_text("mine")
    assert_refused_before_the_work(report, "report.html", monkeypatch)
    assert_refused_before_the_work(lambda: save(extra={"notes.txt": ""}), "notes.txt", monkeypatch)


def test_a_result_does_not_replace_the_table_of_a_study(monkeypatch):
    study()
    assert_refused_before_the_work(save, "table.csv", monkeypatch)


def test_reports_and_results_take_turns_in_a_folder_of_the_first_release():
    shutil.copytree(Path(__file__).parent / "format_1/result", OUT)
    for n_images, write in enumerate([report, save, report], 6):
        write(n_images)
        assert vi.Result.load(OUT).about["n_images"] == n_images


def test_a_save_that_was_killed_before_its_table_can_be_repeated():
    save(6)
    earlier = (OUT / "table.csv").read_bytes()
    save(7)
    (OUT / "table.csv").write_bytes(earlier)
    save(8)
    assert (OUT / "table.csv").read_text().endswith(",8\n")


@pytest.mark.parametrize(
    ("first", "module", "work"), [(report, reports, "measure"), (train_command, loop, "Feed")]
)
def test_a_folder_is_held_for_the_whole_run(first, module, work, monkeypatch):
    real, errors = getattr(module, work), []

    def with_a_rival(*arguments, **options):
        monkeypatch.setattr(module, work, real)
        with ThreadPoolExecutor() as pool:
            errors.append(pool.submit(report, 9).exception())
        return real(*arguments, **options)

    monkeypatch.setattr(module, work, with_a_rival)
    first()
    assert "Another process is writing" in str(errors[0])


@pytest.mark.parametrize("command", ["report nowhere/", f"{TRAIN} --scheme rop"])
def test_bad_input_leaves_no_new_folder(command):
    Path("mine").mkdir()
    assert main([*command.split(), "--out", "mine/new/deep"]) == 1
    assert list(Path("mine").iterdir()) == []


def test_a_report_and_a_model_share_a_folder():
    table = report().result.table
    train_command()
    assert vi.HookedViT.from_pretrained(OUT).cfg.n_classes == 4
    assert vi.Result.load(OUT).table.equals(table)


@pytest.mark.parametrize("encoding", ["cp932", "ascii"])
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("report model --limit 24 --out é", ["3x4 grid", "Probe R^2", "Wrote \\xe9"]),
        (f"{TRAIN} --out é", ["Saved to \\xe9"]),
        ("study tiny.toml", ["\\xe9videmment", ">= 0"]),
        ("study é", ["Unknown preset '\\xe9'"]),
        ("study --help", ["--print"]),
    ],
)
def test_a_command_prints_on_any_console(command, expected, encoding, monkeypatch):
    small_model(n_layers=1).save_pretrained("model")
    console = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, console)
    assert main(command.split()) == (command == "study é")
    printed = console.buffer.getvalue().decode(encoding)
    assert [text for text in expected if text not in printed] == []


def test_a_report_prints_from_python_on_any_console():
    assert str(report()).isascii()
