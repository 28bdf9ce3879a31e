"""Laws that hold across schemes, on seeded random models and grids."""

from itertools import combinations

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import SCHEMES, pixels, relative_error, small_model

SINGLE = [{"pos_encoding": name} for name in SCHEMES[1:]] + [
    {"pos_encoding": "rope", "rope_style": "dinov3"},
    {"pos_encoding": "relative_bias", "max_offset": 1},
]
COMBINED = [{"pos_encoding": pair} for pair in combinations(SCHEMES[1:], 2)]
SHAPES = [{}, {"n_registers": 2}, {"pooling": "mean", "class_token": False}]
SIZES = [(12, 16), (20, 8), (4, 24)]
CASES = [(settings, seed) for settings in SINGLE for seed in range(3)]
CASES += [(settings, index) for index, settings in enumerate(COMBINED)]


def cases(keep=lambda schemes: True):
    kept = [case for case in CASES if keep(set(vi.HookedViTConfig(**case[0]).schemes))]
    ids = [f"{'-'.join(map(str, settings.values()))}-{seed}" for settings, seed in kept]
    return pytest.mark.parametrize(("settings", "seed"), kept, ids=ids)


def build(settings, seed, **more):
    model = small_model(seed=seed, n_layers=2, **SHAPES[seed % 3], **settings, **more)
    return model.requires_grad_(False), pixels(size=SIZES[(seed + seed // 3) % 3], seed=seed)


@cases()
def test_fused_and_explicit_attention_agree(settings, seed):
    for causal in (False, True):
        model, x = build(settings, seed, causal=causal)
        assert relative_error(model.run_with_cache(x)[0], model(x)) < 1e-4


@cases()
def test_scaling_by_one_changes_nothing(settings, seed):
    model, x = build(settings, seed)
    assert relative_error(model(x, interventions=vi.ScalePE(1)), model(x)) < 1e-5
    assert relative_error(model(x, interventions=vi.ScalePE(0.5)), model(x)) > 1e-4


@cases()
def test_without_position_the_order_of_patches_does_not_matter(settings, seed):
    model, x = build(settings, seed)
    permute = vi.PermuteTokens(seed)
    assert relative_error(model(x, interventions=permute), model(x)) > 1e-4
    with model.intervene(vi.AblatePE()):
        assert relative_error(model(x, interventions=permute), model(x)) < 1e-4


def test_a_causal_mask_survives_ablation():
    model, x = build({"pos_encoding": "rope"}, 0, causal=True)
    with model.intervene(vi.AblatePE()):
        assert relative_error(model(x, interventions=vi.PermuteTokens()), model(x)) > 1e-2


@cases(lambda schemes: not schemes & {"conv", "semantic"})
def test_permuting_content_is_moving_positions_the_other_way(settings, seed):
    model, x = build(settings, seed)
    permuted, cache = model.run_with_cache(x, "hook_embed", interventions=vi.PermuteTokens(seed))
    moved = model(x, interventions=vi.MovePositions(to=cache.permutation.argsort()))
    assert relative_error(moved, permuted) < 1e-4


@cases(lambda schemes: schemes <= {"rope", "rope_mixed", "relative", "relative_bias", "alibi"})
def test_relative_scores_ignore_a_shift_of_all_positions(settings, seed):
    model, x = build(settings, seed)
    before, after = (
        model.run_with_cache(x, interventions=move)[1]
        for move in ([], vi.MovePositions(shift=(7, -3)))
    )
    assert not torch.equal(after["positions"], before["positions"])
    assert relative_error(after.as_grid("attn_scores", 0), before.as_grid("attn_scores", 0)) < 1e-4


@cases()
def test_saving_and_loading_gives_the_same_bits(settings, seed, tmp_path):
    model, x = build(settings, seed)
    model.save_pretrained(tmp_path)
    loaded = vi.HookedViT.from_pretrained(tmp_path).requires_grad_(False)
    assert loaded.cfg == model.cfg
    assert torch.equal(loaded(x), model(x))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_parameter_of_a_new_model_can_learn(scheme):
    model = vi.HookedViT(vi.HookedViTConfig(pos_encoding=scheme, n_layers=2))
    model(pixels(size=(32, 32))).square().sum().backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name


def test_a_users_scheme_gets_hook_points_and_interventions():
    class Nearness(vi.PositionScheme, name="nearness"):
        def bias(self, at, q, k):
            return -at.offsets().abs().sum(-1)[:, None]

    model, x = small_model("nearness"), pixels()
    bias = model.run_with_cache(x, interventions=vi.ScalePE(2, heads=1))[1]["pos_bias", 0]
    assert bias[0, :, 1, 12].tolist() == [-5, -10]
    with pytest.raises(ValueError, match="built-in"):
        type("Mine", (vi.PositionScheme,), {}, name="rope")


def test_a_users_table_that_ignores_the_grid_is_refused():
    class Fixed(vi.PositionScheme, name="fixed"):
        def embed(self, at):
            return torch.ones(1, 12, self.cfg.d_model)

    with pytest.raises(ValueError, match=r"shape \(1, 12, 32\). On this 4×4 grid"):
        small_model("fixed")(pixels(size=(16, 16)))
