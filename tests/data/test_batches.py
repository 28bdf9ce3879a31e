import os
import threading

import numpy as np
import pytest
import torch

from vitpe_interp import Preprocessing, load_images
from vitpe_interp.data.batches import batches, one_ahead
from vitpe_interp.data.decoding import UnreadableImageError

PREP = Preprocessing(resize=4, crop=(4, 4))


def decoders():
    return [thread for thread in threading.enumerate() if thread.name.startswith("vitpe-decode")]


@pytest.mark.parametrize("prep", [PREP, Preprocessing(resize=6, crop=(4, 4))])
@pytest.mark.parametrize("batch_size", [1, 7, 200])
def test_pixels_ids_and_labels_follow_the_order(ramp, prep, batch_size):
    images = load_images(ramp, labels=np.arange(100) + 1)[50:]
    order = torch.randint(50, (30,))
    read = list(batches(images, prep, batch_size, order=order))
    assert all(len(batch.ids) == batch_size for batch in read[:-1])
    pixels, ids, labels = map(torch.cat, zip(*read, strict=True))
    assert (pixels.shape, pixels.dtype) == ((30, 3, 4, 4), torch.uint8)
    assert ids.tolist() == order.tolist() == (pixels[:, 0, 0, 0] - 50).tolist()
    assert torch.equal(labels, order + 51)


def test_an_unreadable_image_is_named_or_reported(tmp_path, write_image):
    paths = [write_image(f"{level}.png", level) for level in range(6)]
    for path in paths[1:4]:
        path.write_bytes(b"broken")
    images, before = load_images(tmp_path), decoders()
    with pytest.raises(UnreadableImageError, match=r"1\.png"):
        list(batches(images, PREP, 2))
    assert decoders() == before
    skipped = []
    read = list(batches(images, PREP, 2, on_unreadable=skipped.append))
    assert skipped == [str(path) for path in paths[1:4]]
    assert [batch.ids.tolist() for batch in read] == [[0], [4, 5]]
    assert [batch.pixels[:, 0, 0, 0].tolist() for batch in read] == [[0], [4, 5]]


def test_a_transform_gets_each_index_and_its_errors_are_not_skipped(ramp):
    def transform(image, index):
        return torch.full((3, 2, 2), image.getpixel((0, 0))[0] + index, dtype=torch.uint8)

    (batch,) = batches(load_images(ramp)[10:13], Preprocessing(resize=6), 8, transform=transform)
    assert batch.pixels[:, 0, 0, 0].tolist() == [10, 12, 14]
    with pytest.raises(ZeroDivisionError):
        next(batches(load_images(ramp), PREP, 2, transform=lambda *_: 1 / 0, on_unreadable=print))


def test_decoding_runs_ahead_by_a_bounded_amount_and_stops_with_its_consumer(ramp):
    images = load_images(ramp)[np.zeros(50_000, int)]
    seen, ahead, before = [], threading.Event(), decoders()

    def transform(image, index):
        seen.append(index)
        if index >= 4:
            ahead.set()
        return torch.zeros(3, 1, 1, dtype=torch.uint8)

    def consume():
        for _ in batches(images, PREP, 4, transform=transform):
            assert ahead.wait(60)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        consume()
    assert decoders() == before
    assert len(seen) <= 12 + 2 * os.cpu_count()


def test_mixed_sizes_without_a_crop_are_refused(tmp_path, write_image):
    write_image("a.png", size=(8, 8))
    write_image("b.png", size=(16, 8))
    with pytest.raises(ValueError, match=r"b\.png.*needs a crop"):
        list(batches(load_images(tmp_path), Preprocessing(resize=8), 1))


def test_one_ahead_fetches_the_next_batch_unasked_and_passes_on_errors(ramp):
    fetched = threading.Event()

    def read():
        first, second = batches(load_images(ramp), PREP, 50)
        yield first
        fetched.set()
        yield second
        raise UnreadableImageError("the third")

    ahead = one_ahead(read())
    assert next(ahead).ids[0] == 0
    assert fetched.wait(30)
    assert next(ahead).ids[0] == 50
    with pytest.raises(UnreadableImageError, match="the third"):
        next(ahead)
