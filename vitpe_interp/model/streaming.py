"""Running a model over more images than fit in memory."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from vitpe_interp.data.batches import Batch, batches, one_ahead
from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.data.preprocess import normalize
from vitpe_interp.distributed import is_main
from vitpe_interp.errors import require_positive
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.point import HookFn
from vitpe_interp.model.call import Call
from vitpe_interp.model.network import Pixels
from vitpe_interp.model.vit import HookedViT


def default_batch_size(
    model: HookedViT, n_patches: int | None = None, reads_patterns: bool = False
) -> int:
    """Enough images to keep a GPU busy, or few enough that a CPU reuses its memory."""
    cfg = model.cfg
    n_patches = cfg.grid[0] * cfg.grid[1] if n_patches is None else n_patches
    # Metrics hold a matrix of patch pairs for each head, or else one in double precision.
    pairs = n_patches**2 * max(2, cfg.n_heads if reads_patterns else 0)
    per_image = max(n_patches * cfg.d_model, pairs // 3)
    return min(512, max(1, (2**25 if model.device.type == "cuda" else 5 * 2**18) // per_image))


def progress_bar(total: int, description: str, show: bool = True, unit: str = "img") -> Any:
    """A bar that appears only once the work has taken a moment."""
    hidden = not (show and is_main())
    return tqdm(total=total, desc=description, unit=unit, delay=2, leave=False, disable=hidden)


def pixel_batches(
    model: HookedViT,
    images: Images,
    batch_size: int | None = None,
    order: np.ndarray | None = None,
    on_unreadable: Callable[[str], Any] | None = None,
) -> Iterator[tuple[Pixels, Batch]]:
    """Normalised pixels on the model's device, with the batch that they came from."""
    batch_size = default_batch_size(model) if batch_size is None else batch_size
    require_positive(batch_size=batch_size)
    transform = model.cfg.transform
    read = batches(images, transform, batch_size, order=order, on_unreadable=on_unreadable)
    if model.device.type == "cuda":  # which would otherwise idle while each batch is gathered
        read = one_ahead(map(partial(_pinned, model.device), read))
    for batch in read:
        yield normalize(batch.pixels.to(model.device, non_blocking=True), transform), batch


def _pinned(device: torch.device, batch: Batch) -> Batch:
    with torch.cuda.device(device):
        return batch._replace(pixels=batch.pixels.pin_memory())


@torch.no_grad()
def read_images(
    model: HookedViT,
    images: Any,
    readers: Mapping[str, HookFn],
    interventions: Interventions = None,
) -> int:
    """Show `readers` the activations of all `images`, a batch at a time. Returns their number."""
    images = load_images(images)
    with progress_bar(len(images), "Reading") as bar:
        for x, batch in pixel_batches(model, images):
            Call(model, x, {"interventions": interventions, "image_ids": batch.ids}).read(readers)
            bar.update(len(x))
    return len(images)
