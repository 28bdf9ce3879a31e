import pytest
import torch

import vitpe_interp as vi
from tests.helpers import pixels, relative_error, small_model

X = pixels()


def cached(model, interventions=()):
    return model.run_with_cache(X, interventions=interventions)[1]


@pytest.mark.parametrize(
    ("scheme", "point"),
    [
        ("learned", "pos_embed"),
        ("manifold", ("resid_post", -1)),
        ("rope", ("rot_angles", 2)),
        ("alibi", ("pos_bias", 2)),
        ("relative_bias", ("pos_bias", 2)),
        ("relative", ("pos_bias", 0)),
        ("semantic", ("pos_bias", 0)),
        ("conv", ("pos_out", 0)),
    ],
)
def test_scaling_multiplies_the_signal(scheme, point):
    model = small_model(scheme)
    scaled, clean = cached(model, vi.ScalePE(0.25))[point], cached(model)[point]
    torch.testing.assert_close(scaled[..., -4:], 0.25 * clean[..., -4:])


def test_prefix_rows_go_too_unless_kept():
    model = small_model(n_registers=1)
    assert not cached(model, vi.AblatePE())["pos_embed"].any()
    table = cached(model, vi.AblatePE(prefix=False))["pos_embed"][0]
    assert torch.equal(table[:2], model.W_pos[:2])
    assert not table[2:].any()


@pytest.mark.parametrize(("scheme", "point"), [("rope", "rot_angles"), ("alibi", "pos_bias")])
@pytest.mark.parametrize("axis", [None, "row"])
def test_layers_and_heads_restrict(scheme, point, axis):
    model = small_model((scheme, "sincos"))
    clean, edited = cached(model), cached(model, vi.AblatePE(layers=[-1], heads=1, axis=axis))
    head_axis = clean.axes((point, 0)).index("head")
    changed = [
        (layer, head)
        for layer in range(3)
        for head in range(2)
        if not torch.equal(*(c[point, layer].select(head_axis, head) for c in (clean, edited)))
    ]
    assert changed == [(2, 1)]
    assert torch.equal(edited["pos_embed"], clean["pos_embed"])


@pytest.mark.parametrize(("axis", "pairs"), [(None, [1, 5]), ("column", [1]), ("row", [5])])
def test_a_band_is_one_frequency_on_each_axis(axis, pairs):
    angles = cached(small_model("rope"), vi.AblatePE(band=1, axis=axis))["rot_angles", 0]
    assert (angles[0, -1, 0] == 0).nonzero().flatten().tolist() == pairs


WITH_AXES = ["factorized", "sincos", "rope", "rope_mixed", "relative", "alibi", "manifold"]


@pytest.mark.parametrize(
    ("scheme", "to"),
    [*((scheme, "zero") for scheme in WITH_AXES), ("learned", "mean"), ("sincos", "mean")],
)
@pytest.mark.parametrize(
    ("axis", "lost", "kept"), [("row", "columns", "rows"), ("column", "rows", "columns")]
)
def test_without_one_axis_patches_can_move_along_it(scheme, to, axis, lost, kept):
    model = small_model(scheme)
    with model.intervene(vi.AblatePE(to, axis=axis)):
        assert (
            relative_error(model(X, interventions=vi.PermuteTokens(within=lost)), model(X)) < 1e-4
        )
        assert (
            relative_error(model(X, interventions=vi.PermuteTokens(within=kept)), model(X)) > 1e-3
        )


@pytest.mark.parametrize("scheme", ["relative", "semantic", "alibi", "rope"])
def test_scaling_both_axes_is_scaling_the_whole(scheme):
    model = small_model(scheme)
    by_axis = vi.ScalePE(0.5, axis="row") + vi.ScalePE(0.5, axis="column")
    whole = model(X, interventions=vi.ScalePE(0.5))
    assert relative_error(model(X, interventions=by_axis), whole) < 1e-4


def test_ablation_to_the_mean():
    model = small_model()
    table = cached(model, vi.AblatePE("mean"))["pos_embed"][0]
    torch.testing.assert_close(table[1:], model.W_pos[1:].mean(0).expand(12, -1))
    assert torch.equal(table[0], model.W_pos[0])


