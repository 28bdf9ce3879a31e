"""Names from TransformerLens that differ here, each with our way. The manual lists them all."""

_PIXELS = "A model reads pixels: `model.preprocess(images)` makes them."
_TOKEN_NAMES = (
    "Tokens are patches. `cache.layout` says which is which, and `cache.as_grid` lays them out."
)
_CLASSES = "The outputs are classes, named in `model.cfg.class_names`."
_FOLD = "`model.folded()` gives a copy with the norms' gains and LayerScale folded in."
_UNCENTRED = (
    "The stream stays the source library's. `model.folded()` centres the weights that read it."
)
_CACHE = "`model.run_with_cache(x, names_filter, incl_bwd=...)` returns a cache of that call."
_SWEEP = "`vi.patching_sweep` patches every layer, head or token, and `vi.Patch` patches one."
_ON_REQUEST = (
    "Name the point in a filter or hook, or call `model.set_use_attn_result(True)` and the like."
)
_HEAD_INPUTS = "Hook `hook_q_input`, `hook_k_input` and `hook_v_input` with one function."
_LOSS = "A call returns logits, as (batch, class). `vi.Loss` measures the loss on labelled images."
_HOOKS = "Hooks belong to the model: `model.add_hook(name, fn)` and `model.reset_hooks()`."
_POINTS = "`model.hook_dict[name]` is a point, and `model.get_submodule(path)` a module."
_CIRCUITS = (
    "`vi.PositionalScore` and `vi.QKShares` find heads, and `cache.decompose_qk` explains one."
)

# By what the name is looked up on. Names that share their advice are separated by spaces.
HABITS: dict[str, dict[str, str]] = {
    "vi": {
        "HookedTransformer TransformerBridge HookedRootModule": "The model is `vi.HookedViT`.",
        "HookedTransformerConfig TransformerBridgeConfig": "Its config is `vi.HookedViTConfig`.",
        "patching": _SWEEP,
        "head_detector": _CIRCUITS,
        "SVDInterpreter": "`model.folded().OV[layer, head].svd()` gives a head's directions.",
        "evals": "`vi.measure(model, images, vi.Accuracy())` scores a model.",
    },
    "vi.patching": {
        "generic_activation_patch get_act_patch_resid_pre get_act_patch_attn_out "
        "get_act_patch_mlp_out get_act_patch_block_every get_act_patch_attn_head_out_all_pos "
        "get_act_patch_attn_head_all_pos_every": _SWEEP,
    },
    "vi.utils": {
        "test_prompt": "`model(x).topk(5)` gives the best classes. " + _CLASSES,
        "Slice": "`pos_slice=` takes an index, a list, a slice or (start, stop).",
        "get_device": "Pass `device=` to `from_pretrained`. The default is the CPU.",
    },
    "model": {
        "to_tokens tokenizer generate": _PIXELS,
        "to_str_tokens get_token_position": _TOKEN_NAMES,
        "to_string to_single_token": _CLASSES,
        "loss_fn": _LOSS,
        "enable_compatibility_mode process_weights process_weights_ fold_layer_norm": _FOLD,
        "add_caching_hooks get_caching_hooks cache_all cache_some": _CACHE,
        "remove_all_hook_fns": _HOOKS,
        "mod_dict get_hook_point": _POINTS,
        "set_use_attn_in": _HEAD_INPUTS,
        "embed pos_embed W_E_pos": (
            "The weights are `model.W_E` and `model.W_pos`, and the activations `cache['embed']` "
            "and `cache['pos_embed']`."
        ),
    },
    "model.cfg": {
        "device dtype": "They are `model.device` and `model.dtype`.",
        "d_vocab": _CLASSES,
        "n_params": "It is `sum(p.numel() for p in model.parameters())`.",
        "positional_embedding_type": "`model.cfg.schemes` names the position schemes.",
        "use_attn_result use_split_qkv_input use_hook_mlp_in": _ON_REQUEST,
    },
    "cache": {
        "toggle_autodiff": "A cache keeps no graph. `torch.set_grad_enabled` sets the mode.",
    },
    "hook": {"add_hook add_perma_hook remove_hooks": _HOOKS},
    "keyword": {
        "fold_ln fold_value_biases": _FOLD,
        "center_writing_weights center_unembed": _UNCENTRED,
        "return_type loss_per_token": _LOSS,
        "prepend_bos": "The model adds its own class token and registers.",
        "attention_mask": "A hook at `attn_scores` can hide keys, with -inf.",
        "reset_hooks_end clear_contexts": (
            "A call's hooks end with it, and its backward hooks stay with the output's graph. "
            "`with model.hooks(...)` keeps hooks for several calls."
        ),
        "return_cache_object": "The cache is a mapping, and `dict(cache)` a plain one.",
    },
    "point": {
        "hook_tokens": "The input is `hook_input`, which holds pixels.",
        "hook_attn_in attn_in": _HEAD_INPUTS,
        "embed.hook_out pos_embed.hook_out": "They are `hook_embed` and `hook_pos_embed`.",
        "attn.hook_in mlp.hook_in": "They are `ln1.hook_out` and `ln2.hook_out`.",
        "attn.hook_out mlp.hook_out": "They are `hook_attn_out` and `hook_mlp_out`.",
        "attn.q.hook_out attn.k.hook_out attn.v.hook_out attn.o.hook_in": (
            "They are `attn.hook_q`, `attn.hook_k`, `attn.hook_v` and `attn.hook_z`."
        ),
        "unembed.hook_in unembed.hook_out": "The head reads `ln_final.hook_out`, pooled.",
    },
}


def advice(owner: str, name: str) -> str:
    """A sentence to add to the error for an unknown name: our way, if TransformerLens has it."""
    ways = (way for names, way in HABITS[owner].items() if name in names.split())
    return "".join(f" That name is TransformerLens's. {way}" for way in ways)


def no_attribute(owner: str, name: str) -> AttributeError:
    """The error for `owner.name`."""
    return AttributeError(f"{owner} has no attribute {name!r}.{advice(owner, name)}")
