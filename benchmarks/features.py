"""Every other public feature, beside a plain way of doing the same or the pass that it rides on."""

import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.measuring import repeated
from benchmarks.timing import duration, floor, header, race, row
from vitpe_interp.data.batches import batches
from vitpe_interp.model.position.scheme import SCHEMES


def versus(title, ours, baseline, *more):
    """A row: our time, the baseline's, and how many times faster we are."""
    mine, theirs = race({"ours": ours, "baseline": baseline}, budget=2, min_rounds=2).values()
    row(title, duration(mine), duration(theirs), f"{theirs / mine:.2f}×", *more)


def relative(work, budget=0.6):
    """Each one's time over the first one's, which is returned as it is."""
    base, *others = race(work, budget * len(work)).values()
    return [duration(base), *(f"{time / base:.2f}" for time in others)]


def columns(title, names, cases):
    header(title, *cases)
    for cells in zip(names, *cases.values(), strict=True):
        row(*cells)


def loading(images, device):
    """Checkpoints from a warm disk cache."""
    import timm

    header("Loading", "Time", "Its library", "Ratio")
    load = vi.HookedViT.from_pretrained
    tiny = partial(timm.create_model, f"hf-hub:{peers.VIT_TINY}", pretrained=True)
    versus("ViT-Tiny", partial(load, peers.VIT_TINY), tiny)
    versus("ViT-B/16", partial(load, peers.VIT_B), peers.load_transformers)


def reading(images, device):
    """Each kind of source as batches of 224 px, beside a loop of Pillow and timm's transform."""
    import timm

    prep = vi.HookedViT.from_pretrained(peers.VIT_TINY).cfg.transform
    transform = timm.data.create_transform(224, crop_pct=0.9, interpolation="bicubic")

    def read(source):
        for _ in batches(vi.load_images(source), prep, 32):
            pass

    def loop(items, opener):
        for item in items:
            transform(opener(item).convert("RGB"))

    def encoded(image):
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    photos = [image.resize((320, 256)) for image in repeated(images, 500)]
    header("Reading", "Time", "Plain loop", "Ratio")
    for times in (1, 10):
        pictures, jpegs = photos * times, [*map(encoded, photos)] * times
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, f"{index}.jpg") for index in range(len(jpegs))]
            for file, jpeg in zip(files, jpegs, strict=True):
                file.write_bytes(jpeg)
            parquet = Path(scratch, ".images.parquet")
            pq.write_table(pa.table({"image": [{"bytes": b, "path": ""} for b in jpegs]}), parquet)
            array = np.stack(pictures)
            sources = {
                "a folder": (scratch, files, Image.open),
                "Parquet": (parquet, jpegs, lambda jpeg: Image.open(io.BytesIO(jpeg))),
                "PIL images": (pictures, pictures, lambda image: image),
                "an array": (array, array, Image.fromarray),
            }
            for kind, (source, *plain) in sources.items():
                versus(f"{len(jpegs):,} from {kind}", partial(read, source), partial(loop, *plain))


@torch.no_grad()
def interventions(images, device):
    """A pass under each intervention and shift, as a multiple of a plain pass."""
    cases, few = {}, images.sample(8)
    for title, size, batch in [
        ("ViT-Tiny", 224, 1),
        ("ViT-Tiny", 224, 64),
        ("ViT-Tiny", 448, 8),
        ("ViT-B/16", 224, 4),
    ]:
        model = vi.HookedViT.from_pretrained(peers.MODELS[title], device=device)
        resize = vi.Resize(size)
        x = model.run_with_cache(
            model.preprocess(repeated(images, batch)), "input", interventions=resize
        )[1]["input"]
        source = model.run_with_cache(x, "z")[1]
        fitting = {"layers": 3, "interventions": resize}
        edits = {
            "Plain pass": [],
            "PermuteTokens": vi.PermuteTokens(),
            "AblatePE": vi.AblatePE(),
            "ScalePE": vi.ScalePE(0.5),
            "MovePositions": vi.MovePositions(flip="vertical"),
            "Ablate, all layers": vi.Ablate("z", heads=0),
            "Patch, all layers": vi.Patch("z", source, heads=0),
            "PatchPositionalComponent": vi.PatchPositionalComponent.fit(model, few, **fitting),
            "ErasePosition": vi.ErasePosition.fit(model, few, **fitting),
            "JPEG": vi.JPEG(),
            "GaussianBlur": vi.GaussianBlur(),
            "GaussianNoise": vi.GaussianNoise(),
            "Stylize": vi.Stylize(),
        }
        work = {name: partial(model, x, interventions=edit) for name, edit in edits.items()}
        cases[f"{title}, {size} px, batch {batch}"] = relative(work, budget=1)
    columns("Intervention", edits, cases)


