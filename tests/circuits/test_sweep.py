from dataclasses import dataclass

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import vitpe_interp as vi
from tests.helpers import SCHEMES, noise_images, pixels, small_model
from tests.mechanisms import planted

REGIONS = {"top": vi.Region(rows=0), "class": "prefix"}
KINDS = [
    {"over": "component"},
    {"over": "head", "point": ["z", "q", "k", "v", "pattern"]},
    {"over": "patch", "layers": [0, 2]},
    {"over": "region", "regions": REGIONS, "point": ["resid_post", "attn_out"]},
]


def contrast(logits):
    return logits[:, 0] - logits[:, 1]


def index_of(row):
    """The part of the activation that a row of the table names."""
    everything = slice(None)
    if "head" in row:
        return (everything,) * (1 if row["point"] == "pattern" else 2) + (row["head"],)
    if "row" in row:
        return everything, 1 + 4 * row["row"] + row["column"]
    if "region" in row:
        return everything, slice(1, 5) if row["region"] == "top" else 0
    return everything


@torch.no_grad()
def plain_loop(model, x, table, replacement, target=None):
    scores = []
    for row in table.to_dict("records"):

        def edit(tensor, hook, row=row):
            tensor[index_of(row)] = replacement(tensor, hook)[index_of(row)]

        hooks = [((row["point"], row["layer"]), edit)]
        scores.append(contrast(model.run_with_hooks(x, hooks, interventions=target)).mean().item())
    return scores


def assert_matches_the_loop(model, target, source=None, **options):
    x = pixels()
    sweep = vi.patching_sweep(model, x, source=source, target=target, score=contrast, **options)
    logits, cache = model.run_with_cache(options.get("source_images", x), interventions=source)
    expected = plain_loop(model, x, sweep.table, lambda _, hook: cache[hook.name], target)
    np.testing.assert_allclose(sweep.table.score, expected, atol=1e-4)
    high, low = contrast(logits).mean().item(), contrast(model(x, interventions=target)).mean()
    assert (sweep.source_score, sweep.target_score) == pytest.approx((high, low.item()), abs=1e-5)
    assert np.ptp(expected) > 1e-3
    return sweep


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_matches_a_plain_loop(scheme):
    target = [vi.PermuteTokens()] + ([] if scheme == "none" else [vi.ScalePE(0.5)])
    assert_matches_the_loop(small_model(scheme), target, point=["z", "k", "pattern"])


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind["over"])
@pytest.mark.parametrize("batch_size", [None, 2, 7])
def test_every_kind_matches_a_plain_loop(kind, batch_size):
    model = small_model(("learned", "rope"), layer_scale=True)
    target = vi.PermuteTokens() + vi.MovePositions(flip="horizontal")
    options = {"source_images": pixels(seed=9), "batch_size": batch_size}
    assert_matches_the_loop(model, target, **options, **kind)


@dataclass(frozen=True)
class Skip(vi.Intervention):
    """Adds layer 0's output to layer 2's, and noise on the way."""

    def resolve(self, model):
        kept = {}

        def noise(x, hook):
            return x + hook.run.draws.normal(0, "noise", 1)[..., None] * x.roll(1, -1)

        return [
            (("resid_post", 0), lambda x, hook: kept.update(x=x)),
            (("resid_pre", 1), noise),
            (("mlp_out", 1), noise),
            (("resid_post", 2), lambda x, hook: x + kept["x"]),
        ]


def test_later_edits_apply_once_with_the_same_draws_and_the_batch_as_it_was():
    model = small_model(("learned", "alibi"))
    other = model.run_with_cache(pixels(seed=4))[1]
    shuffle = torch.stack([torch.arange(12).roll(shift) for shift in (1, 2, 3)])
    target = Skip() + vi.Patch("z", other, layers=1, heads=0) + vi.MovePositions(to=shuffle)
    offset = torch.randn(3, 13, 32, generator=torch.Generator().manual_seed(0))
    with model.hooks([(("resid_pre", 2), lambda x, hook: x + offset)]):
        assert_matches_the_loop(model, target, vi.ScalePE(2), over="component")


def test_an_axis_of_the_position_stays_scaled():
    assert_matches_the_loop(small_model("rope"), vi.ScalePE(0, axis="row"))


@pytest.mark.parametrize("ablate", ["zero", "mean"])
def test_ablation_matches_a_plain_loop(ablate):
    def replacement(x, hook):
        return x[:, 1:].mean(1, keepdim=True).expand_as(x) * (ablate == "mean")

    model, x = small_model(), pixels()
    table = vi.patching_sweep(model, x, ablate=ablate, score=contrast).table
    np.testing.assert_allclose(table.score, plain_loop(model, x, table, replacement), atol=1e-4)
    assert table.recovered.isna().all()


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_the_sweep_singles_out_the_planted_head(method):
    sweep = vi.patching_sweep(
        planted.planted_model(),
        noise_images(20),
        source=vi.ScalePE(1.0),
        target=vi.Ablate("q", layers=1),
        score=lambda logits: logits[:, 0],
        method=method,
    )
    table = sweep.table
    is_planted = (table.layer == 1) & (table["head"] == planted.POSITIONAL)
    assert table.change[~is_planted].abs().max() < 0.02 * table.change[is_planted].abs().item()
    if method == "exact":
        assert table.recovered[is_planted].item() == pytest.approx(1, abs=0.02)


