"""The shuffle buffer deals every token as often as it says, from a pool of fixed size."""

from dataclasses import replace
from itertools import count, islice

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.features.sae.buffer import shuffled

MODEL, IMAGES = small_model(), noise_images(10)


def own_tokens(**options):
    return MODEL.run_with_cache(MODEL.preprocess(IMAGES), **options)[1]["resid_pre", 1]


def dealt(buffer, n_batches):
    return torch.cat(list(islice(buffer, n_batches)))


def matches(tokens, known):
    """For each of `known`, how many of `tokens` equal it."""
    return ((tokens[:, None] - known.flatten(0, 1)).abs().amax(-1) < 1e-4).sum(0)


@pytest.mark.parametrize(("tokens", "first"), [("patches", 1), ("all", 0)])
def test_the_first_pass_deals_each_token_once_in_a_new_order(tokens, first):
    buffer = vi.TokenBuffer(MODEL, IMAGES, layer=1, batch_size=10, tokens=tokens)
    known, found = own_tokens()[:, first:], dealt(buffer, 13 - first)
    assert (buffer.width, buffer.n_tokens) == (32, len(found))
    assert (matches(found, known) == 1).all()
    assert matches(found[:10], known).view(10, -1).any(1).sum() > 3, "A batch mixes images."


@pytest.mark.parametrize(
    ("images", "augment", "is_new"),
    [
        (IMAGES, True, True),
        (IMAGES, False, False),
        (replace(IMAGES, augmentable=False), True, False),
    ],
)
def test_later_passes_are_cropped_and_mirrored(images, augment, is_new):
    buffer = vi.TokenBuffer(MODEL, images, layer=1, batch_size=120, augment=augment)
    _, second, third = islice(buffer, 3)
    for earlier in (own_tokens()[:, 1:], second[None]):
        share = matches(third, earlier).float().mean()
        assert share < 0.2 if is_new else share == 1


def test_each_pass_has_its_own_permutation():
    settings = {"batch_size": 120, "augment": False, "interventions": vi.PermuteTokens()}
    first, second = islice(vi.TokenBuffer(MODEL, IMAGES, layer=1, **settings), 2)
    assert matches(first, own_tokens()).sum() == matches(first, second[None]).sum() == 0


@pytest.mark.parametrize("reuse", [1, 2, 4])
def test_each_row_is_dealt_reuse_times_and_the_source_is_read_only_as_needed(reuse):
    starts = count(0, 7)
    source = (torch.arange(start, start + 7.0)[:, None] for start in starts)
    rows = dealt(shuffled(source, 40, 8, reuse, seed=0), 5 * 12)[:, 0].long()
    n_read = 40 + 11 * 40 // reuse
    assert (rows.bincount()[40 : n_read - 40] == reuse).all()
    assert n_read <= next(starts) < n_read + 7


def test_a_long_list_of_images_is_not_read_ahead():
    model, seen = small_model(), []
    model.add_hook("hook_input", lambda x, hook: seen.append(len(x)))
    next(vi.TokenBuffer(model, noise_images(5000), layer=1, batch_size=64, capacity=256))
    assert sum(seen) <= 512
