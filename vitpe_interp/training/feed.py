"""Labelled batches on the model's device: small data lives there, and large data streams."""

from collections.abc import Callable, Iterator
from typing import final

import torch
from PIL import Image
from torch import Tensor

from vitpe_interp.config import HookedViTConfig, height_width
from vitpe_interp.data.batches import batches
from vitpe_interp.data.images import Images
from vitpe_interp.data.labels import match_classes
from vitpe_interp.data.sources import Indices

# Fixed, and no share of free memory: streamed images are augmented differently, and a run must
# not depend on its machine.
_LARGEST_RESIDENT = 2**30


@final
class Feed:
    """Yields (uint8 pixels, indices in `images`, target logits).

    Attributes:
        streams: Whether the images are decoded anew on every pass.
    """

    def __init__(self, images: Images, cfg: HookedViTConfig, device: torch.device) -> None:
        self.images, self.prep, self.device = images, cfg.transform, device
        logits = match_classes(images, cfg.class_names, cfg.n_classes)
        self.labels = torch.from_numpy(logits[images.labels]).to(device)
        height, width = height_width(cfg.image_size)
        self.streams = 3 * height * width * len(images) > _LARGEST_RESIDENT
        if not self.streams:
            decoded = [batch.pixels for batch in batches(images, self.prep, 1024)]
            self.pixels = torch.cat(decoded).to(device).contiguous()

    def __call__(
        self,
        order: Indices,
        batch_size: int,
        crop: Callable[[Image.Image, int], Tensor] | None = None,
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The images at `order`. Streamed ones go through `crop`, or else the model's own."""
        if not self.streams:
            for ids in torch.from_numpy(order).to(self.device).split(batch_size):
                yield self.pixels[ids], ids, self.labels[ids]
            return
        for batch in batches(self.images, self.prep, batch_size, order=order, transform=crop):
            ids = batch.ids.to(self.device)
            yield batch.pixels.to(self.device), ids, self.labels[ids]