def test_only_the_planted_heads_pattern_matters_once_position_is_removed():
    model, images = planted.planted_model(), noise_images(20)
    options = {"target": vi.AblatePE(), "point": "pattern", "score": contrast}
    table = vi.patching_sweep(model, images, **options).table
    first, second = (row for _, row in table.iloc[np.argsort(-table.change.abs())[:2]].iterrows())
    assert (first["layer"], first["head"]) == (1, planted.POSITIONAL)
    assert abs(second.change) < 0.02 * abs(first.change)


def test_patching_the_whole_stream_recovers_everything():
    sweep = vi.patching_sweep(
        small_model(), pixels(), "component", point="resid_pre", source_images=pixels(1, seed=3)
    )
    np.testing.assert_allclose(sweep.table.recovered, 1, atol=1e-4)


def test_the_fraction_is_missing_when_the_baselines_do_not_differ():
    table = vi.patching_sweep(small_model("none"), pixels(), target=vi.PermuteTokens()).table
    assert table.recovered.isna().all()
    assert table.change.abs().max() > 1e-3


@pytest.mark.parametrize("n_classes", [5, 0])
def test_the_default_score_follows_the_source(n_classes):
    model, x = small_model(n_classes=n_classes), pixels()
    out = model(x)
    expected = out.amax(1) if n_classes else out.norm(dim=1)
    sweep = vi.patching_sweep(model, x, target=vi.AblatePE(), layers=0)
    assert sweep.source_score == pytest.approx(expected.mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    "metric",
    [
        vi.SSDC(site="resid_post", layers=1),
        vi.Loss(),
        vi.CKA(site="resid_post"),
        vi.PositionalScore(layers=2),
        vi.AttentionSinks(layers=[0, 2]),
        vi.NeighbourhoodPreservation(k=3),
        vi.PositionProbe(layers=2),
    ],
    ids=repr,
)
def test_a_metric_as_the_score_matches_measure(metric):
    model, images, permute = small_model(), noise_images(15), vi.PermuteTokens()
    table = vi.patching_sweep(model, images, target=permute, score=metric, batch_size=8).table
    conditions = {"source": []} | {
        f"{layer} {head}": permute + vi.Patch("z", "source", layers=layer, heads=head)
        for layer, head in zip(table.layer, table["head"], strict=True)
    }
    rows = vi.measure(model, images, metric, conditions).table
    rows = rows[(rows.metric == rows.metric[0]) & (rows.condition != "source")]
    np.testing.assert_allclose(table.score, rows.groupby("condition").value.mean(), atol=1e-4)


def test_pixels_take_a_metric_too_but_have_no_labels():
    model, images = small_model(), noise_images(6)
    options = {"target": vi.AblatePE(), "layers": 0}
    streamed, at_once = (
        vi.patching_sweep(model, given, score=vi.SSDC(), batch_size=size, **options)
        for given, size in ((images, 4), (model.preprocess(images), None))
    )
    np.testing.assert_allclose(streamed.table.score, at_once.table.score, atol=1e-4)
    assert streamed.score_name == "mean ssdc"
    with pytest.raises(vi.NotApplicableError, match="label"):
        vi.patching_sweep(model, pixels(), score=vi.Accuracy(), **options)


@pytest.mark.parametrize(
    "kind", [*KINDS, {"point": "attn_scores"}], ids=lambda kind: str(kind)[:24]
)
@pytest.mark.parametrize("method", ["attribution", "layerwise"])
def test_an_estimate_is_exact_for_a_small_change(kind, method):
    model, x = small_model(causal=True).double().requires_grad_(False), pixels().double()
    options = {"source_images": x + 1e-3 * pixels(seed=7), "score": contrast, **kind}
    exact = vi.patching_sweep(model, x, **options).table.change
    estimate = vi.patching_sweep(model, x, method=method, batch_size=2, **options)
    np.testing.assert_allclose(estimate.table.change, exact, atol=0.02 * exact.abs().max())


