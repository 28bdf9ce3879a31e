"""Folded models, weights by name, factored matrices, and stacks of neurons."""

import io
import warnings

import einops
import pytest
import torch
from torch import Tensor

import vitpe_interp as vi
from tests.helpers import ENCODERS, SCHEMES, pixels, relative_error, small_model
from vitpe_interp import memory

FAMILIES = ENCODERS | {
    "plain": {},
    "dinov2": {"layer_scale": True, "n_registers": 2, "pooling": "class_and_mean"},
    "clip": {"ln_pre": True, "d_projection": 6, "cosine_head": True},
    "cosine head alone": {"cosine_head": True},
    "pooled first": {"pool_before_norm": True, "pooling": "mean"},
    "attention pooled first": ENCODERS["siglip"] | {"pool_before_norm": True},
    "headless": {"n_classes": 0, "layer_scale": True},
    "no final norm": {"ln_final": False},
}
EVERYTHING = ENCODERS["eva02"] | {"layer_scale": True, "ln_pre": True, "d_projection": 6}


def cache_of(model, **options):
    return model.run_with_cache(pixels(), **options)[1]


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("settings", [*FAMILIES.values(), *({"pos_encoding": s} for s in SCHEMES)])
def test_a_folded_model_computes_the_same_and_its_weights_give_q(settings):
    model, x = small_model(**settings), pixels(size=(16, 8))
    before, stream = model(x), model(x, stop_at_layer=2)
    folded = model.folded()
    out, cache = folded.run_with_cache(x)
    assert torch.equal(model(x), before)
    assert_close(out, before)
    assert_close(cache["resid_pre", 2], stream)
    parts = cache.apply_ln_to_stack(cache.decompose_resid(2), 2)
    assert_close((parts @ folded.W_Q[2, 1]).sum(0) + folded.b_Q[2, 1], cache["q", 2][:, :, 1])


@pytest.mark.parametrize("settings", [EVERYTHING, ENCODERS["aimv2"]])
def test_a_folded_model_saves_and_loads(settings, tmp_path):
    model = small_model(**settings)
    model.folded().save_pretrained(tmp_path)
    loaded = vi.HookedViT.from_pretrained(tmp_path)
    assert_close(loaded(pixels()), model(pixels()))
    with pytest.raises(ValueError, match="final_norm=False"):
        loaded.patch_features(pixels())
    assert_close(model.folded(False).patch_features(pixels()), model.patch_features(pixels()))


def test_folding_keeps_the_precision_and_refuses_modules_of_the_users_own():
    model = small_model(layer_scale=True)
    fast = model.accelerated().folded()
    assert fast.W_Q.dtype == torch.bfloat16
    assert_close(fast(pixels()), model(pixels()), 3e-2)
    model.blocks[0].ln1 = torch.nn.Identity()
    with pytest.raises(ValueError, match=r"blocks\.0\.ln1"):
        model.folded()


def test_every_named_weight_gives_its_activation():
    model, x = small_model(gated_mlp=True, layer_scale=True, d_projection=6).folded(), pixels()
    logits, cache = model.run_with_cache(x)
    patches = einops.rearrange(x, "b c (y h) (x w) -> b (y x) (c h w)", h=4, w=4)
    assert_close(patches @ model.W_E + model.b_E, cache["patch_embed"])
    assert_close(cache["normalized"][:, 0] @ model.W_U + model.b_U, logits)
    first, second = cache["normalized", 1, "ln1"], cache["normalized", 1, "ln2"]
    assert_close(first @ model.W_K[1, 0] + model.b_K[1, 0], cache["k", 1][:, :, 0])
    assert_close(first @ model.W_V[1, 0] + model.b_V[1, 0], cache["v", 1][:, :, 0])
    written = torch.einsum("bthe,hed->btd", cache["z", 1], model.W_O[1]) + model.b_O[1]
    assert_close(written, cache["attn_out", 1])
    assert_close(second @ model.W_gate[1] + model.b_gate[1], cache["pre", 1])
    assert_close(second @ model.W_in[1] + model.b_in[1], cache["pre_linear", 1])
    assert_close(cache["post", 1] @ model.W_out[1] + model.b_out[1], cache["mlp_out", 1])
    q, k = (cache[s, 1][:, :, 0] - b[1, 0] for s, b in (("q", model.b_Q), ("k", model.b_K)))
    assert_close((first @ model.QK[1, 0] @ first.mT).AB, q @ k.mT)
    assert_close(model.OV[1].AB, model.blocks[1].attn.OV.AB)
    assert small_model().W_gate is None


