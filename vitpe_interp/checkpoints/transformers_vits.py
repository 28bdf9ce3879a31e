"""The families in transformers' format that were trained on images alone."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional as F

from vitpe_interp.checkpoints.layout import Layout, Stored, Weights
from vitpe_interp.checkpoints.transformers_family import Family, Options, Plan, Tensors, classifies
from vitpe_interp.config import HookedViTConfig

_VIT = Layout(
    patch_embed="embeddings.patch_embeddings.projection",
    class_token="embeddings.cls_token",
    distillation_token="embeddings.distillation_token",
    registers="embeddings.register_tokens",
    table="embeddings.position_embeddings",
    block="encoder.layer.{}.",
    ln1="layernorm_before",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    out="attention.output.dense",
    ln2="layernorm_after",
    up=("intermediate.dense",),
    down="output.dense",
    ln_final="layernorm",
    head=("classifier",),
    unused=("embeddings.mask_token", "pooler.dense.*", "decoder.0.*"),
)

_DINOV2 = replace(
    _VIT,
    table_skips_registers=True,
    ln1="norm1",
    ln2="norm2",
    up=("mlp.fc1",),
    down="mlp.fc2",
    gains=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    unused=("embeddings.mask_token",),
)

_DINOV3 = replace(
    _DINOV2,
    patch_embed="embeddings.patch_embeddings",
    block="layer.{}.",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.o_proj",
    up=("mlp.up_proj",),
    down="mlp.down_proj",
    ln_final="norm",
)

_BEIT = replace(
    _VIT,
    gains=("lambda_1", "lambda_2"),
    absent=("*.key.bias",),
    unused=("embeddings.mask_token", "*.relative_position_index", "lm_head.*", "task.layernorm.*"),
)


def _with_qkv_bias(layout: Layout, options: Options) -> Layout:
    absent = () if options["qkv_bias"] else tuple(f"*.{name}.bias" for name in layout.qkv)
    return replace(layout, absent=absent)


def _vit(options: Options, tensors: Tensors) -> Plan:
    return {}, _with_qkv_bias(_VIT, options)


def _mae(options: Options, tensors: Tensors) -> Plan:
    """The encoder, which here sees every patch, in order."""
    return {}, replace(_with_qkv_bias(_VIT, options), unused=("decoder.*",))


def _ijepa(options: Options, tensors: Tensors) -> Plan:
    return {"class_token": False, "pooling": "mean"}, _with_qkv_bias(_VIT, options)


def _deit(options: Options, tensors: Tensors) -> Plan:
    settings: dict[str, Any] = {"distillation_token": True}
    layout = _with_qkv_bias(_VIT, options)
    if "cls_classifier.weight" in tensors or options["architecture"].endswith("WithTeacher"):
        settings["pooling"] = "distilled"
        layout = replace(layout, head=("cls_classifier", "distillation_classifier"))
    return settings, layout


def _dinov2(options: Options, tensors: Tensors) -> Plan:
    layout = _with_qkv_bias(_DINOV2, options)
    hidden = int(options["hidden_size"] * options["mlp_ratio"])
    settings = {
        "d_mlp": hidden,
        "layer_scale": True,
        "pooling": "class_and_mean" if classifies(options, tensors) else "class",
    }
    if options["use_swiglu_ffn"]:
        hidden = (int(hidden * 2 / 3) + 7) // 8 * 8
        settings |= {"d_mlp": hidden, "gated_mlp": True, "activation": "silu"}
        layout = replace(layout, up=("mlp.weights_in",), down="mlp.weights_out")
    return settings, layout


def _with_registers(settings: dict[str, Any], layout: Layout, options: Options) -> Plan:
    count = options["num_register_tokens"]
    unused = layout.unused if count else (*layout.unused, layout.registers)  # stored, but empty
    return settings | {"n_registers": count}, replace(layout, unused=unused)


def _dinov2_with_registers(options: Options, tensors: Tensors) -> Plan:
    settings, layout = _dinov2(options, tensors)
    return _with_registers(settings | {"table_antialias": True}, layout, options)


def _dinov3(options: Options, tensors: Tensors) -> Plan:
    biases = {
        "query_bias": "*.q_proj.bias",
        "key_bias": "*.k_proj.bias",
        "value_bias": "*.v_proj.bias",
        "proj_bias": "*.o_proj.bias",
        "mlp_bias": "*.mlp.*.bias",
    }
    layout = replace(_DINOV3, absent=tuple(key for on, key in biases.items() if not options[on]))
    if options["use_gated_mlp"]:
        layout = replace(layout, up=("mlp.gate_proj", "mlp.up_proj"))
    settings = {
        "pos_encoding": "rope",
        "rope_style": "dinov3",
        "rope_base": options["rope_theta"],
        "table_grid": None,
        "gated_mlp": options["use_gated_mlp"],
        "layer_scale": True,
    }
    return _with_registers(settings, layout, options)


def _beit(options: Options, tensors: Tensors) -> Plan:
    own, shared = (
        options["use_relative_position_bias"],
        options["use_shared_relative_position_bias"],
    )

    def relative_bias(cfg: HookedViTConfig, stored: Stored) -> Weights:
        rows, columns = (2 * side - 1 for side in cfg.stored_grid)
        key = "relative_position_bias.relative_position_bias_table"
        shape = (rows * columns + 3, cfg.n_heads)
        tables = torch.zeros(cfg.n_layers, *shape)
        if shared:
            tables = tables + stored.take(f"encoder.{key}", *shape)
        if own:
            keys = [f"encoder.layer.{i}.attention.attention.{key}" for i in range(cfg.n_layers)]
            tables = tables + torch.stack([stored.take(each, *shape) for each in keys])
        # transformers lays the table out as columns × rows and resizes it to rows × columns. On a
        # square grid that does nothing; on any other it is what the model was trained with.
        image = tables[:, :-3].unflatten(1, (columns, rows)).permute(0, 3, 1, 2)
        image = F.interpolate(image, size=(rows, columns), mode="bilinear")
        return {
            "position.schemes.relative_bias.table": image.permute(0, 2, 3, 1),
            "position.schemes.relative_bias.prefix_table": tables[:, -3:],
        }

    schemes = ["learned"] if options["use_absolute_position_embeddings"] else []
    layout = _BEIT
    if own or shared:
        schemes.append("relative_bias")
        layout = replace(layout, position=relative_bias)
    settings = {
        "pos_encoding": schemes[0] if len(schemes) == 1 else schemes or "none",
        "layer_scale": options["layer_scale_init_value"] > 0,
    }
    if options["use_mean_pooling"]:
        pooler = any(key.startswith(("pooler.", "classifier.")) for key in tensors)
        settings |= {"pooling": "mean", "pool_before_norm": pooler, "ln_final": pooler}
        layout = replace(layout, ln_final="pooler.layernorm")
    return settings, layout


_DINOV2_DEFAULTS = {"layer_norm_eps": 1e-6, "mlp_ratio": 4, "use_swiglu_ffn": False}

VITS = {
    "vit": Family(root="vit.", processor="ViT", defaults={}, plan=_vit),
    "vit_mae": Family(root="vit.", processor="ViT", defaults={}, plan=_mae),
    "ijepa": Family(root="ijepa.", processor="ViT", defaults={}, plan=_ijepa),
    "deit": Family(root="deit.", processor="DeiT", defaults={}, plan=_deit),
    "dinov2": Family(
        root="dinov2.",
        processor="Bit",
        defaults=_DINOV2_DEFAULTS | {"patch_size": 14},
        plan=_dinov2,
    ),
    "dinov2_with_registers": Family(
        root="dinov2_with_registers.",
        processor="Bit",
        defaults=_DINOV2_DEFAULTS | {"num_register_tokens": 4},
        plan=_dinov2_with_registers,
    ),
    "dinov3_vit": Family(
        root="model.",
        processor="DINOv3ViT",
        defaults={
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_attention_heads": 6,
            "layer_norm_eps": 1e-5,
            "rope_theta": 100.0,
            "query_bias": True,
            "key_bias": False,
            "value_bias": True,
            "proj_bias": True,
            "mlp_bias": True,
            "use_gated_mlp": False,
            "num_register_tokens": 0,
        },
        plan=_dinov3,
    ),
    "beit": Family(
        root="beit.",
        processor="Beit",
        defaults={
            "use_absolute_position_embeddings": False,
            "use_relative_position_bias": False,
            "use_shared_relative_position_bias": False,
            "layer_scale_init_value": 0.1,
            "use_mean_pooling": True,
        },
        plan=_beit,
    ),
}
