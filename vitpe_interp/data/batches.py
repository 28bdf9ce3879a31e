"""Batches of pixels, decoded ahead by threads while the model works."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int64, UInt8
from PIL import Image
from torch import Tensor

from vitpe_interp.config import Preprocessing
from vitpe_interp.data.decoding import UnreadableImageError
from vitpe_interp.data.images import Images
from vitpe_interp.data.resizing import is_ready, prepare_one, take_ready
from vitpe_interp.data.sources import Indices
from vitpe_interp.errors import require_positive

_Decoded = Tensor | UnreadableImageError


class Batch(NamedTuple):
    """Pixels before normalisation, each image's index in its `Images`, and its label."""

    pixels: UInt8[Tensor, "batch 3 height width"]
    ids: Int64[Tensor, " batch"]
    labels: Int64[Tensor, " batch"] | None


def batches(
    images: Images,
    prep: Preprocessing,
    batch_size: int,
    *,
    order: Any = None,
    on_unreadable: Callable[[str], object] | None = None,
    transform: Callable[[Image.Image, int], Tensor] | None = None,
) -> Iterator[Batch]:
    """Resized and cropped batches on the CPU. The threads end when the iterator is dropped.

    Args:
        images: What to read.
        prep: The resize and crop.
        batch_size: Images in a batch. The last may have fewer.
        order: The indices to read, by default all in order.
        on_unreadable: Given the name of an image that cannot be read, which is then left out of
            its batch. Without it, such an image raises `UnreadableImageError`.
        transform: Called from several threads with an image and its index, in place of the
            resize and crop. It returns uint8 pixels of shape (3, height, width).
    """
    require_positive(batch_size=batch_size)
    ids = np.arange(len(images)) if order is None else images.positions(order)
    parts = (ids[start : start + batch_size] for start in range(0, len(ids), batch_size))
    if transform is None and is_ready(images, prep):
        return (_batch(images, take_ready(images, part, prep), part) for part in parts)

    def prepare(index: int) -> _Decoded:
        try:
            if transform is None:
                return prepare_one(images, index, prep)
            return transform(images[index], index)
        except UnreadableImageError as error:
            return error

    return _assemble(images, _decode_ahead(prepare, parts, batch_size), on_unreadable)


def one_ahead(read: Iterator[Batch]) -> Iterator[Batch]:
    """The same batches, each fetched by another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, thread_name_prefix="vitpe-fetch") as pool:
        coming = pool.submit(next, read, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, read, None)
            yield batch


def _batch(images: Images, pixels: Tensor, ids: Indices) -> Batch:
    labels = None if images.labels is None else torch.from_numpy(images.labels[ids])
    return Batch(pixels, torch.from_numpy(ids), labels)


def _assemble(
    images: Images,
    decoded: Generator[list[tuple[int, _Decoded]], None, None],
    on_unreadable: Callable[[str], object] | None,
) -> Iterator[Batch]:
    shape = None
    with closing(decoded):
        for results in decoded:
            ids, pixels = [], []
            for index, result in results:
                if isinstance(result, UnreadableImageError):
                    if on_unreadable is None:
                        raise result
                    on_unreadable(images.source.name(int(images.rows[index])))
                    continue
                shape = shape or tuple(result.shape)
                if result.shape != shape:
                    raise ValueError(
                        f"{images.names[index]} comes out as {tuple(result.shape)}, and the images "
                        f"before it as {shape}. Preprocessing needs a crop to make them one size."
                    )
                ids.append(index)
                pixels.append(result)
            if ids:
                # Not torch.stack, whose threads would go on spinning on the decoders' cores.
                yield _batch(images, torch.from_numpy(np.stack(pixels)), np.array(ids))


def _decode_ahead(
    prepare: Callable[[int], _Decoded], parts: Iterator[Indices], batch_size: int
) -> Generator[list[tuple[int, _Decoded]], None, None]:
    """Each part's (index, result) pairs. A part is shared among the threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    n_threads = cores or 1
    stopping = threading.Event()

    def work(ids: Indices) -> list[tuple[int, _Decoded]]:
        return [(index, prepare(index)) for index in ids.tolist() if not stopping.is_set()]

    pool = ThreadPoolExecutor(n_threads, thread_name_prefix="vitpe-decode")
    submitted = (
        [pool.submit(work, share) for share in np.array_split(part, min(n_threads, len(part)))]
        for part in parts
    )
    try:
        ahead = deque(islice(submitted, max(2, 2 * n_threads // batch_size)))
        while ahead:
            results = [pair for share in ahead.popleft() for pair in share.result()]
            ahead.extend(islice(submitted, 1))
            yield results
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