@pytest.mark.parametrize("family", ["headless", "siglip", "clip"])
def test_a_readout_that_is_no_matrix_has_no_unembedding(family):
    model = small_model(**FAMILIES[family])
    assert not hasattr(model, "W_U")
    with pytest.raises(vi.NotApplicableError, match="no W_U"):
        model.W_U.sum()


def test_an_unfolded_model_leads_to_the_folded_one():
    model = small_model()
    cache = cache_of(model)
    parts, final = (cache.decompose_resid(layer, apply_ln=True) for layer in (1, -1))
    for mistake in (
        lambda: parts @ model.W_Q[1, 0],
        lambda: (parts[0] + parts[1] - parts[2]).clone() @ model.W_Q[1, 0],
        lambda: parts.sum(0)[:, 0] @ model.blocks[1].attn.W_K,
        lambda: model.W_V[1, 0].T @ parts[0].transpose(1, 2),
        lambda: parts[0] @ model.blocks[1].attn.OV[0],
        lambda: einops.einsum(parts, model.W_Q[1], "c b t d, h d e -> c b t h e"),
        lambda: cache.stack_head_results(1, apply_ln=True) @ model.W_Q[1, 0],
        lambda: cache.decompose_resid(1, True, apply_ln=True) @ model.blocks[1].mlp.W_in,
        lambda: final @ model.W_U[:, 0],
        lambda: final @ model.head.weight.T,
        lambda: cache.stack_neuron_results(apply_ln=True, project_output_onto=model.W_U),
    ):
        with pytest.raises(ValueError, match=r"model\.folded\(\)"):
            mistake()
    norm = model.blocks[1].ln1
    q = (parts.sum(0) * norm.w + norm.b) @ model.W_Q[1, 0] + model.b_Q[1, 0]
    assert_close(q, cache["q", 1][:, :, 0])
    assert type(parts @ model.W_pos.T) is Tensor
    torch.save(parts, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))) is Tensor
    with pytest.warns(UserWarning, match=r"folded\(\)\.OV"):
        model.OV.norm()
    with warnings.catch_warnings(action="error"):
        model.folded().QK.norm()


def test_a_factored_matrix_behaves_as_its_product():
    torch.manual_seed(0)
    thin = vi.FactoredMatrix(torch.randn(2, 3, 7, 4), torch.randn(3, 4, 7))
    other = vi.FactoredMatrix(torch.randn(7, 2), torch.randn(2, 5))
    whole, matrix, vector = thin.AB, torch.randn(7, 7), torch.randn(7)
    U, S, V = thin.svd()
    assert_close(U @ S.diag_embed() @ V.mT, whole)
    assert_close(thin.S, torch.linalg.svdvals(whole)[..., :4])
    assert_close(thin.norm(), torch.linalg.matrix_norm(whole))
    largest = torch.linalg.eigvals(whole).abs().sort().values[..., 3:]
    assert_close(thin.eigenvalues.abs().sort().values, largest, 1e-4)
    for found, expected in [
        ((thin @ other).AB, whole @ other.AB),
        ((other.T @ thin).AB, other.AB.T @ whole),
        ((matrix @ thin @ matrix).AB, matrix @ whole @ matrix),
        (thin @ vector, whole @ vector),
        (vector @ thin, vector @ whole),
        ((2 * thin).T.AB, 2 * whole.mT),
        (thin.make_even().AB, whole),
        (thin.get_corner(2), whole[:2, :2, :2, :2]),
        (thin[1, -1].AB, whole[1, -1]),
        (thin[:, None, [0, 2]].AB, whole[:, None, [0, 2]]),
        (thin[..., -1, 2:5].AB, whole[..., -1:, 2:5]),
        (thin[0, 0, [1, 3]].AB, whole[0, 0, [1, 3]]),
    ]:
        assert_close(found, expected)
    assert len(list(thin)) == 2
    with pytest.raises(ValueError, match="not square"):
        other.eigenvalues.sum()


@pytest.mark.parametrize("mode", "QKV")
def test_composition_scores_follow_their_formula_whether_or_not_the_model_is_folded(mode):
    model = small_model(**EVERYTHING)
    folded, scores = model.folded(), model.all_composition_scores(mode)
    writes = folded.OV[0, 1].AB - folded.OV[0, 1].AB.mean(-1, keepdim=True)
    reads = {"Q": folded.QK, "K": folded.QK.T, "V": folded.OV}[mode][2, 0].AB
    reads = reads - reads.mean(-1, keepdim=True) if mode == "V" else reads
    assert_close(scores[0, 1, 2, 0], (writes @ reads).norm() / writes.norm() / reads.norm())
    assert_close(folded.all_composition_scores(mode), scores)
    assert scores.sum((1, 3)).bool().equal(torch.ones(3, 3).triu(1).bool())


