"""Running a model over more images than fit in memory."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from vitpe_interp.config import Preprocessing, Size, height_width
from vitpe_interp.data.batches import Batch, batches, one_ahead
from vitpe_interp.data.images import Images
from vitpe_interp.data.preprocess import normalize
from vitpe_interp.data.resizing import resize_and_crop
from vitpe_interp.distributed import is_main
from vitpe_interp.errors import require_positive
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.point import HookFn, HookPoint
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.memory import free_bytes
from vitpe_interp.model.call import Call, CallOptions, with_points_of
from vitpe_interp.model.footprint import pass_bytes, point_bytes
from vitpe_interp.model.network import Pixels
from vitpe_interp.token_layout import TokenLayout
from vitpe_interp.vit import HookedViT


def default_batch_size(
    model: HookedViT,
    layout: TokenLayout | None = None,
    kept: Collection[HookPoint] = (),
    gradients: bool = False,
) -> int:
    """Enough images to keep a GPU busy, or few enough that a CPU reuses its memory.

    Args:
        model: The model.
        layout: Of the passes; by default the native one.
        kept: The points that are read, all of which may be held at once.
        gradients: Whether the passes keep their graph.
    """
    cfg, layout = model.cfg, layout or model.cfg.layout
    # Metrics hold a matrix of patch pairs for each head, or else one in double precision.
    n_matrices = max(2, cfg.n_heads if any("key" in point.axes for point in kept) else 0)
    n_values = max(layout.n_patches * cfg.d_model, layout.n_patches**2 * n_matrices // 3)
    fastest = (5 * 2**18 if model.device.type == "cpu" else 2**25) // n_values
    n_bytes = pass_bytes(model, layout, kept, gradients) + 16 * n_matrices * layout.n_patches**2
    n_bytes += 2 * sum(point_bytes(model, point, layout) for point in kept)
    return max(1, min(512, fastest, free_bytes(model.device) // (2 * n_bytes)))


def progress_bar(total: int, description: str, show: bool = True, unit: str = "img") -> Any:
    """A bar that appears only once the work has taken a moment."""
    hidden = not (show and is_main())
    return tqdm(total=total, desc=description, unit=unit, delay=2, leave=False, disable=hidden)


def pixel_batches(
    model: HookedViT,
    images: Images,
    batch_size: int,
    order: np.ndarray | None = None,
    size: Size | None = None,
) -> Iterator[tuple[Pixels, Batch]]:
    """Normalised pixels on the model's device, with the batch that they came from."""
    for (x,), batch in shared_batches([model], images, batch_size, order, None, size):
        yield x, batch


def shared_batches(
    models: Sequence[HookedViT],
    images: Images,
    batch_size: int,
    order: np.ndarray | None,
    on_unreadable: Callable[[str], Any] | None,
    size: Size | None,
) -> Iterator[tuple[list[Pixels], Batch]]:
    """`pixel_batches` for several models, with each image decoded once, and resized once a way."""
    require_positive(batch_size=batch_size)
    transforms = [model.cfg.transform_to(size) for model in models]
    crops = [replace(each, mean=(0, 0, 0), std=(1, 1, 1)) for each in transforms]
    distinct = _SideBySide(list(dict.fromkeys(crops)))
    packs = len(distinct.ways) > 1
    read = batches(
        images,
        crops[0],
        batch_size,
        order=order,
        on_unreadable=on_unreadable,
        transform=distinct.pack if packs else None,
    )
    if models[0].device.type == "cuda":  # which would otherwise idle while each batch is gathered
        read = one_ahead(map(partial(_pinned, models[0].device), read))
    for batch in read:
        cropped = distinct.unpack(batch.pixels) if packs else {crops[0]: batch.pixels}
        moved = (
            cropped[c].to(m.device, non_blocking=True) for m, c in zip(models, crops, strict=True)
        )
        yield list(map(normalize, moved, transforms)), batch


class _SideBySide:
    """Several crops of one image as a single line of pixels, so that they batch like one."""

    def __init__(self, ways: list[Preprocessing]) -> None:
        self.ways, self.sizes = ways, [height_width(way.crop or way.resize) for way in ways]

    def pack(self, image: Image.Image, index: int) -> UInt8[Tensor, "3 1 pixel"]:
        crops = [resize_and_crop(image, way) for way in self.ways]
        if [crop.shape[1:] for crop in crops] != self.sizes:
            raise ValueError("Each model's preprocessing needs a crop, to give images one size.")
        return torch.from_numpy(np.concatenate([crop.reshape(3, 1, -1) for crop in crops], 2))

    def unpack(self, pixels: UInt8[Tensor, "batch 3 1 pixel"]) -> dict[Preprocessing, Tensor]:
        parts = pixels[:, :, 0].split([height * width for height, width in self.sizes], 2)
        return dict(
            zip(self.ways, map(Tensor.unflatten, parts, repeat(2), self.sizes), strict=True)
        )


def _pinned(device: torch.device, batch: Batch) -> Batch:
    with torch.cuda.device(device):
        return batch._replace(pixels=batch.pixels.pin_memory())


@torch.no_grad()
def read_images(
    model: HookedViT,
    images: Images,
    readers: Mapping[str, HookFn],
    interventions: Interventions = None,
    size: Size | None = None,
) -> None:
    """Show `readers` the activations of all `images`, a batch at a time."""
    with with_points_of(model, interventions):
        points = [model.points[name] for name in readers]
    batch_size = default_batch_size(model, model.cfg.layout_at(size), points)
    with progress_bar(len(images), "Reading") as bar:
        for x, batch in pixel_batches(model, images, batch_size, size=size):
            options: CallOptions = {"image_ids": batch.ids, "interventions": interventions}
            Call(model, x, options | {"rows": BatchRows(batch.ids, len(images))}).read(readers)
            bar.update(len(x))
