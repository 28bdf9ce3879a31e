import numpy as np
import pytest
import torch
from sklearn.covariance import EmpiricalCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from tests.probes.planted import COORDINATES, Plant, row, split, streams, with_coordinates
from vitpe_interp.metrics.probes import linear, mlp
from vitpe_interp.metrics.probes.linear import PENALTIES, SHRINKAGE

PERMUTED = {"permuted": vi.PermuteTokens()}
PLANTED = {"planted": Plant(with_coordinates)}
NUMBERS = ["value", "low", "high", "chance", "control"]


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(mlp, "MAX_CHECKS", 5)


class Shrunk(EmpiricalCovariance):
    def fit(self, x):
        self.covariance_ = np.cov(x.T, bias=True) + SHRINKAGE * np.eye(x.shape[1])
        return self


@pytest.mark.parametrize("site", ["resid_pre", "ln1_out"])
@pytest.mark.parametrize("fp32_from", [0, np.inf])
def test_linear_probe_agrees_with_scikit_learn(site, fp32_from, monkeypatch):
    monkeypatch.setattr(linear, "_WORTH_FP32", fp32_from)
    model, images = small_model(), noise_images(60)
    result = vi.measure(model, images, vi.PositionProbe(site, layers=1), PERMUTED)
    tokens = streams(model, images, 1, vi.PermuteTokens(), site)
    raw = [tokens[part].flatten(0, 1).numpy() for part in split(images)]
    fit, validation, test = map(StandardScaler().fit(raw[0]).transform, raw)

    def cells(x):
        return np.arange(len(x)) % 12

    def r2(ridge, x):
        return r2_score(where[cells(x)], ridge.predict(x), multioutput="variance_weighted")

    where = COORDINATES.numpy()
    ridges = [Ridge(penalty * len(fit)).fit(fit, where[cells(fit)]) for penalty in PENALTIES]
    ridge = max(ridges, key=lambda ridge: r2(ridge, validation))
    assert row(result, "probe_r2").value == pytest.approx(r2(ridge, test), abs=1e-4)
    estimates = result.probe().predict(torch.tensor(raw[2]), continuous=True)
    np.testing.assert_allclose(estimates, ridge.predict(test), atol=1e-4)

    lda = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk()).fit(fit, cells(fit))
    guessed, true = where[lda.predict(test)], where[cells(test)]
    distance = np.abs(guessed - true).sum(1)
    assert row(result, "probe_accuracy").value == pytest.approx((distance == 0).mean(), abs=1e-4)
    assert row(result, "probe_distance").value == pytest.approx(distance.mean(), abs=1e-4)
    assert row(result, "probe_distance").n_images == 12
    errors = distance.reshape(-1, 3, 4).mean(0)
    np.testing.assert_allclose(result.array("probe_error_map"), errors, atol=1e-5)
    example = np.stack([true[:12], guessed[:12]], 1)
    np.testing.assert_array_equal(result.array("probe_example"), example)
    band = np.full((2, 4, 3), np.nan)
    for axis, index in [(0, i) for i in range(3)] + [(1, i) for i in range(4)]:
        values = guessed[true[:, axis] == index, axis]
        band[axis, index] = (
            values.mean(),
            *np.percentile(values, [2.5, 97.5], method="inverted_cdf"),
        )
    np.testing.assert_allclose(result.array("probe_predicted"), band, atol=1e-5)


@pytest.mark.parametrize(("target", "n_classes"), [("cell", 12), ("row", 3), ("column", 4)])
def test_planted_coordinates_are_recovered_and_the_control_is_not(target, n_classes):
    probe = vi.PositionProbe(layers=0, target=target)
    result = vi.measure(small_model(n_registers=2), noise_images(300), probe, PLANTED)
    r2, accuracy, distance = (row(result, f"probe_{n}") for n in ("r2", "accuracy", "distance"))
    assert r2.value > 0.99
    assert (accuracy.value, distance.value) == (1, 0)
    axes = {"cell": [0, 1], "row": [0], "column": [1]}[target]
    where = COORDINATES[:, axes]
    assert (r2.chance, accuracy.chance) == (0, 1 / n_classes)
    assert distance.chance == pytest.approx(torch.cdist(where, where, p=1).mean().item())
    for score, tolerance in ((r2, 0.03), (accuracy, 0.05), (distance, 0.15)):
        assert score.control == pytest.approx(score.chance, abs=tolerance)
    np.testing.assert_allclose(result.probe().directions, torch.eye(32)[axes], atol=0.02)
    for axis in (0, 1):
        assert np.isnan(result.array("probe_predicted")[axis]).all() == (axis not in axes)


