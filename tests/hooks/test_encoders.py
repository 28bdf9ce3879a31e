"""The whole toolkit on attention pooling, mergers, windows and norms inside blocks."""

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import ENCODERS, noise_images, pixels, relative_error, small_model
from vitpe_interp.model.kernels import blocks

SIZE, TURNED = (16, 24), (24, 16)
IMAGES = noise_images(100, SIZE)


def encoder(name, **settings):
    merging = {"merge_size": 2} if name == "qwen" else {}
    return small_model(**ENCODERS[name] | merging | {"image_size": SIZE, "n_layers": 2} | settings)


@pytest.fixture(params=ENCODERS)
def model(request):
    return encoder(request.param)


def close(actual, expected):
    return actual.shape == expected.shape and relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("size", [SIZE, TURNED, (8, 8)])
def test_the_cache_takes_the_stream_apart(model, size):
    x = pixels(3, size)
    logits, cache = model.run_with_cache(x)
    assert all(
        cache[name].shape == model.hook_dict[name].shape(cache.layout, 3)
        for name in list(cache)[1:]
    )
    assert close(cache.decompose_resid().sum(0), cache["resid_post", -1])
    assert close(cache.logit_lens()[-1], logits)
    assert cache.logit_lens(per_patch=True).shape == (3, 3, *cache.grid, 5)
    assert close(model.patch_features(x), cache.as_grid("ln_final.hook_out"))
    assert cache.stack_head_results().shape[0] == 4  # it raises unless the heads sum to attn_out
    if model.cfg.pooling in ("attention", "merger"):
        with pytest.raises(vi.NotApplicableError, match="linear"):
            cache.logit_attrs(cache.decompose_resid(), 0)
    else:
        assert close(
            cache.logit_attrs(cache.decompose_resid(), 0, incl_bias=True).sum(0), logits[:, 0]
        )


def test_the_lens_reads_a_patch_as_if_every_token_were_that_patch(model):
    cache = model.run_with_cache(pixels(2, SIZE))[1]
    stream = cache["resid_post", -1]
    everywhere = stream[:, -2:-1].expand_as(stream)
    assert close(cache.logit_lens(per_patch=True)[-1, :, -1, -2], model.unembed(everywhere))


def test_a_silent_head_has_no_result_under_a_norm_inside_attention():
    silence = vi.Ablate("z", heads=0)
    results = encoder("eva02").run_with_cache(pixels(2, SIZE), "result", interventions=silence)[1]
    assert not results["result", 1][:, :, 0].any()
    assert results["result", 1][:, :, 1].all()


def test_short_names_still_mean_the_blocks_points(model):
    for short in ("pattern", "pre", "post", "z", "mlp_out"):
        assert [model.hook_dict[name].block for name in model.points.expand(short)] == [0, 1]


def test_every_intervention_acts_and_shortcuts_do_not_show(model, monkeypatch):
    x, other = pixels(3, SIZE), model.run_with_cache(pixels(3, SIZE, seed=4))[1]
    edits = [
        *(vi.AblatePE(), vi.ScalePE(0.5), vi.PermuteTokens(), vi.MovePositions(flip="vertical")),
        *(vi.Ablate("post", region=vi.Region(rows=0)), vi.Patch("pattern", other, heads=0)),
        *(vi.Resize(TURNED), vi.GaussianBlur(1)),
        vi.ErasePosition.fit(model, IMAGES, layers=0),
        vi.PatchPositionalComponent.fit(model, IMAGES, layers=0),
    ]
    monkeypatch.setattr(blocks, "_CHUNK_VALUES", 2 * 25 * 48)
    with torch.no_grad():
        for edit in edits:
            plain_way = model.run_with_cache(x, lambda name: True, interventions=edit)[0]
            assert close(model(x, interventions=edit), plain_way), edit
            assert not close(plain_way, model(x)), edit


def test_measure_and_sweeps(model):
    metrics = [
        *(vi.SSDC(), vi.EffectiveRank(), vi.CKA(), vi.PositionProbe(), vi.PositionalComponents()),
        *(vi.AttentionDistance(), vi.AttentionEntropy(), vi.AttentionByOffset(), vi.Loss()),
        *(vi.AttentionSinks(), vi.PositionalScore()),
    ]
    conditions = {"intact": [], "no PE": vi.AblatePE()}
    table = vi.measure(model, IMAGES, metrics, conditions, progress=False).table
    x, labels = model.preprocess(IMAGES), torch.from_numpy(IMAGES.labels)
    loss = torch.nn.functional.cross_entropy(model(x, interventions=vi.AblatePE()), labels)
    found = table.query("metric == 'loss' and condition == 'no PE'").value.item()
    assert found == pytest.approx(loss.item(), rel=1e-4)

    def first_logit(logits):
        return logits[:, 0]

    sweep = vi.patching_sweep(model, x[:3], ablate="zero", score=first_logit, progress=False)
    expected = model(x[:3], interventions=vi.Ablate("z", layers=0, heads=1))[:, 0].mean()
    found = sweep.table.query("layer == 0 and head == 1").score.item()
    assert found == pytest.approx(expected.item(), abs=1e-4)


