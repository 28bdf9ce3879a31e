"""Any point with a token axis is a site; heads can be chosen; and the whole picture can be kept."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from vitpe_interp import memory, streaming

MODEL, IMAGES = small_model("rope", n_registers=1, ln_pre=True), noise_images(10)
CACHE = MODEL.run_with_cache(MODEL.preprocess(IMAGES), lambda name: True)[1]
SITES = [
    name for name in CACHE if name.startswith(("blocks.1", "hook_", "ln_")) and "input" not in name
]


def vectors(cache, name):
    tensor = cache[name].transpose(1, 2) if "query" in cache.axes(name) else cache[name]
    return tensor[:, -12:].flatten(2).double()


@pytest.mark.parametrize("site", SITES)
def test_geometry_at_any_site(site):
    metrics = [vi.EffectiveRank(site), vi.MeanCosine(site), vi.SSDC(site)]
    result = vi.measure(MODEL, IMAGES, metrics)
    squares = torch.linalg.svdvals(vectors(CACHE, site)).square()
    units = F.normalize(vectors(CACHE, site), dim=-1)
    rank, cosine = (
        (squares.sum(1) ** 2 / squares.square().sum(1)).mean(),
        (units @ units.mT).mean(0),
    )
    np.testing.assert_allclose(result.table.value[[0, 2]], [rank, cosine.mean()], atol=1e-4)
    np.testing.assert_allclose(result.similarity(), cosine, atol=1e-4)


@pytest.mark.parametrize("site", ["pos_embed", "ln_final_out", "post", "z", "blocks.1.attn.hook_k"])
def test_probes_and_fitted_edits_at_any_site(site, tmp_path):
    model, images, held_out = small_model(), noise_images(200), noise_images(100, seed=5)
    with torch.no_grad():
        model.W_pos.mul_(30)
    layers = None if site not in ("post", "z") else 1
    others = [vi.PositionalComponents(site, layers), vi.EntropyRank(site, layers)]
    result = vi.measure(model, images, [vi.PositionProbe(site, layers), *others])
    result.save(tmp_path)
    result.plot()
    erase = vi.ErasePosition.fit(model, images, site=site, layers=layers)
    remove = vi.PatchPositionalComponent.fit(model, images, site=site, layers=layers)
    conditions = {"intact": [], "erased": erase, "removed": remove}
    table = vi.measure(model, held_out, vi.Result.load(tmp_path).probe(), conditions).table
    intact, *edited = table.query("metric == 'probe_r2'").value
    assert intact > 0.8
    assert max(edited) < 0.1


def test_a_point_with_no_tokens_and_masked_scores_are_refused():
    with pytest.raises(ValueError, match="needs a token axis"):
        vi.measure(MODEL, IMAGES, vi.SSDC("input"))
    with pytest.raises(ValueError, match="Did you mean 'resid_post'"):
        vi.measure(MODEL, IMAGES, vi.SSDC("resid_psot"))
    with pytest.raises(vi.NotApplicableError, match="masked"):
        vi.measure(small_model(causal=True), IMAGES, vi.SSDC("attn_scores"))


@pytest.mark.parametrize(
    "kind", [vi.AttentionDistance, vi.AttentionEntropy, vi.AttentionSinks, vi.PositionalScore]
)
def test_head_metrics_take_heads(kind):
    model, conditions = small_model(n_heads=4), {"intact": [], "permuted": vi.PermuteTokens()}
    every, some = (vi.measure(model, IMAGES, kind(heads=h), conditions) for h in (None, [1, -1]))
    assert some.table.equals(every.table[every.table["head"] % 2 == 1].reset_index(drop=True))
    some.plot()
    with pytest.raises(ValueError, match="no head 4"):
        vi.measure(model, IMAGES, kind(heads=4), conditions)


def test_offsets_keep_each_head_at_its_number():
    every, one = (vi.measure(MODEL, IMAGES, vi.AttentionByOffset(0, heads=h)) for h in (None, 1))
    kernels = one.array("attention_by_offset")
    assert np.isnan(kernels[0]).all()
    np.testing.assert_array_equal(kernels[1], every.array("attention_by_offset")[1])
    assert vi.plot.attention_by_offset(one).axes[0].get_title() == "Head 1"


def test_a_size_keeps_the_whole_picture():
    image = Image.new("RGB", (90, 30), "black")
    image.paste("white", (0, 0, 15, 30))
    expected = torch.tensor(np.array(image.resize((24, 8), Image.Resampling.BICUBIC))) / 127.5 - 1
    torch.testing.assert_close(MODEL.preprocess(image, size=(8, 24))[0], expected.permute(2, 0, 1))
    assert MODEL.preprocess(image).max() == -1  # the crop leaves the white edge out
    with pytest.raises(ValueError, match="does not divide"):
        MODEL.preprocess(image, size=10)


def test_measure_sweeps_and_fits_take_the_size():
    size, labels = (8, 20), torch.tensor(IMAGES.labels)
    edit = vi.Ablate.fit(MODEL, IMAGES, "mlp_out", layers=0, size=size)
    x = MODEL.preprocess(IMAGES, size)
    result = vi.measure(MODEL, IMAGES, [vi.Loss(), vi.SSDC()], {"a": edit}, size=size)
    loss = F.cross_entropy(MODEL(x, interventions=edit), labels).item()
    assert result.table.value[0] == pytest.approx(loss, abs=1e-5)
    assert result.array("similarity", layer=0).shape == (2, 5, 2, 5)
    sweeps = (
        vi.patching_sweep(MODEL, g, ablate="zero", size=s) for g, s in ((IMAGES, size), (x, None))
    )
    np.testing.assert_allclose(*(sweep.table.score for sweep in sweeps), atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"ln_final": False}, {"pool_before_norm": True}])
def test_patch_features(settings):
    model, x, edit = small_model(n_registers=2, **settings), pixels(size=(8, 20)), vi.ScalePE(2)
    stream = model(x, stop_at_layer=3, interventions=edit)
    norm = model.ln_final
    expected = stream if settings else F.layer_norm(stream, [32], norm.weight, norm.bias, 1e-6)
    features = model.patch_features(x, interventions=edit)
    torch.testing.assert_close(features, expected[:, 3:].reshape(3, 2, 5, 32))
    assert features.requires_grad


@pytest.fixture
def free_memory(monkeypatch):
    def have(n_bytes):
        for module in (memory, streaming):
            monkeypatch.setattr(module, "free_bytes", lambda device: n_bytes)

    return have


@pytest.mark.parametrize("metric", [vi.SSDC, vi.NeighbourhoodPreservation, vi.PositionProbe])
def test_pairs_of_patches_that_cannot_fit_are_refused(metric, free_memory):
    free_memory(2**28)
    model = small_model(image_size=320, n_layers=1)
    with pytest.raises(MemoryError, match="80×80 grid"):
        vi.measure(model, noise_images(5), metric())


def test_rank_and_cosine_need_no_pairs(free_memory):
    free_memory(2**28)
    model, images = small_model(image_size=1200, n_layers=1), noise_images(1)
    table = vi.measure(model, images, [vi.EffectiveRank(), vi.MeanCosine()]).table
    tokens = model(model.preprocess(images), stop_at_layer=0)[0, 1:].detach().double()
    squares, mean = torch.linalg.svdvals(tokens).square(), F.normalize(tokens).mean(0)
    expected = [squares.sum() ** 2 / squares.square().sum(), mean @ mean]
    np.testing.assert_allclose(table.value[[0, 2]], expected, rtol=1e-3)


@pytest.mark.parametrize("gigabytes", [4, 15])
def test_the_default_batch_of_an_attribution_sweep_fits_the_card(gigabytes, free_memory):
    free_memory(gigabytes * 10**9)
    sizes = {"image_size": 224, "patch_size": 16, "d_model": 768, "n_heads": 12, "d_mlp": 3072}
    with torch.device("meta"):
        model = vi.HookedViT(vi.HookedViTConfig(n_layers=12, **sizes))
    saved, points = {}, [model.hook_dict[name] for name in model.points.expand("z")]

    def count(tensor):
        if tensor.shape[:1] in ((2,), (2 * 197,)):
            saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with pytest.MonkeyPatch.context() as patch, torch.autograd.graph.saved_tensors_hooks(count, id):
        patch.setattr(torch, "is_autocast_enabled", lambda _: False)
        model(torch.empty(2, 3, 224, 224, device="meta"))
    graph = sum(storage.nbytes() for storage in saved.values()) / 2
    n_images = streaming.default_batch_size(model, kept=points, gradients=True)
    assert 0.2 < n_images * graph / (gigabytes * 10**9) < 0.8
    assert streaming.default_batch_size(model, kept=points) > 2 * n_images


def test_sites_that_a_shuffle_would_mislead_are_refused():
    conditions = {"intact": [], "permuted": vi.PermuteTokens()}
    for metric in (
        vi.CKA("pattern"),
        vi.FeatureChange("pattern"),
        vi.PositionProbe("positions", of="origin"),
    ):
        with pytest.raises(vi.NotApplicableError, match="shuffle"):
            vi.measure(MODEL, IMAGES, metric, conditions)


def test_a_head_of_another_width_than_the_configs_is_not_scored():
    model = small_model()
    model.head = torch.nn.Linear(32, 3)
    with pytest.raises(ValueError, match="its config has 5 classes"):
        vi.measure(model, IMAGES, vi.Accuracy())


def test_a_uniform_head_is_at_chance_inside_its_window():
    settings = {"class_token": False, "pooling": "mean", "window": 2, "global_layers": [1]}
    model = small_model(image_size=16, n_layers=2, **settings)
    metrics = [vi.AttentionDistance(), vi.AttentionEntropy(), vi.PositionalScore()]
    with model.intervene(vi.Ablate("q")):
        table = vi.measure(model, IMAGES, metrics, {"a": [], "b": vi.PermuteTokens()}).table
    np.testing.assert_allclose(table.value, table.chance, atol=1e-5)
    entropy = table.query("metric == 'attention_entropy'").groupby("layer").chance.mean()
    np.testing.assert_allclose(entropy, np.log([4, 16]), atol=1e-5)