def test_only_the_mlp_reads_position_that_is_not_linear():
    def signed(noise):
        noise[..., :12] = torch.eye(12) * noise[..., :12].sign()
        return noise

    probes = [vi.PositionProbe(layers=0, kind=kind) for kind in ("linear", "mlp")]
    result = vi.measure(small_model(), noise_images(200), probes, {"signed": Plant(signed)})
    accuracy = row(result, "probe_accuracy", variant="mlp")
    assert accuracy.value > 0.99
    assert accuracy.control < 0.15
    assert row(result, "probe_r2", variant="mlp").value > 0.95
    assert row(result, "probe_r2", variant="linear").value < 0.03


def test_a_bidirectional_model_without_position_probes_at_chance_under_permutation():
    ramp = np.linspace(0, 200, 12)[:, None, None]  # the sky is up
    array = ramp + np.random.default_rng(0).uniform(0, 50, (400, 12, 16, 3))
    probes = [vi.PositionProbe(layers=-1, kind=kind) for kind in ("linear", "mlp")]
    probes.append(vi.PositionProbe(layers=-1, target="row", of="origin"))
    conditions = {"intact": [], **PERMUTED}
    result = vi.measure(small_model("none"), array.astype(np.uint8), probes, conditions)
    for kind in ("linear", "mlp"):
        assert row(result, "probe_accuracy", condition="intact", variant=kind).value > 0.2
        score = row(result, "probe_accuracy", condition="permuted", variant=kind)
        assert score.value == pytest.approx(score.chance, abs=0.03)
        assert row(result, "probe_r2", condition="permuted", variant=kind).value < 0.01
    origin = row(result, "probe_accuracy", condition="permuted", variant="linear row origin")
    assert origin.value > 0.95


def test_batch_size_changes_nothing_even_with_huge_outliers():
    def outliers(noise):
        noise[..., :2] += torch.cartesian_prod(torch.arange(8), torch.arange(8)) / 2
        return 50 + noise + 3000 * (noise[..., -1:] > 2) * torch.linspace(-1, 1, 256)

    model = small_model(image_size=32, d_model=256, n_layers=1)  # wide enough for fp32 products
    images, conditions = noise_images(60, (32, 32)), {"outliers": Plant(outliers)}
    first, second = (
        vi.measure(model, images, vi.PositionProbe(), conditions, batch_size=n) for n in (1, 25)
    )
    np.testing.assert_allclose(first.table[NUMBERS], second.table[NUMBERS], atol=1e-4)
    assert row(first, "probe_r2").value > 0.02
    np.testing.assert_array_equal(first.array("probe_example"), second.array("probe_example"))


def test_constant_tokens_score_chance():
    constant = {"constant": Plant(lambda noise: torch.full_like(noise, 0.1))}
    probes = [vi.PositionProbe(layers=0, kind=kind) for kind in ("linear", "mlp")]
    result = vi.measure(small_model(), noise_images(10), probes, constant)
    assert row(result, "probe_r2", variant="linear").value == pytest.approx(0, abs=1e-6)
    for kind in ("linear", "mlp"):
        assert row(result, "probe_accuracy", variant=kind).value == pytest.approx(1 / 12)


