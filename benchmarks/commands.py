"""Whole processes, from start to exit, beside the same work in a Python that is running."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.measuring import repeated
from benchmarks.timing import duration, header, race, row, seconds

PROGRAM = [sys.executable, "-c", "import sys, vitpe_interp.cli.main as m; sys.exit(m.main())"]

run = partial(subprocess.run, check=True, capture_output=True)


def start_up(images, device):
    """Imports and help."""
    imports = ["import torch", "import torch, vitpe_interp", "from vitpe_interp import HookedViT"]
    commands = {code: [sys.executable, "-c", code] for code in imports}
    commands["vitpe-interp --help"] = [*PROGRAM, "--help"]
    header("Command", "Time")
    for title, time in race({k: partial(run, c) for k, c in commands.items()}, 0, 6).items():
        row(f"`{title}`", duration(time))


def train_on_shapes(out, device):
    images, held_out = vi.load_images("shapes").split(0.1)
    model = vi.new_model(vi.HookedViTConfig(n_classes=len(images.classes))).to(device)
    vi.train(model, images, eval_images=held_out, epochs=1, progress=False)
    model.save_pretrained(out)


def command_line(images, device):
    """Each subcommand, and the call that it makes."""
    with tempfile.TemporaryDirectory() as scratch:
        many, few = Path(scratch, "500"), Path(scratch, "50")
        for folder in (many, few):
            folder.mkdir()
            for index, image in enumerate(repeated(images, int(folder.name))):
                image.save(folder / f"{index}.jpg", quality=90)
        report = partial(vi.report, device=device)
        cases = {
            "`report`": (["report"], lambda out: report(out=out)),
            "`report`, 500 photos": (
                ["report", "--images", many],
                partial(report, peers.VIT_TINY, many),
            ),
            "`report`, ViT-B/16, 50 photos": (
                ["report", peers.VIT_B, "--images", few],
                partial(report, peers.VIT_B, few),
            ),
            "`train shapes --epochs 1`": (
                ["train", "shapes", "--epochs", "1"],
                partial(train_on_shapes, device=device),
            ),
            "`study quick`": (
                ["study", "quick"],
                lambda out: vi.run_study("quick", out=out, device=device),
            ),
        }
        header("Command", "Time", "From Python")
        for title, (words, call) in cases.items():
            command = [*PROGRAM, *words, "--device", device, "--out", tempfile.mkdtemp(dir=scratch)]
            times = map(
                seconds, (partial(run, command), partial(call, tempfile.mkdtemp(dir=scratch)))
            )
            row(title, *map(duration, times))
