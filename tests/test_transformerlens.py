"""What a user of TransformerLens types either works, or names our way as the manual does."""

from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import pixels, small_model
from vitpe_interp.habits import HABITS

PAGE = (Path(__file__).parent.parent / "docs/transformerlens.md").read_text("utf-8")

# Each expression, and its value or shape. There are 3 images of 13 tokens, 3 layers and 2 heads.
WORKS = {
    "model.W_Q": (3, 2, 32, 16),
    "model.W_K": (3, 2, 32, 16),
    "model.W_V": (3, 2, 32, 16),
    "model.W_O": (3, 2, 16, 32),
    "model.b_Q": (3, 2, 16),
    "model.b_K": (3, 2, 16),
    "model.b_V": (3, 2, 16),
    "model.b_O": (3, 32),
    "model.W_in": (3, 32, 48),
    "model.W_out": (3, 48, 32),
    "model.b_in": (3, 48),
    "model.b_out": (3, 32),
    "model.W_gate": None,
    "model.W_E": (48, 32),
    "model.W_pos": (13, 32),
    "model.W_U": (32, 5),
    "model.b_U": (5,),
    "model.QK": (3, 2, 32, 32),
    "model.OV[1, 0].AB": (32, 32),
    "model.OV.eigenvalues": (3, 2, 16),
    "model.QK.svd()[1]": (3, 2, 16),
    "model.OV.norm()": (3, 2),
    "model.W_pos @ model.QK[0, 1] @ model.W_pos.T": (13, 13),
    "model.W_E @ model.OV @ model.W_U": (3, 2, 48, 5),
    "vi.FactoredMatrix(model.W_V[0, 0], model.W_O[0, 0]).T": (32, 32),
    "model.blocks[0].attn.W_Q": (2, 32, 16),
    "model.blocks[0].attn.b_O": (32,),
    "model.blocks[0].attn.QK": (2, 32, 32),
    "model.blocks[0].mlp.b_in": (48,),
    "model.blocks[0].ln1.w": (32,),
    "model.ln_final.b": (32,),
    "model.ln_final(cache['resid_post', -1])": (3, 13, 32),
    "model.all_composition_scores('K')": (3, 2, 3, 2),
    "model.all_head_labels[3]": "L1H1",
    "model.accumulated_bias(2)": (32,),
    "model.tokens_to_residual_directions(torch.tensor([1, 2]))": (2, 32),
    "model.hook_dict['blocks.1.attn.hook_z'].layer()": 1,
    "model.blocks[1].attn.hook_z.name": "blocks.1.attn.hook_z",
    "model.hook_points()[0].name": "hook_input",
    "model.clear_contexts()": None,
    "model.reset_hooks(including_permanent=True)": None,
    "model(x, stop_at_layer=1)": (3, 13, 32),
    "model(cache['resid_pre', 1], start_at_layer=1)": (3, 5),
    "model.run_with_hooks(x, fwd_hooks=[(utils.get_act_name('z', 0), lambda z, hook: z)])": (3, 5),
    "model.run_with_cache(x[:1], remove_batch_dim=True)[1]['pattern', 0]": (2, 13, 13),
    "model.run_with_cache(x, names_filter='blocks.0.hook_mlp_in')[1]['mlp_in', 0]": (3, 13, 32),
    "model.run_with_cache(x, pos_slice=0, device='cpu')[1]['resid_mid', 0]": (3, 1, 32),
    "model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head, model.cfg.d_mlp": (3, 2, 16, 48),
    "model.cfg.n_ctx": 13,
    "model.cfg.d_vocab_out": 5,
    "model.cfg.act_fn": "gelu",
    "model.cfg.eps": 1e-6,
    "model.cfg.normalization_type": "LN",
    "model.cfg.model_name": "custom",
    "cache['blocks.0.attn.hook_q']": (3, 13, 2, 16),
    "cache['blocks.0.hook_out']": (3, 13, 32),
    "cache['pattern', 0, 'attn']": (3, 2, 13, 13),
    "cache['attn_scores', -1]": (3, 2, 13, 13),
    "cache['post', 0, 'mlp']": (3, 13, 48),
    "cache['mlp_pre', 0]": (3, 13, 48),
    "cache['normalized', 0, 'ln2']": (3, 13, 32),
    "cache['scale']": (3, 13, 1),
    "cache['embed'] + cache['pos_embed']": (3, 13, 32),
    "cache.cache_dict['hook_embed']": (3, 13, 32),
    "'hook_embed' in cache.keys() and cache.has_batch_dim": True,
    "cache.accumulated_resid(layer=-1, incl_mid=True, pos_slice=0)": (7, 3, 32),
    "cache.decompose_resid(layer=-1, mode='mlp')": (5, 3, 13, 32),
    "cache.stack_head_results(layer=-1, pos_slice=0)": (6, 3, 32),
    "cache.stack_neuron_results(layer=2, pos_slice=0)": (96, 3, 32),
    "cache.get_neuron_results(0)": (3, 13, 48, 32),
    "cache.get_full_resid_decomposition(expand_neurons=False)": (12, 3, 13, 32),
    "cache.stack_activation('pattern')": (3, 3, 2, 13, 13),
    "cache.apply_ln_to_stack(cache.decompose_resid(), layer=-1) @ model.W_U": (8, 3, 13, 5),
    "cache.logit_attrs(cache.decompose_resid(), tokens=1, incorrect_tokens=2)": (8, 3),
    "cache.apply_slice_to_batch_dim((1, 3))['z', 0]": (2, 13, 2, 16),
    "cache.apply_slice_to_batch_dim(0)['z', 0]": (13, 2, 16),
    "utils.get_act_name('z', 7)": "blocks.7.attn.hook_z",
    "utils.get_act_name('pre', 2, 'm')": "blocks.2.mlp.hook_pre",
    "utils.get_act_name('resid_pre', 2)": "blocks.2.hook_resid_pre",
    "utils.get_act_name('attn', 2, 'a')": "blocks.2.attn.hook_pattern",
    "utils.get_act_name('q_input', 2)": "blocks.2.hook_q_input",
    "utils.get_act_name('k6')": "blocks.6.attn.hook_k",
    "utils.get_act_name('scale4ln1')": "blocks.4.ln1.hook_scale",
    "utils.get_act_name('normalized')": "ln_final.hook_normalized",
    "utils.get_act_name('embed')": "hook_embed",
    "utils.to_numpy(model.W_Q.bfloat16())": (3, 2, 32, 16),
    "utils.composition_scores(model.OV[0], model.QK)": (2, 3, 2),
}
TRIES = {
    "vi": ["vi.{}"],
    "vi.patching": ["vi.patching.{}"],
    "vi.utils": ["vi.utils.{}"],
    "model": ["model.{}"],
    "model.cfg": ["model.cfg.{}", "setattr(model.cfg, '{}', True)"],
    "cache": ["cache.{}"],
    "hook": ["model.hook_dict['hook_embed'].{}"],
    "keyword": ["model.run_with_cache(x, {}=0)", "model.from_pretrained('cifar10-rope', {}=0)"],
    "point": ["cache['blocks.0.{}']", "model.run_with_hooks(x, [('{}', print)])"],
}
ROWS = [(owner, names, way) for owner, own in HABITS.items() for names, way in own.items()]