def test_layerwise_averages_the_targets_gradient_with_one_on_the_way():
    model, x = small_model(n_heads=8), pixels()
    options = {"target": vi.AblatePE(), "score": contrast, "layers": 1, "heads": range(1, 7)}
    sweep = vi.patching_sweep(model, x, method="layerwise", **options)
    source, target = (model.run_with_cache(x, interventions=i)[1] for i in ([], vi.AblatePE()))
    change, slopes = source["z", 1] - target["z", 1], []
    change[:, :, [0, 7]] = 0
    for share in (0, 0.25):
        move = [(("z", 1), lambda z, hook, share=share: z + share * change)]
        _, cache = model.run_with_cache(
            x, "z", fwd_hooks=move, incl_bwd=contrast, interventions=vi.AblatePE()
        )
        slopes.append((cache["z_grad", 1] * change).sum((1, 3)).mean(0)[1:7])
    np.testing.assert_allclose(sweep.table.change, sum(slopes) / 2, atol=1e-5)
    assert (
        vi.patching_sweep(model, x, method="layerwise", **options | {"heads": [0, 1]}).method
        == "exact"
    )


def test_a_sweep_over_units_equals_a_plain_loop_and_its_gradient():
    model, x, units = small_model(), pixels(), [3, 7, 40]
    options = {"ablate": "zero", "score": contrast, "layers": 1}
    exact = vi.patching_sweep(model, x, "unit", units=units, **options).table
    loop = [model(x, interventions=vi.Ablate("post", layers=1, units=unit)) for unit in units]
    assert exact.unit.tolist() == units
    np.testing.assert_allclose(exact.score, [contrast(y).mean().item() for y in loop], atol=1e-5)
    estimate = vi.patching_sweep(model, x, "unit", method="attribution", **options)
    _, cache = model.run_with_cache(x, "post", incl_bwd=contrast)
    expected = -(cache["post", 1] * cache["post_grad", 1]).sum(1).mean(0)
    np.testing.assert_allclose(estimate.table.change, expected, atol=1e-5)
    assert len(estimate.plot().get_yticks()) <= 24


@pytest.mark.parametrize("kind", ["head", "loss", "probe"])
def test_a_metric_that_is_a_mean_over_images_has_a_gradient(kind):
    model, images = small_model().double(), noise_images(30)
    score = {
        "head": lambda: vi.AttentionEntropy(layers=[1, 2], heads=1),
        "loss": vi.Loss,
        "probe": lambda: vi.measure(model, images, vi.PositionProbe(layers=2)).probe(),
    }[kind]()
    options = {"target": vi.ScalePE(0.98), "score": score, "layers": [0, 1], "batch_size": 16}
    exact, estimate = (
        vi.patching_sweep(model, images, method=method, **options).table.change
        for method in ("exact", "attribution")
    )
    np.testing.assert_allclose(estimate, exact, atol=0.05 * exact.abs().max())


def test_attribution_leaves_the_weights_gradients_alone_and_ignores_dropout():
    model = small_model(dropout=0.5).train()
    one, other = (
        vi.patching_sweep(model, pixels(), ablate="zero", method="attribution") for _ in range(2)
    )
    assert one.table.equals(other.table)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "score",
    [vi.SSDC(), lambda out: out.argmax(1) == 0, lambda out: out[:, 0].sign(), lambda _: 1.0],
)
def test_attribution_refuses_a_score_with_no_gradient(score):
    with pytest.raises(ValueError, match="needs a score with a gradient"):
        vi.patching_sweep(small_model(), pixels(), ablate="zero", score=score, method="attribution")


class Vandal(vi.PerImageMetric):
    def scores(self, seen):
        return {"zero": seen.tensor.zero_().sum((1, 2))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "are the same"),
        ({"over": "unit"}, "a pass for each unit"),
        ({"units": 3}, "units= goes with"),
        ({"over": "unit", "units": 48}, "no unit 48"),
        ({"over": "heads"}, "Did you mean 'head'"),
        ({"point": "mlp_out"}, "has no heads"),
        ({"over": "region"}, "needs regions"),
        ({"regions": REGIONS}, "goes with"),
        ({"over": "patch", "heads": 0}, "goes with"),
        ({"ablate": "zero", "source": vi.PermuteTokens()}, "takes no source"),
        ({"source_images": pixels(2)}, "as many, or one"),
        ({"source_images": pixels(size=(16, 12))}, "grid"),
        ({"score": lambda out: out}, "a number for each"),
        ({"score": lambda out: out[:, 0] * torch.nan}, "not finite"),
        ({"score": vi.AttentionByOffset()}, "only arrays"),
        ({"score": Vandal()}, "in place"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        vi.patching_sweep(small_model(), pixels(), **{"target": vi.AblatePE(), **options})


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind["over"])
def test_the_plot_shows_the_table(kind):
    sweep = vi.patching_sweep(small_model(), pixels(), target=vi.AblatePE(), **kind)
    table = sweep.table
    shown = sweep.plot(Figure().subplots()).images[0].get_array().T
    assert len(shown) == table.layer.nunique()
    np.testing.assert_allclose(shown.ravel(), table.recovered)
    assert repr(sweep).startswith(f"Sweep({len(table)} cells")
    if kind["over"] == "patch":
        on_grid = sweep.plot(Figure().subplots(), value="change", layer=0).images[0].get_array()
        np.testing.assert_allclose(on_grid, table.change[:12].to_numpy().reshape(3, 4))
