from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import ENCODERS, noise_images, small_model
from tests.repair.planted import IMAGES, SIZE, AtTheOutput, blind_model, landscapes, positional_part
from vitpe_interp.analysis.measure import stages
from vitpe_interp.repair.pairs import Chains


def values(result, condition="raw"):
    return result.table.query("condition == @condition").set_index("metric")["value"]


def nearest(queries, among, n=1):
    search = NearestNeighbors(n_neighbors=n, metric="cosine").fit(among)
    return search.kneighbors(queries, return_distance=False)


@torch.no_grad()
def test_the_rows_are_what_a_plain_computation_gives():
    model, images = small_model(image_size=SIZE, n_layers=1), IMAGES[:24]
    fix, x = vi.Debias.fit(model, method="black", rank=9), model.preprocess(images)
    result = vi.audit(model, images, {"raw": [], "fixed": fix}, per_image=True)
    big, cells = F.interpolate(x, (28, 40), mode="bicubic"), np.arange(48).reshape(6, 8)
    views = (x, x.flip(-1), big[..., :24, :32], big[..., 4:, 8:])
    plain, flipped, upper, lower = (
        model.patch_features(view, interventions=fix).flatten(1, 2).numpy() for view in views
    )
    flips = [
        (nearest(a, b).ravel() == cells[:, ::-1].ravel()).mean()
        for a, b in zip(plain, flipped, strict=True)
    ]
    shifts = [
        (nearest(a[cells[1:, 2:].ravel()], b).ravel() == cells[:-1, :-2].ravel()).mean()
        for a, b in zip(upper, lower, strict=True)
    ]
    own = result.per_image.query("condition == 'fixed'").groupby("metric")["value"]
    np.testing.assert_allclose(own.get_group("flip_match"), flips, atol=1e-6)
    np.testing.assert_allclose(own.get_group("shift_match"), shifts, atol=1e-6)
    assert 0.1 < np.mean(shifts) < 0.99

    raw, found = model.patch_features(x).flatten(1, 2).numpy(), values(result, "fixed")
    assert found["variance_kept"] == pytest.approx(
        plain.var((0, 1)).sum() / raw.var((0, 1)).sum(), 1e-4
    )
    lists = zip(*(nearest(None, each.mean(1), 5) for each in (raw, plain)), strict=True)
    agreement = np.mean([len(set(one) & set(other)) / 5 for one, other in lists])
    assert found["neighbour_agreement"] == pytest.approx(agreement)
    assert agreement < 1
    assert found["accuracy"] == (model(x).argmax(1).numpy() == images.labels).mean()


def test_features_that_are_all_position_or_all_content_reach_the_extremes():
    places = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))
    conditions = {
        "content": [],
        "permuted": vi.PermuteTokens(),
        "position": AtTheOutput(lambda x, noise: places + 0.01 * noise),
    }
    flat = np.random.default_rng(0).integers(0, 256, (40, 6, 8, 3), np.uint8)
    result = vi.audit(blind_model(), flat.repeat(4, 1).repeat(4, 2), conditions)  # plain patches
    for name in ("content", "permuted"):
        assert values(result, name)["flip_match"] == 1
        assert abs(values(result, name)["same_place_excess"]) < 0.02
        assert values(result, name)["probe_r2"] < 0.05
    position = values(result, "position")
    assert position["flip_match"] == position["shift_match"] == 0
    assert position["same_place_excess"] == pytest.approx(1 - (16 * 22) / 48**2)
    assert position["probe_accuracy"] == 1


def test_a_shared_layout_is_no_bias_and_a_planted_one_goes_with_the_fix():
    model, (planted, _) = blind_model(), positional_part([3.0] * 4, noise=0)
    fix = vi.Debias.fit(model, landscapes(seed=1), interventions=planted)
    conditions = {"raw": [], "biased": planted, "fixed": planted + fix}
    result = vi.audit(model, landscapes(), conditions | {"random": planted + fix.control()})
    rows = result.table.set_index(["metric", "condition"])
    for name in ("raw", "fixed"):
        assert rows.low["same_place_excess", name] < 0 < rows.high["same_place_excess", name]
        assert rows.value["probe_r2", name] < 0.02
    assert rows.low["same_place_excess", "random"] > 0.1
    change = result.compare("fixed", "biased").set_index("metric")
    assert change.high["same_place_excess"] < -0.1
    assert change.low["flip_match"] > 0


def test_batches_change_nothing_and_the_result_is_stored_and_drawn(tmp_path):
    model, images = small_model(n_layers=1), noise_images(30)
    conditions = {"raw": [], "patched": vi.AblatePE() + vi.Patch(("resid_pre", 0), "raw")}
    whole, parts = (vi.audit(model, images, conditions, batch_size=n) for n in (None, 4))
    pd.testing.assert_frame_equal(parts.table, whole.table, atol=1e-5)
    # A source is the same view of the photo, so patching all of it changes nothing.
    assert whole.compare("patched", "raw")["value"].abs().max() < 1e-5
    whole.save(tmp_path)
    assert vi.Result.load(tmp_path).plot().axes


def test_a_fix_at_the_output_costs_no_pass_of_its_own(monkeypatch):
    model, seen, forward = small_model(n_layers=1), [], vi.Block.forward
    fix = vi.Debias.fit(model, method="black", rank=3)
    monkeypatch.setattr(
        vi.Block, "forward", lambda b, x, *a: seen.append(len(x)) or forward(b, x, *a)
    )
    vi.audit(model, noise_images(10), {"raw": [], "fixed": fix, "random": fix.control()})
    assert sum(seen) == 5 * 10


@pytest.mark.parametrize("settings", [*ENCODERS.values(), {"ln_final": False, "n_registers": 2}])
def test_every_family_is_audited_at_another_size(settings):
    result = vi.audit(small_model(**settings), noise_images(6), size=(16, 24))
    assert result.table["value"].notna().all()
    assert values(result)["variance_kept"] == 1


@pytest.mark.parametrize("n_units", [2, 7, 45, 400])
def test_chains_hold_each_image_once_and_split_no_unit(n_units):
    images = replace(noise_images(2 * n_units), groups=np.arange(2 * n_units) // 2)
    staged = stages(images, n_units > 5, 0)
    chains = Chains.of(images, staged, 0)
    for stage, indices in staged.items():
        shares = [chains.share(rank, 3)[stage] for rank in range(3)]
        assert sorted(np.concatenate(shares)) == list(indices)
    assert (chains.of_image[::2] == chains.of_image[1::2]).all()
    assert not chains.are_paired(0, 1)
    assert chains.are_paired(*next(iter(chains.by_stage.values()))[0][:2])
    assert chains.of_image.max() + 1 >= (10 if n_units > 20 else 1)


def test_what_is_left_out_or_refused_has_its_reason():
    model = small_model()
    about = vi.audit(model, landscapes(3)).about
    assert "no labels" in about["left_out"]["Accuracy"]
    assert "5 or more" in about["left_out"]["The probe"]
    with pytest.raises(ValueError, match="2 or more unrelated photos"):
        vi.audit(model, IMAGES[:1])
    with pytest.raises(ValueError, match="3×3 patches or more, and this one is 2×4"):
        vi.audit(model, IMAGES, size=(8, 16))
    with pytest.raises(ValueError, match="'larger' resizes the images"):
        vi.audit(model, IMAGES, {"larger": vi.Resize(24)})
    with pytest.raises(ValueError, match="'larger' resizes the images"):
        vi.audit(model, IMAGES, {"raw": [], "larger": vi.Resize(24)})
