import gc
import weakref

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import pixels, small_model

X = pixels()


@pytest.fixture(scope="module")
def model():
    return small_model(n_registers=2)


@pytest.fixture(scope="module")
def cache(model):
    return model.run_with_cache(X)[1]


@pytest.mark.parametrize(
    ("key", "name"),
    [
        (("resid_pre", 0), "blocks.0.hook_resid_pre"),
        (("pattern", -1), "blocks.2.attn.hook_pattern"),
        (("attn", 1), "blocks.1.attn.hook_pattern"),
        (("q", 1), "blocks.1.attn.hook_q"),
        (("post", 1), "blocks.1.mlp.hook_post"),
        (("pre", 1, "mlp"), "blocks.1.mlp.hook_pre"),
        (("scale", 1, "ln2"), "blocks.1.ln2.hook_scale"),
        (("ln1_out", 1), "blocks.1.ln1.hook_out"),
        (("attn_out", 1), "blocks.1.hook_attn_out"),
        ("normalized", "ln_final.hook_normalized"),
        ("pos_embed", "hook_pos_embed"),
        ("blocks.1.hook_in", "blocks.1.hook_resid_pre"),
        ("blocks.1.hook_out", "blocks.1.hook_resid_post"),
    ],
)
def test_short_keys(cache, key, name):
    assert key in cache
    assert cache[key] is cache.tensors[name]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (("patern", 0), "Did you mean 'pattern'"),
        (("q", 3), "no layer 3"),
        (("q", -4), "no layer -4"),
        ("q", "several layers"),
        (("scale", 0), "'ln1_scale' or 'ln2_scale'"),
        (("scale", 0, "ln3"), "ln3"),
        (("q", 0, "mlp"), "mlp"),
        (("result", 0), "was not cached"),
        (("q_grad", 0), "incl_bwd"),
    ],
)
def test_a_missing_key_says_why(cache, key, message):
    assert key not in cache
    with pytest.raises(KeyError, match=message):
        cache[key]


def test_string_list_and_function_filters_agree(model):
    names = [f"blocks.{layer}.attn.hook_result" for layer in range(3)]
    for names_filter in ("result", names, tuple(names), lambda name: name.endswith("result")):
        assert list(model.run_with_cache(X, names_filter)[1]) == names
    for names_filter in ("blocks.1.hook_in", lambda name: name == "blocks.1.hook_in"):
        assert list(model.run_with_cache(X, names_filter)[1]) == ["blocks.1.hook_resid_pre"]


def test_a_function_takes_an_alias_only_if_it_asks_for_it(model):
    names = ["blocks.0.attn.hook_z", "blocks.0.hook_out"]
    listed, asked = (model.run_with_cache(X, f)[1] for f in (names, lambda name: name in names))
    assert list(asked) == list(listed)
    assert ("resid_pre", 0) not in model.run_with_cache(X, lambda name: "resid" not in name)[1]


def test_the_default_cache_is_everything_but_the_points_on_request(model, cache):
    left_out = {name.rpartition("hook_")[2] for name in set(model.hook_dict) - set(cache)}
    assert left_out == {"result", "q_input", "k_input", "v_input", "mlp_in"}


def test_no_graph_is_kept(model):
    for incl_bwd in (False, True):
        out, cache = model.run_with_cache(X.clone().requires_grad_(), incl_bwd=incl_bwd)
        assert not any(tensor.requires_grad for tensor in (out, *cache.values()))


def test_incl_bwd_differentiates_each_images_top_logit(model):
    x = X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(x).max(-1).values.sum(), x)
    cache = model.run_with_cache(X, "hook_input", incl_bwd=True)[1]
    torch.testing.assert_close(cache["hook_input_grad"], expected)


@pytest.mark.parametrize(
    ("pos_slice", "kept"),
    [(0, [0]), (-1, [14]), ((2, 5), [2, 3, 4]), (slice(13, None), [13, 14]), ([7, 0], [7, 0])],
)
def test_a_sliced_cache_holds_only_the_slice(model, cache, pos_slice, kept):
    sliced = model.run_with_cache(X, pos_slice=pos_slice)[1]
    assert torch.equal(sliced["z", 1], cache["z", 1][:, kept])
    assert torch.equal(sliced["pattern", 1], cache["pattern", 1][:, :, kept])
    patches = [token - 3 for token in kept if token >= 3]
    assert torch.equal(sliced["patch_embed"], cache["patch_embed"][:, patches])
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in sliced.values())
    with pytest.raises(ValueError, match="pos_slice"):
        sliced.as_grid("z", 1)


