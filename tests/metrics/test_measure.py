"""`measure` against the definitions, computed from a cache with NumPy and SciPy."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import spatial, stats

import vitpe_interp as vi
from tests.helpers import noise_images, small_model

MODEL = small_model(n_registers=2)
IMAGES = noise_images(43)
CONDITIONS = {"intact": [], "permuted": vi.PermuteTokens()}


def row(result, condition, metric, layer=None):
    table = result.table
    rows = table[(table.condition == condition) & (table.metric == metric)]
    (found,) = (rows if layer is None else rows[rows.layer == layer]).itertuples()
    return found


def run(condition):
    x = MODEL.preprocess(IMAGES)
    return MODEL.run_with_cache(x, interventions=CONDITIONS[condition], image_ids=range(43))


def jackknife(statistic):
    left_out = np.array([statistic(np.arange(43) % 10 != group) for group in range(10)])
    margin = stats.t.ppf(0.975, 9) * np.sqrt(0.9 * np.square(left_out - left_out.mean()).sum())
    value = statistic(slice(None))
    return value, value - margin, value + margin


@pytest.mark.parametrize("site", ["resid_pre", "ln1_out", "mlp_out"])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_geometry(site, condition):
    kinds = (vi.SSDC, vi.EffectiveRank, vi.EntropyRank, vi.MeanCosine)
    result = vi.measure(MODEL, IMAGES, [kind(site=site) for kind in kinds], CONDITIONS)
    tokens = run(condition)[1][site, 1][:, 3:].double().numpy()
    cosines = np.array([1 - spatial.distance.cdist(t, t, "cosine") for t in tokens])
    singular = np.linalg.svd(tokens, compute_uv=False)
    distance = spatial.distance.pdist(list(np.ndindex(3, 4)), "cityblock")

    def pairs(images):
        return cosines[images].mean(0)[np.triu_indices(12, 1)]

    definitions = {
        "ssdc": lambda images: stats.spearmanr(pairs(images), -distance).statistic,
        "mean_cosine": lambda images: cosines[images].mean(),
        "effective_rank": lambda i: ((singular**2).sum(1) ** 2 / (singular**4).sum(1))[i].mean(),
        "entropy_rank": lambda images: np.exp(stats.entropy(singular, axis=1))[images].mean(),
    }
    for metric, definition in definitions.items():
        found = row(result, condition, metric, 1)
        assert (found.value, found.low, found.high) == pytest.approx(
            jackknife(definition), abs=1e-4
        )
        assert (found.site, found.n_images) == (site, 43)
    halves = stats.spearmanr(pairs(slice(0, None, 2)), pairs(slice(1, None, 2))).statistic
    reliability = 2 * halves / (1 + halves)
    assert row(result, condition, "ssdc_reliability", 1).value == pytest.approx(reliability)
    corrected = definitions["ssdc"](slice(None)) / reliability**0.5 if reliability > 0.6 else np.nan
    found = row(result, condition, "ssdc_corrected", 1)
    assert found.value == pytest.approx(corrected, nan_ok=True)
    np.testing.assert_allclose(result.similarity(condition, -2), cosines.mean(0), atol=1e-5)


def test_accuracy_fragility_and_loss():
    logits = {condition: run(condition)[0] for condition in CONDITIONS}
    labels = logits["intact"].argmax(-1).numpy().copy()
    labels[:9] = (labels[:9] + 1) % 5
    images = vi.load_images(list(IMAGES), labels=labels)
    result = vi.measure(MODEL, images, [vi.Accuracy(), vi.Loss()], CONDITIONS)
    clean, shuffled = (out.argmax(-1).numpy() == labels for out in logits.values())

    accuracy = row(result, "intact", "accuracy")
    interval = stats.binomtest(34, 43).proportion_ci(method="wilson")
    assert (accuracy.value, accuracy.low, accuracy.high) == pytest.approx((34 / 43, *interval))
    assert accuracy.chance == 0.2
    fragility = row(result, "permuted", "fragility")
    expected = jackknife(lambda kept: 1 - shuffled[kept].sum() / clean[kept].sum())
    assert (fragility.value, fragility.low, fragility.high) == pytest.approx(expected)
    loss = -logits["permuted"].log_softmax(-1)[range(43), labels].mean().item()
    assert row(result, "permuted", "loss").value == pytest.approx(loss, rel=1e-4)


def test_a_model_without_position_has_no_reliable_structure_under_permutation():
    model, images = small_model("none", image_size=24), noise_images(200, (24, 24))
    result = vi.measure(model, images, vi.SSDC(layers=1), CONDITIONS)
    assert abs(row(result, "permuted", "ssdc").value) < 0.15
    assert abs(row(result, "permuted", "ssdc_reliability").value) < 0.4
    assert np.isnan(row(result, "permuted", "ssdc_corrected").value)


def test_identical_tokens_have_no_ssdc():
    conditions = {"flat": vi.Ablate(("resid_pre", 0), "mean")}
    table = vi.measure(MODEL, IMAGES, vi.SSDC(), conditions).table
    assert table.value.isna().all()


def test_batch_size_and_training_mode_do_not_matter():
    model = small_model(dropout=0.5).train()
    metrics = [vi.SSDC(), vi.EffectiveRank(), vi.MeanCosine(), vi.Accuracy(), vi.Loss()]
    first, second = (
        vi.measure(model, IMAGES, metrics, CONDITIONS, batch_size=size).table for size in (1, 17)
    )
    pd.testing.assert_frame_equal(first, second, atol=1e-4)
    assert model.training


def test_inference_mode_and_open_scopes_are_honoured():
    ablated = vi.measure(MODEL, IMAGES, conditions={"intact": vi.AblatePE()})
    with torch.inference_mode(), MODEL.intervene(vi.AblatePE()):
        scoped = vi.measure(MODEL, IMAGES)
    pd.testing.assert_frame_equal(scoped.table, ablated.table)
    assert scoped.about["scopes"] == ["AblatePE()"]


def test_huge_activations_in_half_precision_do_not_overflow():
    def outlier(stream, hook):
        stream[:, 5] = 30000

    model = small_model().half()
    model.add_hook(("resid_pre", 0), outlier)
    result = vi.measure(model, IMAGES, vi.EffectiveRank(layers=0))
    assert row(result, "intact", "effective_rank").value == pytest.approx(1, abs=1e-4)


def test_a_patch_takes_its_source_from_another_condition_whatever_their_order():
    restored = vi.AblatePE() + vi.Patch("resid_pre", "permuted", layers=1)
    result = vi.measure(MODEL, IMAGES, vi.MeanCosine(), {"restored": restored, **CONDITIONS})
    values = result.table.pivot(index="layer", columns="condition", values="value")
    assert np.isclose(values.restored, values.permuted).tolist() == [False, True, True]


def test_a_users_metric():
    @dataclass(frozen=True)
    class Norm(vi.PerImageMetric):
        def scores(self, seen):
            return {"norm": seen.patches.norm(dim=-1).mean(-1)}

    expected = run("intact")[1]["resid_post", 2][:, 3:].norm(dim=-1).mean().item()
    result = vi.measure(MODEL, IMAGES, Norm("resid_post", variant="mine"))
    found = row(result, "intact", "norm", 2)
    assert (found.value, found.variant) == (pytest.approx(expected), "mine")


class PerPatch(vi.PerImageMetric):
    def scores(self, seen):
        return {"norm": seen.patches.norm(dim=-1)}


def test_statistics_stay_in_full_precision_under_autocast():
    stream = MODEL.run_with_cache(MODEL.preprocess(IMAGES[:1]))[1]["resid_pre", 0]
    stream[..., 0] += 60
    conditions = {"outlier": vi.Patch(("resid_pre", 0), {"blocks.0.hook_resid_pre": stream})}
    exact = vi.measure(MODEL, IMAGES, vi.SSDC(layers=0), conditions)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = vi.measure(MODEL, IMAGES, vi.SSDC(layers=0), conditions)
    pd.testing.assert_frame_equal(mixed.table, exact.table)


def test_a_metric_may_not_edit_the_pass():
    class Centring(vi.PerImageMetric):
        def scores(self, seen):
            return {"centred": seen.patches.sub_(1).mean((1, 2))}

    with pytest.raises(ValueError, match="in place"):
        vi.measure(MODEL, IMAGES, Centring())


def test_non_finite_activations_are_reported_with_their_layer():
    model = small_model()
    with torch.no_grad():
        model.blocks[1].mlp.down.bias[0] = torch.inf
    for metrics in (None, vi.Accuracy()):
        with pytest.raises(ValueError, match=r"not finite at blocks\.2\.hook_resid_pre.*'intact'"):
            vi.measure(model, IMAGES, metrics)


def test_an_unreadable_file_is_named_or_skipped_and_counted(tmp_path):
    for index, image in enumerate(IMAGES[:6]):
        image.save(tmp_path / f"{index}.jpg")
    broken = tmp_path / "3.jpg"
    broken.write_bytes(broken.read_bytes()[:-60])
    with pytest.raises(OSError, match=r"3\.jpg"):
        vi.measure(MODEL, tmp_path)
    result = vi.measure(MODEL, tmp_path, skip_unreadable=True)
    assert [name.endswith("3.jpg") for name in result.skipped] == [True]
    assert set(result.table.n_images) == {5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [vi.SSDC]}, r"such as vi.SSDC\(\)"),
        ({"metrics": [vi.SSDC(), vi.SSDC(layers=0)]}, "variant="),
        ({"metrics": vi.SSDC(layers=3)}, "no layer 3"),
        ({"metrics": []}, "empty"),
        ({"conditions": [vi.AblatePE()]}, "maps names to interventions"),
        ({"conditions": {"a": vi.Patch("z", "b")}}, "Unknown source condition 'b'"),
        ({"conditions": {"a": vi.Patch("z", "a")}}, "each other's sources"),
        ({"conditions": {"a": [], "b": vi.Resize((16, 12)) + vi.Patch("z", "a")}}, "The grid is"),
        ({"metrics": PerPatch()}, "one number for each"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vi.measure(MODEL, IMAGES, **options)


def test_the_default_batch_shrinks_with_the_grid_and_with_patterns():
    model, sizes = small_model(n_layers=1, n_heads=8), []
    model.add_hook("hook_embed", lambda tokens, hook: sizes.append(len(tokens)))
    larger = {"intact": [], "larger": vi.Resize(96)}
    largest = []
    for metric, conditions in [
        (vi.MeanCosine(), None),
        (vi.MeanCosine(), larger),
        (vi.AttentionEntropy(), larger),
    ]:
        sizes.clear()
        vi.measure(model, noise_images(8), metric, conditions)
        largest.append(max(sizes))
    assert 8 == largest[0] > largest[1] > largest[2]