@pytest.mark.parametrize(
    ("scheme", "intervention", "message"),
    [
        ("none", vi.AblatePE(), "no position encoding"),
        ("none", vi.ScalePE(1), "no position encoding"),
        ("none", vi.MovePositions(transpose=True), "no position encoding"),
        ("learned", vi.AblatePE(layers=0), "no signal in those layers"),
        ("conv", vi.AblatePE(layers=1), "no signal in those layers"),
        ("sincos", vi.AblatePE(heads=0), "no signal inside attention heads"),
        ("alibi", vi.AblatePE(band=0), "only rotary"),
        ("learned", vi.AblatePE(axis="row"), "no separate row and column"),
        (("rope", "relative_bias"), vi.AblatePE(axis="row"), "relative_bias has no separate"),
        ("relative_bias", vi.AblatePE(prefix=False), "not a bias"),
        ("rope", vi.PermuteTokens(within=1), "can move no patch"),
        ("rope", vi.PermuteTokens(fraction=0.1), "can move no patch"),
        ("rope", vi.AblatePE("mean"), "only an additive table"),
        ("conv", vi.MovePositions(transpose=True), "cannot act on conv"),
        (("rope", "semantic"), vi.MovePositions(transpose=True), "cannot act on semantic"),
    ],
)
def test_what_cannot_act_is_refused(scheme, intervention, message):
    with pytest.raises(vi.NotApplicableError, match=message):
        small_model(scheme)(X, interventions=intervention)


@pytest.mark.parametrize(
    ("move", "told"),
    [
        (vi.MovePositions(shift=(1, -2)), [1, -1]),
        (vi.MovePositions(shift=(1, -2), wrap=True), [1, 3]),
        (vi.MovePositions(flip="horizontal"), [0, 2]),
        (vi.MovePositions(flip="vertical"), [2, 1]),
        (vi.MovePositions(transpose=True), [1, 0]),
        (vi.MovePositions(swap=(vi.Region(rows=0), vi.Region(rows=-1))), [2, 1]),
        (vi.MovePositions(to=lambda positions: positions / 2), [0, 0.5]),
        (vi.MovePositions(to=[11] * 12), [2, 3]),
        (vi.MovePositions(shift=(0, 1)) + vi.MovePositions(transpose=True), [2, 0]),
    ],
)
def test_what_the_second_patch_is_told(move, told):
    model = small_model("sincos")
    moved = cached(model, move)
    assert moved["positions"][0, 1].tolist() == told
    assert torch.equal(moved["embed"], cached(model)["embed"])


@pytest.mark.parametrize(
    ("scheme", "move", "message"),
    [
        ("learned", vi.MovePositions(shift=(0, 1)), r"\(0, 4\) is off the table.*wrap=True"),
        ("factorized", vi.MovePositions(shift=(-1, 0)), "off the table"),
        ("learned", vi.MovePositions(shift=(0.5, 0), wrap=True), "between cells"),
        ("relative_bias", vi.MovePositions(transpose=True), "further apart"),
        ("rope", vi.MovePositions(swap=(vi.Region(0), vi.Region(0, 0))), "one size"),
        ("rope", vi.MovePositions(to=[0, 1]), "shape"),
        ("learned", vi.MovePositions(transpose=True, wrap=True), "would merge positions"),
        ("rope", vi.AblatePE(heads=2), "no head 2"),
        ("rope", vi.AblatePE(band=4), "no band 4"),
    ],
)
def test_a_position_that_does_not_exist_is_refused(scheme, move, message):
    with pytest.raises(ValueError, match=message):
        small_model(scheme)(X, interventions=move)


def test_interventions_are_values():
    layers = [0, 1]
    composed = vi.PermuteTokens(seed=3) + vi.ScalePE(0.5, layers=layers)
    layers.append(2)
    assert repr(composed) == "PermuteTokens(seed=3) + ScalePE(alpha=0.5, layers=(0, 1))"
    assert {composed} == {sum([vi.PermuteTokens(3), vi.ScalePE(0.5, layers=range(2))])}