def test_saved_and_in_half_precision(model, tmp_path):
    x = pixels(2, SIZE)
    model.save_pretrained(tmp_path)
    loaded = vi.HookedViT.from_pretrained(tmp_path)
    assert loaded.cfg == model.cfg
    assert torch.equal(loaded(x), model(x))
    for half in (model.accelerated(), loaded.bfloat16()):
        assert relative_error(half(x), model(x)) < 0.1
        assert relative_error(half.run_with_cache(x, lambda name: True)[0], model(x)) < 0.1


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("class_token", [False, True])
def test_the_mask_of_a_layer_is_what_attention_obeys(causal, class_token):
    settings = {"window": 2, "global_layers": [1], "class_token": class_token, "causal": causal}
    model = small_model(pooling="mean", **settings)
    cache = model.run_with_cache(pixels(1, (20, 12)))[1]
    cells = [None] * class_token + [(row, column) for row in range(5) for column in range(3)]

    def reads(query, key):
        if query is None or key is None:
            return query is None or not causal
        is_near = all(a // 2 == b // 2 for a, b in zip(query, key, strict=True))
        return is_near and not (causal and key > query)

    mask = model.attention_mask(-1, cache.layout)
    assert mask.tolist() == [[reads(query, key) for key in cells] for query in cells]
    assert torch.equal(cache["attn_scores", 0][0, 1].isfinite(), mask)
    assert (model.attention_mask(1) is None) == (not causal)


def test_windows_are_taken_one_by_one_only_where_nothing_watches(monkeypatch):
    model, x, calls = encoder("qwen", window=3), pixels(2, (16, 32)).requires_grad_(), []
    windowed = blocks.windowed_attention
    monkeypatch.setattr(blocks, "windowed_attention", lambda *a: calls.append(1) or windowed(*a))
    by_mask = model.run_with_hooks(x, [("z", lambda *_: None)])
    assert not calls
    by_window = model(x)
    assert len(calls) == 1
    assert close(by_window, by_mask)
    assert close(*(torch.autograd.grad(out.sum(), x)[0] for out in (by_window, by_mask)))


def test_a_merger_never_guesses_a_grid():
    model = encoder("qwen")
    with pytest.raises(ValueError, match=r"merged patch size 8 does not divide.*16×24"):
        model(pixels(1, (16, 22)))
    with pytest.raises(ValueError, match="merged patch size"):
        model(pixels(1, (12, 16)))
    turned = pixels(2, TURNED)  # as many patches as the native grid
    assert close(model.unembed(model(turned, stop_at_layer=2)), model(turned))
    with pytest.raises(ValueError, match="start_at_layer=2, grid="):
        model.unembed(model(pixels(1, (8, 8)), stop_at_layer=2))


@pytest.mark.parametrize(
    ("schemes", "options", "reason"),
    [
        ("learned", {"scheme": "rope"}, "no scheme 'rope'"),
        (("learned", "sincos"), {"scheme": "learned"}, "apart from sincos"),
        (("rope", "alibi"), {"scheme": "rope", "axis": "row"}, "apart from alibi"),
        (("learned", "rope"), {"scheme": "learned", "layers": 0}, "nothing of learned"),
    ],
)
def test_a_scheme_that_cannot_be_edited_alone_is_refused(schemes, options, reason):
    with pytest.raises(vi.NotApplicableError, match=reason):
        small_model(schemes)(pixels(), interventions=vi.AblatePE(**options))


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 0},
        {"global_layers": [0]},
        {"window": 2, "global_layers": [6]},
        {"merge_size": 2},
        {"d_pool_mlp": 8},
        {"pooling": "attention", "n_pool_heads": 3},
        {"pooling": "merger", "pool_before_norm": True},
    ],
)
def test_settings_that_would_do_nothing_or_cannot_work_are_refused(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        vi.HookedViTConfig(**settings)
