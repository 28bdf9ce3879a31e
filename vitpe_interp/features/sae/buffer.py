"""Shuffled batches of tokens without end, from a pool of bounded size."""

import itertools
from collections.abc import Generator, Iterator
from functools import partial
from numbers import Integral
from typing import Any, Self, final

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import Image, ImageOps
from torch import Tensor

from vitpe_interp.config import Preprocessing, Size
from vitpe_interp.data.batches import batches
from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.data.preprocess import normalize
from vitpe_interp.data.resizing import resize_and_crop
from vitpe_interp.errors import require_choice, require_positive
from vitpe_interp.features.sae.site import Tokens, site_point, token_view
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.point import Hook, HookPoint
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.interventions.subspace import require_finite
from vitpe_interp.memory import require_memory
from vitpe_interp.model.call import Call, CallOptions, with_points_of
from vitpe_interp.streaming import default_batch_size
from vitpe_interp.vit import HookedViT

Rows = Float[Tensor, "token width"]

CAPACITY = 65_536
_SMALLEST_CROP = 0.7  # as a share of each side


@final
class TokenBuffer:
    """An endless iterator of shuffled (batch_size, width) batches of one site's tokens, in fp32.

    It keeps a pool of tokens, and deals all of them in a random order. Then it replaces the oldest
    with those of more images, and deals again. The images come in a new order on each pass.

    Args:
        model: The model. The batches are on its device.
        images: Anything that `load_images` takes.
        site: A short name such as `"resid_pre"`, or a full one. Heads are laid side by side.
        layer: The layer of a short name.
        batch_size: The tokens in a batch.
        capacity: The most tokens in the pool, which alone sets the memory.
        reuse: How many times a token is dealt before it leaves. The model runs that much less.
        augment: Crop and mirror each image at random on every pass but the first, so that a few
            hundred photos keep giving new tokens. Images that are not `augmentable` are left alone.
        tokens: `"patches"`, or `"all"` for the class token and the registers too.
        interventions: A condition under which to read the tokens.
        size: As in `measure`.
        seed: Fixes the order, and the crops.

    Attributes:
        width: How many numbers a token has.
        n_tokens: How many tokens one pass over the images gives.

    Example:
        ```python
        buffer = vi.TokenBuffer(model, "photos/", "resid_pre", layer=2)
        next(buffer)  # 1024, 768
        sae_lens.SAETrainer(trainer_cfg, training_sae, data_provider=buffer).fit()
        ```
    """

    model: HookedViT
    images: Images
    point: HookPoint
    interventions: Interventions
    batch_size: int
    width: int
    n_tokens: int
    augment: bool
    tokens: Tokens
    size: Size | None
    seed: int
    _batches: Generator[Rows, None, None]

    def __init__(
        self,
        model: HookedViT,
        images: Any,
        site: str = "resid_pre",
        layer: int | None = None,
        *,
        batch_size: int = 1024,
        capacity: int = CAPACITY,
        reuse: int = 1,
        augment: bool = True,
        tokens: Tokens = "patches",
        interventions: Interventions = None,
        size: Size | None = None,
        seed: int = 0,
    ) -> None:
        require_positive(batch_size=batch_size, capacity=capacity, reuse=reuse)
        if not isinstance(seed, Integral) or seed < 0:
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        require_choice("tokens", tokens, ("patches", "all"))
        if capacity < batch_size:
            raise ValueError(f"A capacity of {capacity:,} cannot hold a batch of {batch_size:,}.")
        self.images = load_images(images)
        self.model, self.batch_size = model, batch_size
        self.tokens, self.interventions, self.size = tokens, interventions, size
        self.augment, self.seed = augment and self.images.augmentable, seed
        with with_points_of(model, interventions):
            self.point = site_point(model.points, site, layer)
        layout = model.cfg.layout_at(size)
        has_prefix = tokens == "all" and self.point.axis("patch") is None
        self.n_tokens = len(self.images) * (layout.n_tokens if has_prefix else layout.n_patches)
        self.width = self.point.width(layout)
        n_pooled = batch_size * max(1, min(capacity, self.n_tokens) // batch_size)
        what = f"A buffer of {n_pooled:,} tokens of width {self.width:,}"
        require_memory(4 * n_pooled * self.width, model.device, what, "Lower its capacity.")
        self._batches = shuffled(self._read(), n_pooled, batch_size, reuse, seed)

    def __iter__(self) -> Self:
        return self

    @torch.inference_mode(False)  # nothing could be trained on batches made in that mode
    def __next__(self) -> Rows:
        return next(self._batches)

    def close(self) -> None:
        """Free the pool now, and not when the buffer is collected."""
        self._batches.close()

    def _read(self) -> Iterator[Rows]:
        """The tokens of a few images at a time, pass after pass."""
        model, images, found = self.model, self.images, list[Tensor]()
        prep = model.cfg.transform_to(self.size)
        n_at_once = default_batch_size(model, model.cfg.layout_at(self.size), [self.point])

        def keep(x: Tensor, hook: Hook) -> None:
            chosen = token_view(x, hook, hook.run.layout, self.tokens)
            found.append(chosen.flatten(2).flatten(0, 1).float())

        for epoch in itertools.count():
            order = np.random.default_rng([self.seed, epoch]).permutation(len(images))
            vary = partial(_varied, prep, [self.seed, epoch]) if epoch and self.augment else None
            for batch in batches(images, prep, n_at_once, order=order, transform=vary):
                options: CallOptions = {"interventions": self.interventions, "step": epoch}
                options |= {"image_ids": batch.ids, "rows": BatchRows(batch.ids, len(images))}
                x = normalize(batch.pixels.to(model.device), prep)
                with torch.no_grad():
                    Call(model, x, options).read({self.point.name: keep})
                require_finite(found[0].sum(), self.point.name)
                yield found.pop()


def shuffled(
    source: Iterator[Rows], n_pooled: int, batch_size: int, reuse: int, seed: int
) -> Generator[Rows, None, None]:
    """Batches from a pool of `source`'s rows, which is dealt whole and then partly replaced."""
    generator, waiting = torch.Generator().manual_seed(int(seed)), next(source)
    pool = waiting.new_empty(n_pooled, waiting.shape[1])
    oldest, n_wanted = 0, n_pooled
    while True:
        while n_wanted:
            waiting = waiting if len(waiting) else next(source)
            n_taken = min(n_wanted, len(waiting), n_pooled - oldest)
            pool[oldest : oldest + n_taken], waiting = waiting[:n_taken], waiting[n_taken:]
            oldest, n_wanted = (oldest + n_taken) % n_pooled, n_wanted - n_taken
        order = torch.randperm(n_pooled, generator=generator, device="cpu").to(pool.device)
        yield from (pool.index_select(0, rows) for rows in order.split(batch_size))
        n_wanted = -(-n_pooled // reuse)


def _varied(
    prep: Preprocessing, seeds: list[int], image: Image.Image, index: int
) -> UInt8[Tensor, "3 height width"]:
    """A random part of `image`, mirrored half of the time, through the model's own resize."""
    wide, tall, left, top, mirror = np.random.default_rng([*seeds, index]).random(5).tolist()
    width = round(image.width * (1 - (1 - _SMALLEST_CROP) * wide))
    height = round(image.height * (1 - (1 - _SMALLEST_CROP) * tall))
    left, top = round(left * (image.width - width)), round(top * (image.height - height))
    part = image.crop((left, top, left + width, top + height))
    return resize_and_crop(ImageOps.mirror(part) if mirror < 0.5 else part, prep)