@torch.no_grad()
def schemes(images, device):
    """A pass with each position scheme, as a multiple of one with none."""
    tiny = {"patch_size": 16, "d_model": 192, "n_layers": 12, "n_heads": 3, "d_mlp": 768}
    shapes = {
        "0.8M model, batch 256": ({}, 32, 256),
        "ViT-Tiny, 224 px, batch 1": (tiny, 224, 1),
        "ViT-Tiny, 448 px, batch 4": (tiny, 448, 4),
    }
    cases = {}
    for title, (settings, size, batch) in shapes.items():
        x, work = torch.randn(batch, 3, size, size, device=device), {}
        for scheme in ("none", *SCHEMES):
            cfg = vi.HookedViTConfig(image_size=size, pos_encoding=scheme, **settings)
            work[scheme] = partial(vi.HookedViT(cfg).to(device).eval(), x)
        cases[title] = relative(work)
    columns("Scheme", work, cases)


def metrics(images, device):
    """Each metric at all layers under two conditions, as a multiple of `Accuracy`."""
    kinds = [vi.Accuracy, vi.SSDC, vi.EffectiveRank, vi.EntropyRank, vi.MeanCosine]
    kinds += [vi.PositionProbe, vi.PositionalComponents, vi.CKA, vi.NeighbourhoodPreservation]
    kinds += [vi.AttentionDistance, vi.AttentionByOffset, vi.AttentionEntropy, vi.AttentionSinks]
    kinds += [vi.PositionalScore]
    conditions, cases = {"intact": [], "permuted": vi.PermuteTokens()}, {}
    for title, count in [("ViT-Tiny", 100), ("ViT-B/16", 16)]:
        model = vi.HookedViT.from_pretrained(peers.MODELS[title], device=device)
        labelled = vi.load_images(list(images.sample(count)), labels=[0] * count)
        measure = partial(vi.measure, model, labelled, conditions=conditions, progress=False)
        measure(vi.SSDC(layers=0))
        work = {kind.__name__: partial(measure, kind()) for kind in kinds}
        cases[f"{title}, {count} images"] = relative(work)
        print(f"\nFloor for {title}: {duration(floor(model.cfg, 2 * count, device=device))}")
    columns("Metric", work, cases)


def pictures(images, device):
    """Making and rendering figures and views of ViT-Tiny."""
    from circuitsvis.attention import attention_heads

    model = vi.HookedViT.from_pretrained(peers.VIT_TINY, device=device)
    conditions = {"intact": [], "permuted": vi.PermuteTokens()}
    result = vi.measure(model, images.sample(16), conditions=conditions)
    cache = model.run_with_cache(model.preprocess(images[:1]))[1]
    pattern = cache["pattern", 0][0]
    drawings = {
        "`result.plot()`": result.plot,
        "`curves`": lambda: vi.plot.curves(result, "ssdc").figure,
        "`similarity_matrices`": lambda: vi.plot.similarity_matrices(result),
        "`table_similarity`": lambda: vi.plot.table_similarity(model).figure,
    }
    header("Picture", "Time", "circuitsvis", "Ratio")
    for title, draw in drawings.items():
        (time,) = race({title: lambda draw=draw: draw().savefig(io.BytesIO())}, 1, 2).values()
        row(title, duration(time), "", "")
    versus(
        "`show_attention`, one layer",
        lambda: vi.show_attention(cache, layers=[0]).html,
        lambda: attention_heads(pattern, list(map(str, range(197)))).local_src,
    )


def command_line(images, device):
    """Whole processes, from start to exit."""
    program = [sys.executable, "-c", "import sys, vitpe_interp.cli.main as m; sys.exit(m.main())"]
    with tempfile.TemporaryDirectory() as out:
        where = ["--device", device, "--out", out]
        imports = {
            "`import torch`": "import torch",
            "`import torch, vitpe_interp`": "import torch, vitpe_interp",
            "`from vitpe_interp import HookedViT`": "from vitpe_interp import HookedViT",
        }
        commands = {title: [sys.executable, "-c", code] for title, code in imports.items()}
        commands["`vitpe-interp --help`"] = [*program, "--help"]
        slow = {
            "`vitpe-interp report`": [*program, "report", *where],
            "`vitpe-interp study quick`": [*program, "study", "quick", *where],
        }
        header("Command", "Time")
        run = partial(subprocess.run, check=True, capture_output=True)
        for group, rounds in ((commands, 6), (slow, 1)):
            times = race({title: partial(run, c) for title, c in group.items()}, 0, rounds)
            for title, time in times.items():
                row(title, duration(time))
