"""Loading checkpoints and reading images, beside the usual way of doing each."""

import io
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
from benchmarks.timing import header, versus
from vitpe_interp.data.batches import batches


@torch.no_grad()
def loading(images, device):
    """Checkpoints from a warm disk cache. transformers reads its weights in the first pass."""
    header("Loading", "Time", "Its library", "Ratio")
    x = torch.zeros(1, 3, 224, 224)
    for title, theirs in {"ViT-Tiny": peers.load_timm, "ViT-B/16": peers.load_transformers}.items():
        ours = partial(vi.HookedViT.from_pretrained, peers.MODELS[title])
        versus(title, ours, theirs)
        versus(f"{title}, and a first pass", *(lambda load=f: load()(x) for f in (ours, theirs)))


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
                "a data set": ([(image, 0) for image in pictures], pictures, lambda image: image),
                "an array": (array, array, Image.fromarray),
            }
            for kind, (source, *plain) in sources.items():
                versus(f"{len(jpegs):,} from {kind}", partial(read, source), partial(loop, *plain))
