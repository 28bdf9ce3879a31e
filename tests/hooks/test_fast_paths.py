"""Every shortcut gives the numbers of the plain computation."""

import copy
import subprocess
import sys
from itertools import product

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import SCHEMES, pixels, relative_error, small_model
from vitpe_interp import matmul
from vitpe_interp.model.call import Call
from vitpe_interp.model.kernels import attention, blocks


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
def test_onednn_gives_the_product_and_its_gradient(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    torch.manual_seed(0)
    x = torch.randn(70, 5, 256).transpose(0, 1)
    inputs = [t.requires_grad_() for t in (x, torch.randn(256, 96).T, torch.randn(96))]
    expected = x.double() @ inputs[1].double().T + inputs[2]
    with torch.no_grad():
        assert relative_error(matmul.linear(*inputs), expected) < 1e-5
    outputs = (matmul.linear(*inputs), expected)
    ours, theirs = (torch.autograd.grad(out.square().sum(), inputs) for out in outputs)
    assert all(relative_error(a, b) < 1e-5 for a, b in zip(ours, theirs, strict=True))


@pytest.fixture
def always_onednn(monkeypatch):
    """Every shortcut that depends on the machine or on a size is taken, however small the work."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch has no oneDNN here")
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    for name in ("_MIN_MULTIPLICATIONS", "_MIN_IN_EACH", "_MIN_IN_BATCH"):
        monkeypatch.setattr(matmul, name, 0)
    for name in ("_FEWEST_PAIRS", "_FEWEST_SCORES"):
        monkeypatch.setattr(attention, name, 0)
    monkeypatch.setattr(blocks, "_CHUNK_VALUES", 2 * 13 * 48)


@torch.no_grad()
@pytest.mark.parametrize("right_batch", [(3, 2), (1, 2), (3, 1), (1, 1), ()])
@pytest.mark.parametrize("sizes", [(5, 7, 4), (1, 7, 4), (5, 1, 4), (5, 7, 1), (1, 1, 1)])
def test_batched_products_in_any_layout(always_onednn, right_batch, sizes):
    n_left, n_right, width = sizes
    left = torch.randn(3, n_left, 2, width).transpose(1, 2)
    right = torch.randn(*right_batch, width, n_right).mT
    for a, b in product((left, left.contiguous()), (right, right.contiguous())):
        torch.testing.assert_close(matmul.products(a, b), (a.double() @ b.double().mT).float())


@torch.no_grad()
@pytest.mark.parametrize("n_at_once", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("bias_batch", [None, (1, 1), (1, 3), (5, 3)])
def test_attention_in_parts_equals_torchs(always_onednn, monkeypatch, n_at_once, bias_batch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", n_at_once * 11 * 11)
    q, k, v = torch.randn(5, 11, 3, 3, 8).permute(2, 0, 3, 1, 4)
    bias = bias_batch and torch.randn(*bias_batch, 11, 11)
    expected = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    torch.testing.assert_close(attention.fused_attention(q, k, v, bias), expected)


@pytest.mark.parametrize("settings", [*({"pos_encoding": s} for s in SCHEMES), {"causal": True}])
def test_onednn_changes_no_activation(always_onednn, settings):
    model, x = small_model(**settings), pixels(5)
    logits, expected = copy.deepcopy(model).double().run_with_cache(x)
    with torch.no_grad():
        assert relative_error(model(x), logits) < 1e-5
    cache = model.run_with_cache(x)[1]
    torch.testing.assert_close(
        cache.tensors, expected.tensors, atol=1e-4, rtol=1e-4, check_dtype=False
    )


@torch.no_grad()
@pytest.mark.parametrize("fast", [False, True])
def test_an_edit_of_the_weights_is_never_missed(always_onednn, fast):
    model, x = small_model(), pixels(7)
    model = model.accelerated() if fast else model
    before = model(x)
    weight = model.blocks[1].mlp.down.weight

    def zero_the_weight(tensor, hook):
        weight.data.zero_()  # which no version counter sees

    during = model.run_with_hooks(x, [(("resid_pre", 1), zero_the_weight)])
    assert relative_error(during, before) > 0.01
    assert torch.equal(during, model(x))
    assert torch.equal(during, copy.deepcopy(model)(x))


@pytest.mark.parametrize("scheme", ["learned", "relative"])
@pytest.mark.parametrize("grad", [False, True])
def test_forward_mode_and_vmap_see_through_the_shortcuts(always_onednn, scheme, grad):
    model, x, direction = small_model(scheme).requires_grad_(False), pixels(5), pixels(5, seed=2)

    def run(x, model=model):  # torch's fused attention has no forward mode
        return model.run_with_hooks(x, [("pattern", lambda *_: None)])

    def stepwise(x):
        return model(x) if scheme == "relative" else run(x)

    exact, step = copy.deepcopy(model).double(), 1e-6 * direction.double()
    expected = (run(x + step, exact) - run(x - step, exact)) / 2e-6
    with torch.set_grad_enabled(grad):
        assert relative_error(torch.func.jvp(stepwise, (x,), (direction,))[1], expected) < 1e-3
        with forward_ad.dual_level():
            out = stepwise(forward_ad.make_dual(x, direction))
            assert relative_error(forward_ad.unpack_dual(out).tangent, expected) < 1e-3
        assert relative_error(torch.vmap(stepwise)(x[:, None])[:, 0], model(x)) < 1e-5


def test_onednn_is_not_taken_where_it_is_no_faster(monkeypatch):
    monkeypatch.setattr(matmul.timeit, "timeit", lambda *args, **kwargs: 1.0)
    assert not matmul.onednn_is_faster.__wrapped__()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_batch_taken_in_chunks_gives_the_same_output(scheme, monkeypatch):
    model, x = small_model(scheme), pixels(7)
    whole, permute = model(x), vi.PermuteTokens()
    hooks = [(("z", 1), lambda z, hook: z.flip(0))]
    expected = model.run_with_cache(x, lambda name: True, interventions=permute, fwd_hooks=hooks)[1]
    monkeypatch.setattr(blocks, "_CHUNK_VALUES", 2 * 13 * 48)
    with torch.no_grad():
        assert relative_error(model(x), whole) < 1e-5
    cache = model.run_with_cache(x, lambda name: True, interventions=permute, fwd_hooks=hooks)[1]
    torch.testing.assert_close(cache.tensors, expected.tensors, atol=1e-4, rtol=1e-4)


def test_reading_stops_after_the_last_point_needed():
    fired = []
    hooks = [("resid_pre", lambda tensor, hook: fired.append(hook.layer()))]
    Call(small_model(), pixels(), {}, hooks).read({"blocks.1.ln1.hook_out": lambda *_: None})
    assert fired == [0, 1]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_takes_fp32_images(scheme, dtype):
    model, x = small_model(scheme, n_layers=1), pixels(size=(16, 8))
    exact = model(x)
    half = model.to(dtype)
    for out in (half(x), half.run_with_cache(x)[0]):
        assert out.dtype == dtype
        assert relative_error(out, exact) < 0.1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_fast_path_is_a_close_copy_with_an_fp32_stream(scheme):
    model, x = small_model(scheme, n_layers=1), pixels()
    exact = model(x, interventions=vi.PermuteTokens())
    out, cache = model.accelerated().run_with_cache(x, interventions=vi.PermuteTokens())
    assert 0 < relative_error(out, exact) < 0.05
    assert (cache["resid_post", 0].dtype, cache["q", 0].dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(model(x, interventions=vi.PermuteTokens()), exact)


def test_compiled_models():
    # In its own process, since the compiler cannot trace the tests' run-time shape checks.
    done = subprocess.run(
        [sys.executable, "-m", "tests.hooks.compiled"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_gradients_of_activations_are_the_same_without_those_of_the_weights(always_onednn):
    model, x = small_model(), pixels()
    expected = copy.deepcopy(model).double().run_with_cache(x, "z", incl_bwd=True)[1]
    cache = model.run_with_cache(x, "z", incl_bwd=True)[1]
    assert relative_error(cache["z_grad", 0], expected["z_grad", 0]) < 1e-5
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
