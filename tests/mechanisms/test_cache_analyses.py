import pytest
import torch

import vitpe_interp as vi
from tests.helpers import SCHEMES, pixels, relative_error, small_model

SETTINGS = [
    *({"pos_encoding": scheme} for scheme in SCHEMES),
    {"ln_pre": True},
    {"layer_scale": True, "gated_mlp": True},
    {"ln_final": False},
    {"pooling": "mean", "n_registers": 2},
    {"pooling": "mean", "class_token": False, "pool_before_norm": True},
    {"pooling": "class", "pool_before_norm": True},
    {"pooling": "class_and_mean"},
    {"pooling": "distilled", "distillation_token": True},
]
CLASSES = torch.tensor([4, 0, 2])


def run(*args, interventions=None, names_filter=None, **settings):
    model = small_model(*args, **settings)
    return model.run_with_cache(pixels(), names_filter, interventions=interventions)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_parts_sum_to_the_stream_and_attributions_to_the_logit(settings):
    logits, cache = run(**settings)
    parts = cache.decompose_resid()
    assert relative_error(parts.sum(0), cache["resid_post", -1]) < 1e-5
    assert relative_error(cache.decompose_resid(1).sum(0), cache["resid_pre", 1]) < 1e-5
    before_mlp = cache.decompose_resid(1, mlp_input=True, apply_ln=True)
    assert relative_error(before_mlp.sum(0), cache["normalized", 1, "ln2"]) < 1e-5

    logit = logits[torch.arange(3), CLASSES]
    assert cache.logit_attrs(parts, CLASSES).shape == (len(parts), 3)
    attributions = cache.logit_attrs(parts, CLASSES, incl_bias=True)
    torch.testing.assert_close(attributions.sum(0), logit, atol=1e-4, rtol=0)
    heads = cache.stack_head_results(incl_remainder=True)
    difference = cache.logit_attrs(heads, CLASSES, 1, incl_bias=True).sum(0)
    torch.testing.assert_close(difference, logit - logits[:, 1], atol=1e-4, rtol=0)
    torch.testing.assert_close(cache.logit_lens()[-1], logits, atol=1e-4, rtol=0)


def test_an_attribution_is_what_removing_the_part_costs_at_a_fixed_scale():
    model, x = small_model(pooling="class_and_mean"), pixels()
    logits, cache = model.run_with_cache(x)
    without = model(
        x, interventions=vi.Ablate("mlp_out", layers=2) + vi.Patch("ln_final_scale", cache)
    )
    attribution = cache.logit_attrs(cache.decompose_resid(), 3)[-1]
    torch.testing.assert_close(attribution, (logits - without)[:, 3], atol=1e-5, rtol=0)


def test_labels_follow_transformer_lens():
    _, cache = run("conv", n_layers=2)
    assert cache.decompose_resid(return_labels=True)[1] == [
        *("embed", "pos_embed", "0_attn_out", "0_mlp_out", "0_pos_out", "1_attn_out", "1_mlp_out")
    ]
    only_mlp = cache.decompose_resid(mode="mlp", incl_embeds=False, return_labels=True)
    assert only_mlp[1] == ["0_mlp_out", "1_mlp_out"]
    stack, labels = cache.accumulated_resid(incl_mid=True, return_labels=True)
    assert labels == ["0_pre", "0_mid", "1_pre", "1_mid", "final_post"]
    assert torch.equal(stack[3], cache["resid_mid", 1])
    labels = cache.accumulated_resid(1, mlp_input=True, return_labels=True)[1]
    assert labels == ["0_pre", "1_pre", "1_mid"]
    assert cache.stack_head_results(1, return_labels=True)[1] == ["L0H0", "L0H1"]
    assert torch.equal(cache.stack_activation("pattern")[1], cache["pattern", 1])
    assert cache.stack_activation("scale", 1, "ln2").shape == (1, 3, 13, 1)


def test_a_head_result_is_what_ablating_the_head_takes_away():
    _, cache = run(layer_scale=True, names_filter="z")
    _, whole = run(layer_scale=True)
    _, ablated = run(layer_scale=True, interventions=vi.Ablate("z", layers=1, heads=1))
    expected = whole["attn_out", 1] - ablated["attn_out", 1]
    results = cache.stack_head_results()
    assert relative_error(results[3], expected) < 1e-5
    assert not results.requires_grad