def test_a_head_that_reads_only_what_another_writes_composes_with_that_one():
    model = small_model(n_heads=4).folded()
    with torch.no_grad():
        model.blocks[2].attn.W_K[3] = model.blocks[0].attn.W_O[1].T
    scores = model.all_composition_scores("K")
    assert model.all_head_labels[scores[:, :, 2, 3].argmax()] == "L0H1"
    paired = vi.utils.composition_scores(model.OV[0], model.QK[2].T, broadcast_dims=False)
    assert_close(paired, vi.utils.composition_scores(model.OV[0], model.QK[2].T).diagonal())


@pytest.mark.parametrize("settings", [EVERYTHING, ENCODERS["aimv2"], {"pos_encoding": "manifold"}])
@pytest.mark.parametrize(("layer", "mlp_input"), [(0, False), (1, True), (None, False)])
def test_heads_neurons_and_biases_sum_to_the_stream(settings, layer, mlp_input):
    cache = cache_of(small_model(**settings))
    stream = cache.accumulated_resid(layer, mlp_input=mlp_input, apply_ln=True)[-1]
    for expand in (True, False):
        stack, labels = cache.get_full_resid_decomposition(
            layer, mlp_input, expand, True, None, True
        )
        assert len(stack) == len(labels)
        assert_close(stack.sum(0), stream)


def test_a_neuron_writes_what_its_ablation_takes_away():
    model = small_model(layer_scale=True)
    cache, without = (
        cache_of(model),
        cache_of(model, interventions=vi.Ablate("post", layers=1, units=7)),
    )
    lost = cache["mlp_out", 1] - without["mlp_out", 1]
    stack, labels = cache.get_full_resid_decomposition(return_labels=True)
    assert_close(stack[labels.index("L1N7")], lost)
    assert_close(stack[-1, 0, 0], model.accumulated_bias(3))
    assert_close(cache.get_neuron_results(1)[:, :, 7], lost)
    assert_close(cache.get_neuron_results(1, 7, 0, torch.ones(32)), lost[:, 0].sum(-1), 1e-4)
    stack, labels = cache.stack_neuron_results(2, 0, [3, 7], True, incl_remainder=True)
    assert labels == ["L0N3", "L0N7", "L1N3", "L1N7", "remainder"]
    assert_close(stack[3], lost[:, 0])
    assert_close(stack.sum(0), cache["resid_pre", 2][:, 0])


def test_the_direction_of_a_class_gives_each_neurons_share_of_its_logit():
    model = small_model(**EVERYTHING)
    cache, direction = cache_of(model), model.tokens_to_residual_directions(3)
    expected = cache.logit_attrs(cache.stack_neuron_results(pos_slice=0), 3, pos_slice=0)
    found = cache.stack_neuron_results(pos_slice=0, apply_ln=True, project_output_onto=direction)
    assert_close(found, expected)
    biases = cache.get_full_resid_decomposition(1, True)[-1, 0, 0] - model.ln_pre.b
    assert_close(model.accumulated_bias(1, mlp_input=True), biases)


def test_stacks_of_neurons_refuse_an_edited_output_and_what_cannot_fit(monkeypatch):
    cache = cache_of(small_model(), interventions=vi.Ablate("mlp_out", layers=0))
    for method in (cache.stack_neuron_results, cache.get_full_resid_decomposition):
        with pytest.raises(ValueError, match="incl_remainder=True"):
            method()
        assert_close(method(incl_remainder=True).sum(0), cache["resid_post", -1])
    assert len(cache_of(small_model().accelerated()).get_full_resid_decomposition()) == 153
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 50_000)
    with pytest.raises(MemoryError, match="project_output_onto"):
        cache.stack_neuron_results(incl_remainder=True)


def test_the_direction_of_a_logit_difference_still_lacks_the_gain():
    model = small_model()
    stack = model.run_with_cache(pixels())[1].decompose_resid(apply_ln=True)
    direction = model.W_U[:, 0] - model.W_U[:, 1]
    direction /= 2  # it is the user's own, and no read-only copy
    for product in (
        lambda: stack @ direction,
        lambda: stack * direction,
        lambda: stack @ model.W_U[:, [0, 1]],
    ):
        with pytest.raises(ValueError, match="would be wrong"):
            product()
