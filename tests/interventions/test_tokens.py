from collections import Counter

import pytest
import torch
from scipy import stats

import vitpe_interp as vi
from tests.helpers import pixels, small_model
from vitpe_interp.hooks.draws import Draws

MODEL = small_model(n_layers=1)
X = pixels(200)
ROW, COLUMN = torch.arange(12) // 4, torch.arange(12) % 4


def drawn(intervention, x=X, **options):
    return MODEL.run_with_cache(x, "embed", interventions=intervention, **options)[1].permutation


def test_content_moves_as_the_permutation_says_and_position_stays():
    clean = MODEL.run_with_cache(X)[1]
    twice = MODEL.run_with_cache(X, interventions=[vi.PermuteTokens(0), vi.PermuteTokens(1)])[1]
    for image, origins in enumerate(twice.permutation):
        assert torch.equal(twice["embed"][image, 1:], clean["embed"][image, 1 + origins])
    assert torch.equal(twice["embed"][:, 0], clean["embed"][:, 0])
    assert torch.equal(twice["pos_embed"], clean["pos_embed"])
    assert (clean.permutation == torch.arange(12)).all()


def test_every_order_is_equally_likely():
    orders = drawn(vi.PermuteTokens(), pixels(4800, (4, 16)), image_ids=range(4800))
    counts = Counter(map(tuple, orders.tolist()))
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_a_draw_depends_on_seed_image_and_step_and_not_on_the_batch():
    ids = torch.arange(200)
    whole = drawn(vi.PermuteTokens(), image_ids=ids)
    assert torch.equal(drawn(vi.PermuteTokens(), X[50:53], image_ids=ids[50:53]), whole[50:53])
    others = [
        drawn(vi.PermuteTokens(seed=1), image_ids=ids),
        drawn(vi.PermuteTokens(), image_ids=ids, step=torch.tensor(1)),
    ]
    assert len(torch.cat([whole, *others]).unique(dim=0)) == 600


def test_by_default_a_batch_repeats_its_draws_and_a_loop_does_not():
    permute = vi.PermuteTokens()
    assert torch.equal(drawn(permute), drawn(permute, X.clone()))
    batches = [*X.split(4), X[:1].expand(5, -1, -1, -1)[1:].flip(-1)]
    assert len(torch.cat([drawn(permute, x) for x in batches]).unique(dim=0)) == 204


@pytest.mark.parametrize(
    ("within", "group"),
    [
        ("rows", ROW),
        ("columns", COLUMN),
        (2, ROW // 2 * 2 + COLUMN // 2),
        ((1, 3), ROW * 2 + COLUMN // 3),
    ],
)
def test_patches_reach_all_of_their_window_and_nothing_else(within, group):
    reached = torch.nn.functional.one_hot(drawn(vi.PermuteTokens(within=within))).any(0)
    assert torch.equal(reached.bool(), group[:, None] == group)


def test_a_fraction_of_the_patches():
    moved = drawn(vi.PermuteTokens(fraction=0.5)) != torch.arange(12)
    assert moved.sum(1).max() == 6
    assert moved.sum(1).float().mean() == pytest.approx(5, abs=0.3)  # one stays, on average
    assert moved.any(0).all()


def test_a_given_permutation():
    order = torch.arange(12).roll(1)
    assert (drawn(vi.PermuteTokens(permutation=order)) == order).all()
    with pytest.raises(ValueError, match="exactly once"):
        vi.PermuteTokens(permutation=[0, 0, 1])
    with pytest.raises(ValueError, match=r"shape \(12,\)"):
        drawn(vi.PermuteTokens(permutation=[1, 0]))


def test_normal_draws_are_normal_and_independent():
    values = Draws(torch.arange(2)).normal(0, "test", 50_000)
    assert stats.kstest(values.flatten(), "norm").pvalue > 0.001
    neighbours = torch.stack([values[0, 1:], values[0, :-1], values[1, 1:]])
    assert (neighbours.corrcoef() - torch.eye(3)).abs().max() < 0.02