@pytest.fixture(scope="module")
def session():
    model, x = small_model().folded(), pixels()
    cache = model.run_with_cache(x)[1]
    return {"vi": vi, "utils": vi.utils, "torch": torch, "model": model, "x": x, "cache": cache}


@pytest.mark.parametrize("expression", WORKS)
def test_it_works(expression, session):
    value = eval(expression, session)
    assert getattr(value, "shape", value) == WORKS[expression]


@pytest.mark.parametrize(("owner", "names", "way"), ROWS, ids=[row[1][:30] for row in ROWS])
def test_it_names_our_way(owner, names, way, session):
    errors = (AttributeError, FrozenInstanceError, KeyError, TypeError, ValueError)
    for name in names.split():
        for expression in TRIES[owner]:
            tried = expression.format(
                "patching.get_act_patch_resid_pre" if name == "patching" else name
            )
            with pytest.raises(errors) as caught:
                eval(tried, session)
            assert way in str(caught.value), tried


def test_the_page_lists_exactly_those():
    def row(owner, names, way):
        spelt = {"keyword": "{}=", "point": '"{}"'}.get(owner, owner + ".{}")
        return f"| {', '.join(f'`{spelt.format(name)}`' for name in names.split())} | {way} |"

    section = PAGE.split("## Names that differ")[1].split("\n## ")[0]
    assert [line for line in section.splitlines() if line.startswith("| `")] == [
        row(*each) for each in ROWS
    ]


def test_the_switches_add_points_to_the_default_cache():
    model, x = small_model(), pixels()
    plain = model.run_with_cache(x)[1]
    for switch in (
        model.set_use_attn_result,
        model.set_use_split_qkv_input,
        model.set_use_hook_mlp_in,
    ):
        switch(True)
    full = model.run_with_cache(x)[1]
    added = {name.rpartition("hook_")[2] for name in full.keys() - plain.keys()}
    assert added == {"result", "q_input", "k_input", "v_input", "mlp_in"}
    plain.compute_head_results()
    torch.testing.assert_close(plain["result", 2], full["result", 2])
    model.set_use_attn_result(False)
    assert ("result", 0) not in model.run_with_cache(x)[1]


def test_a_permanent_hook_outlasts_a_reset():
    model, seen = small_model(), []
    model.add_perma_hook("hook_embed", lambda _, hook: seen.append(hook.name))
    model.reset_hooks()
    model(pixels())
    assert seen == ["hook_embed"]