def test_slices_and_a_removed_batch_axis_give_the_same_numbers():
    model, x = small_model(), pixels()
    cache = model.run_with_cache(x)[1]
    expected = cache.logit_attrs(cache.stack_head_results(), 2)
    class_token = cache.stack_head_results(pos_slice=0)
    assert class_token.shape == (6, 3, 32)
    torch.testing.assert_close(cache.logit_attrs(class_token, 2, pos_slice=0), expected)
    second = cache.logit_attrs(class_token, 2, pos_slice=0, batch_slice=1)
    torch.testing.assert_close(second, expected[:, 1])
    small = model.run_with_cache(x[:1], pos_slice=0, remove_batch_dim=True)[1]
    torch.testing.assert_close(small.logit_attrs(small.stack_head_results(), 2), expected[:, 0])
    single = model.run_with_cache(x[:1], remove_batch_dim=True)[1]
    torch.testing.assert_close(single.logit_lens(2), cache.logit_lens(2)[:, 0])


def test_attribution_refuses_a_stack_without_the_tokens_that_the_head_reads():
    _, cache = run()
    with pytest.raises(ValueError, match="left out tokens"):
        cache.logit_attrs(cache.decompose_resid(pos_slice=-1), 0, pos_slice=-1)
    with pytest.raises(ValueError, match="pos_slice that it was made with"):
        cache.logit_attrs(cache.decompose_resid(pos_slice=0), 0)
    _, cut = small_model(pooling="mean").run_with_cache(pixels(), pos_slice=(0, 5))
    with pytest.raises(ValueError, match="left out tokens"):
        cut.logit_attrs(cut.decompose_resid(), 0)


@pytest.mark.parametrize("point", ["resid_pre", "resid_mid", "resid_post"])
def test_an_edited_stream_is_not_silent(point):
    _, cache = run(interventions=vi.Ablate(point, layers=1, region=vi.Region(0, 0)))
    with pytest.raises(ValueError, match="incl_remainder"):
        cache.decompose_resid()
    parts, labels = cache.decompose_resid(incl_remainder=True, return_labels=True)
    assert labels[-1] == "remainder"
    assert relative_error(parts.sum(0), cache["resid_post", -1]) < 1e-5


def test_edits_after_the_heads_or_inside_the_final_norm_are_not_silent():
    _, cache = run(interventions=vi.Ablate("attn_out", layers=1))
    parts = cache.decompose_resid()
    assert not parts[4].any()
    with pytest.raises(ValueError, match=r"blocks\.1\.hook_attn_out was edited"):
        cache.stack_head_results()
    _, cache = run(interventions=vi.Ablate("ln_final.hook_normalized"))
    with pytest.raises(ValueError, match="ln_final was edited"):
        cache.logit_attrs(parts, 0)


@pytest.mark.parametrize("halve", [lambda m: m.to(torch.bfloat16), lambda m: m.accelerated()])
def test_rounding_in_half_precision_is_not_taken_for_an_edit(halve):
    logits, cache = halve(small_model(layer_scale=True)).run_with_cache(pixels())
    assert cache.stack_head_results().dtype == torch.float32
    total = cache.logit_attrs(cache.decompose_resid(), 0, incl_bias=True).sum(0)
    torch.testing.assert_close(total, logits[:, 0].float(), atol=0.05, rtol=0)


@pytest.mark.parametrize("pooling", ["class", "class_and_mean"])
def test_the_lens_reads_a_patch_as_if_every_token_were_that_patch(pooling):
    _, cache = run(pooling=pooling)
    lens = cache.logit_lens(per_patch=True)
    assert lens.shape == (4, 3, 3, 4, 5)
    everywhere = cache["resid_pre", 1][:, [1 + 2 * 4 + 1] * 13]
    torch.testing.assert_close(lens[1, :, 2, 1], cache.model(everywhere, start_at_layer=3))
    torch.testing.assert_close(cache.logit_lens(CLASSES, per_patch=True)[:, 2], lens[:, 2, ..., 2])


def test_classes_by_name_and_bad_classes():
    _, cache = run(class_names=("ant", "bee", "cat", "dog", "eel"))
    assert torch.equal(cache.logit_lens("cat"), cache.logit_lens()[..., 2])
    for bad, message in [
        ("cot", "'cat'"),
        (5, "0 to 4"),
        ([1, 2], "each of the 3"),
        (0.5, "whole"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.logit_lens(bad)
    with pytest.raises(vi.NotApplicableError, match="no classification head"):
        run(n_classes=0)[1].logit_lens()
