"""What must hold at every hook point of every scheme."""

import copy
from collections import Counter

import pytest
import torch

from tests.helpers import ENCODERS, SCHEMES, pixels, small_model

VARIANTS = {name: {"pos_encoding": name} for name in SCHEMES} | {
    "combined": {"pos_encoding": ("learned", "rope", "relative", "conv", "manifold")},
    "dino": {"layer_scale": True, "gated_mlp": True, "n_registers": 2, "ln_pre": True},
    "pooled": {"pooling": "mean", "pool_before_norm": True, "class_token": False},
    "causal": {"causal": True, "pos_encoding": "none"},
    **ENCODERS,
}


@pytest.fixture(params=VARIANTS)
def model(request):
    with torch.no_grad():
        yield small_model(n_layers=2, **VARIANTS[request.param])


def everything(name):
    return True


def disturb(tensor, hook):
    """An edit in place that no softmax or LayerNorm can cancel."""
    if hook.name == "hook_positions":
        tensor.copy_(tensor.roll(1, 1))
    else:
        tensor += torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))


def test_every_point_fires_once_in_the_listed_order_with_the_listed_axes(model):
    fired = []
    model.run_with_hooks(pixels(), [(everything, lambda t, hook: fired.append((hook, t.shape)))])
    assert [hook.name for hook, _ in fired] == list(model.hook_dict)
    sizes = {"batch": 3, "patch": 12, "head": 2, "d_head": 16, "d_model": 32, "d_mlp": 48}
    sizes |= dict.fromkeys(["token", "query", "key"], 12 + model.cfg.n_prefix)
    sizes |= {"channel": 3, "height": 12, "width": 16, "coordinate": 2, "pair": 8}
    sizes |= {"one": 1, "pooled": 1, "merged": 12, "d_merged": 24}
    for hook, shape in fired:
        assert shape == tuple(sizes[axis] for axis in hook.axes), hook.name


def test_a_point_reads_the_same_alone_as_among_all(model):
    logits, full = model.run_with_cache(pixels(), everything)
    torch.testing.assert_close(logits, model(pixels()), atol=1e-4, rtol=1e-4)
    for name in model.hook_dict:
        alone = model.run_with_cache(pixels(), name)[1]
        assert list(alone) == [name]
        torch.testing.assert_close(alone[name], full[name], atol=1e-4, rtol=1e-4)


def test_an_edit_reaches_the_output_whether_returned_or_in_place(model):
    x = pixels()
    clean = model(x)

    def returning(tensor, hook):
        edited = tensor.clone()
        disturb(edited, hook)
        return edited

    for name in model.hook_dict:
        in_place = model.run_with_hooks(x, [(name, disturb)])
        assert (in_place - clean).abs().max() > 1e-4, name
        assert torch.equal(in_place, model.run_with_hooks(x, [(name, returning)])), name


@pytest.mark.parametrize("batch_size", [1, 3])
def test_an_edit_in_place_reaches_no_weight_input_other_row_or_earlier_entry(model, batch_size):
    x, weights = pixels(batch_size), copy.deepcopy(model.state_dict())
    logits, clean = model.run_with_cache(x, everything)
    names = list(model.hook_dict)
    for index, name in enumerate(names):
        first_row = [(name, lambda tensor, hook: disturb(tensor[:1], hook))]
        out, cache = model.run_with_cache(x, everything, fwd_hooks=first_row)
        torch.testing.assert_close(out[1:], logits[1:], atol=1e-4, rtol=1e-4)
        assert all(torch.equal(cache[earlier], clean[earlier]) for earlier in names[:index]), name
    assert torch.equal(x, pixels(batch_size))
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_cached_tensors_share_memory_with_nothing(model):
    x = pixels(1)
    logits, cache = model.run_with_cache(x, everything)
    tensors = [x, logits, *cache.values(), *(p for p in model.parameters() if p.numel())]
    assert max(Counter(t.untyped_storage().data_ptr() for t in tensors).values()) == 1
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in cache.values())


def test_patching_a_whole_residual_point_gives_the_other_runs_logits(model):
    logits, source = model.run_with_cache(pixels(seed=5))
    for name in (name for name in model.hook_dict if "resid" in name):
        patched = model.run_with_hooks(pixels(), [(name, lambda _, hook: source[hook.name])])
        torch.testing.assert_close(patched, logits, atol=1e-4, rtol=1e-4)


def test_the_stream_is_the_sum_of_what_is_written(model):
    cache = model.run_with_cache(pixels(), everything)[1]
    entering = cache["ln_pre.hook_out"] if model.cfg.ln_pre else cache["embed"] + cache["pos_embed"]
    assert torch.equal(cache["resid_pre", 0], entering)
    for layer, block in enumerate(model.blocks):
        mid = cache["resid_pre", layer] + cache["attn_out", layer]
        assert torch.equal(cache["resid_mid", layer], mid)
        post = mid + cache["mlp_out", layer] + cache.get(("pos_out", layer), 0)
        assert torch.equal(cache["resid_post", layer], post)
        no_heads = block.attn.combine(torch.zeros(2, 16))  # the biases
        heads = cache["result", layer].sum(2) + no_heads
        gain = 1 if block.attn_gain is None else block.attn_gain
        torch.testing.assert_close(cache["attn_out", layer], heads * gain)


def test_a_pass_can_stop_and_start_again_on_any_grid(model):
    x = pixels(size=(20, 8))
    for layer in (0, 1, -1, 2):
        stream = model(x, stop_at_layer=layer)
        resumed = model(stream, start_at_layer=layer, grid=(5, 2))
        torch.testing.assert_close(resumed, model(x), atol=1e-4, rtol=1e-4)


@torch.enable_grad()
def test_an_identity_backward_hook_changes_nothing_and_a_doubling_one_doubles(model):
    def gradient(*bwd_hooks):
        x = pixels().requires_grad_()
        model.run_with_hooks(x, bwd_hooks=bwd_hooks).square().sum().backward()
        return x.grad

    plain = gradient()
    identity = gradient((everything, lambda grad, hook: grad))
    torch.testing.assert_close(identity, plain, atol=1e-3, rtol=1e-3)
    for name in ("hook_input", "hook_embed", "blocks.1.hook_resid_pre"):
        doubled = gradient((name, lambda grad, hook: grad.mul_(2)))
        torch.testing.assert_close(doubled, 2 * plain, atol=1e-4, rtol=1e-4)


def test_cached_gradients_match_finite_differences(model):
    model, x = model.double(), pixels().double()
    cache = model.run_with_cache(x, everything, incl_bwd=lambda out: out[:, 0])[1]
    assert all(parameter.grad is None for parameter in model.parameters())
    for name in set(model.hook_dict) - {"hook_positions"}:  # tables are steps in position
        generator = torch.Generator().manual_seed(0)
        step = 1e-3 * torch.randn(cache[name].shape, generator=generator).to(cache[name])
        up, down = (
            model.run_with_hooks(x, [(name, lambda t, hook, d=d: t + d)])[:, 0].sum()
            for d in (step, -step)
        )
        predicted = (cache[name + "_grad"] * step).sum().item()
        assert predicted == pytest.approx((up - down).item() / 2, rel=0.02, abs=1e-6), name