def test_the_grid_view_drops_registers_and_keeps_rows_and_columns_apart(model, cache):
    x = X.clone()
    x[:, :, 4:8, 12:16] += 1
    changed = model.run_with_cache(x)[1].as_grid("resid_pre", 0) != cache.as_grid("resid_pre", 0)
    assert changed.any(-1).any(0).nonzero().tolist() == [[1, 3]]
    pattern = cache["pattern", 0]
    assert torch.equal(cache.as_grid(("pattern", 0))[:, :, 1, 3, 2, 0], pattern[:, :, 10, 11])
    assert torch.equal(cache.as_grid("pattern", 0, axis="key")[:, :, 0, 2, 0], pattern[:, :, 0, 11])
    assert cache.as_grid("patch_embed").shape == (3, 3, 4, 32)


def test_remove_batch_dim(model):
    cache = model.run_with_cache(X[:1], remove_batch_dim=True)[1]
    assert cache["pattern", 0].shape == (2, 15, 15)
    assert cache.as_grid("z", 0).shape == (3, 4, 2, 16)
    with pytest.raises(ValueError, match="one image, not 3"):
        model.run_with_cache(X, remove_batch_dim=True)


def test_the_cache_can_live_on_another_device(model):
    assert model.run_with_cache(X, device="meta")[1]["q", 0].is_meta
    moved = model.run_with_cache(X)[1].to("meta")
    assert moved["q", 0].is_meta
    assert moved.permutation.is_meta


def test_large_entries_are_copied_faithfully():
    model, x = small_model(), pixels(2, (128, 256))
    seen = []
    hooks = [(("pattern", 0), lambda tensor, hook: seen.append(tensor))]
    assert torch.equal(
        model.run_with_cache(x, ("pattern", 0), fwd_hooks=hooks)[1]["attn", 0], seen[0]
    )


def test_memory_is_handed_on_only_once_no_view_of_it_is_left():
    model, x = small_model(), pixels(2, (128, 256))

    def pattern(x):
        return model.run_with_cache(x, ("pattern", 0))[1]["pattern", 0]

    row = pattern(x)[1, 0, 5].numpy()
    expected = row.copy()
    for _ in range(3):
        pattern(-x)
    assert (row == expected).all()
    del row
    assert (pattern(x)[1, 0, 5].numpy() == expected).all()


@pytest.mark.parametrize("incl_bwd", [False, True])
def test_a_deleted_cache_is_freed_without_waiting_for_the_collector(model, incl_bwd):
    gc.disable()
    try:
        source = model.run_with_cache(X, incl_bwd=incl_bwd)[1]
        edits = vi.Patch("z", source) + vi.GaussianBlur(1)
        cache = model.run_with_cache(X, incl_bwd=incl_bwd, interventions=edits)[1]
        entries = [weakref.ref(each["z", 0]) for each in (source, cache)]
        del source, edits, cache
        assert [entry() for entry in entries] == [None, None]
    finally:
        gc.enable()


def test_weights_have_transformerlens_axis_order(model):
    cache = model.run_with_cache(X, lambda name: True)[1]
    block, normed = model.blocks[1], cache["ln1_out", 1]
    biases = block.attn.qkv.bias.view(3, 2, 16)
    for name, weight, bias in zip("qkv", (model.W_Q, model.W_K, model.W_V), biases, strict=True):
        expected = torch.einsum("btd,hde->bthe", normed, weight[1]) + bias
        torch.testing.assert_close(cache[name, 1], expected)
    results = torch.einsum("bthe,hed->bthd", cache["z", 1], model.W_O[1])
    torch.testing.assert_close(cache["result", 1], results)
    pre = cache["ln2_out", 1] @ model.W_in[1] + block.mlp.up.bias
    torch.testing.assert_close(cache["pre", 1], pre)
    out = cache["post", 1] @ model.W_out[1] + block.mlp.down.bias
    torch.testing.assert_close(cache["mlp_out", 1], out)
    assert torch.equal(cache["pos_embed"][0], model.W_pos)


def test_writing_to_a_learned_w_pos_changes_the_model():
    model = small_model()
    ablated = model(X, interventions=vi.AblatePE())
    model.W_pos.data.zero_()
    assert torch.equal(model(X), ablated)