@pytest.mark.parametrize("budget_mb", [0.05, 0.002])
def test_mlp_keeps_its_budget_whatever_the_batch_size(budget_mb, monkeypatch):
    sizes, train = [], mlp._train

    def spy(tokens, labels, held, *rest):
        sizes.append(tokens.nbytes + held.nbytes)
        return train(tokens, labels, held, *rest)

    monkeypatch.setattr(mlp, "_train", spy)
    monkeypatch.setattr(mlp, "MAX_CHECKS", 1)
    model, images = small_model(), noise_images(100)
    probe = vi.PositionProbe(layers=0, kind="mlp", budget_mb=budget_mb)
    state = torch.get_rng_state()
    first, second = (vi.measure(model, images, probe, PLANTED, batch_size=n) for n in (3, 64))
    assert torch.equal(state, torch.get_rng_state())
    assert 0.5e6 * budget_mb < max(sizes) <= 1e6 * budget_mb
    assert torch.equal(first.probe().directions, second.probe().directions)


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_saved_probe_scores_only_images_that_it_has_not_seen(kind, tmp_path):
    model, images = small_model(), noise_images(50)
    fitted = vi.measure(model, images, vi.PositionProbe(layers=[0, 2], kind=kind), PLANTED)
    fitted.save(tmp_path)
    loaded = vi.Result.load(tmp_path)
    conditions = {**PLANTED, "gone": Plant(lambda noise: noise)}
    again = vi.measure(model, images, loaded.probe("planted"), conditions, batch_size=3, seed=5)
    same = again.table[again.table.condition == "planted"]
    np.testing.assert_allclose(same[NUMBERS[:4]], fitted.table[NUMBERS[:4]], atol=1e-4)
    assert set(again.table.n_images) == {10}
    assert set(again.table.variant) == {f"{kind} from planted"}
    assert row(again, "probe_accuracy", condition="gone", layer=0).value < 0.2

    last = loaded.probe("planted", -1)
    assert list(last.readouts) == [2]
    assert set(vi.measure(model, images[::-1], last).table.n_images) == {10}
    assert set(vi.measure(model, noise_images(7, seed=9), last).table.n_images) == {7}
    with pytest.raises(vi.NotApplicableError, match="No image is left to score"):
        vi.measure(model, images[next(iter(split(images)))], last)


def test_a_fitted_probe_predicts_cells_and_refuses_other_shapes():
    model, images = small_model(), noise_images(50)
    result = vi.measure(model, images, vi.PositionProbe(layers=[0, 1]), PLANTED)
    probe, tokens = result.probe(layer=0), with_coordinates(torch.randn(2, 12, 32))
    assert torch.equal(probe.predict(tokens), COORDINATES.expand(2, -1, -1))
    with pytest.raises(ValueError, match="Take one"):
        result.probe().predict(tokens)
    with pytest.raises(ValueError, match="layer"):
        result.probe(layer=2)
    with pytest.raises(ValueError, match="width 32, not 16"):
        vi.measure(small_model(d_model=16), images, probe)
    with pytest.raises(ValueError, match=r"grid \(3, 4\)"):
        vi.measure(small_model(image_size=(16, 12)), images, probe)


def test_bad_settings_are_refused():
    for settings in ({"kind": "lda"}, {"target": "rows"}, {"of": "cell"}, {"budget_mb": 0}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            vi.PositionProbe(**settings)
    with pytest.raises(ValueError, match="budget_mb leaves room for no token"):
        vi.measure(small_model(), noise_images(), vi.PositionProbe(kind="mlp", budget_mb=1e-5))
    with pytest.raises(vi.NotApplicableError, match="has one row"):
        vi.measure(small_model(image_size=(4, 16)), noise_images(), vi.PositionProbe(target="row"))


def test_a_copy_of_a_fitting_image_is_never_scored():
    model, distinct = small_model("none"), list(noise_images(10))
    probe = vi.PositionProbe(layers=0)
    table = vi.measure(model, distinct[:1] * 30 + distinct, probe).table
    assert table.n_images.max() < 8
    assert table.query("metric == 'probe_accuracy'").value.item() < 0.3
    with pytest.raises(vi.NotApplicableError, match="a copy of it"):
        vi.measure(model, distinct[:1] * 20, probe)
