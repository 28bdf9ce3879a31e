"""Every shortcut gives the numbers of the plain computation."""

import subprocess
import sys

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import SCHEMES, pixels, relative_error, small_model
from vitpe_interp.model import matmul, network
from vitpe_interp.model.call import Call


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


def test_onednn_is_not_taken_where_it_is_no_faster(monkeypatch):
    monkeypatch.setattr(matmul.timeit, "timeit", lambda *args, **kwargs: 1.0)
    assert not matmul.onednn_is_faster.__wrapped__()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_batch_taken_in_chunks_gives_the_same_output(scheme, monkeypatch):
    model, x = small_model(scheme), pixels(7)
    whole, permute = model(x), vi.PermuteTokens()
    hooks = [(("z", 1), lambda z, hook: z.flip(0))]
    expected = model.run_with_cache(x, lambda name: True, interventions=permute, fwd_hooks=hooks)[1]
    monkeypatch.setattr(network, "_CHUNK_VALUES", 2 * 13 * 48)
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
