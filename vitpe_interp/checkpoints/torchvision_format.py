"""Reading torchvision's live ViTs. Its files are bare state dicts, which tell no architecture."""

from typing import Any

from vitpe_interp.checkpoints import live
from vitpe_interp.checkpoints.layout import Layout, Weights, convert, unsupported
from vitpe_interp.config import HookedViTConfig, Preprocessing

_LAYOUT = Layout(
    patch_embed="conv_proj",
    class_token="class_token",
    table="encoder.pos_embedding",
    block="encoder.layers.encoder_layer_{}.",
    ln1="ln_1",
    qkv=("self_attention.in_proj_",),
    out="self_attention.out_proj",
    ln2="ln_2",
    up=("mlp.0",),
    down="mlp.3",
    ln_final="encoder.ln",
    head=("heads.head",),
)

_PARTS = {
    "conv_proj": "Conv2d",
    "encoder": "Encoder",
    "encoder.layers": "Sequential",
    "*.ln*": "LayerNorm",
    "*.dropout": "Dropout Identity",
    "*.self_attention": "MultiheadAttention",
    "*.out_proj": "NonDynamicallyQuantizableLinear Linear",
    "*.mlp": "MLPBlock",
    "*.mlp.[03]": "Linear",
    "*.mlp.1": "GELU ReLU SiLU",
    "*.mlp.[24]": "Dropout Identity",
    "encoder.layers.*": "EncoderBlock",
    "heads": "Sequential Linear Identity",
    "heads.head": "Linear Identity",
}


def from_torchvision(model: Any, given: Any = None) -> tuple[HookedViTConfig, Weights]:
    """Our config and weights. `given` is `preprocessing=`, which may name the classes."""
    if model.representation_size is not None and hasattr(model.heads, "pre_logits"):
        raise unsupported("representation_size", model.representation_size)
    live.require_parts(model, _PARTS)
    blocks = list(model.encoder.layers)
    norms = [model.encoder.ln, *(norm for block in blocks for norm in (block.ln_1, block.ln_2))]
    live.the_same("batch_first", [True, *(block.self_attention.batch_first for block in blocks)])
    head, tensors = getattr(model.heads, "head", model.heads), model.state_dict()
    if head is model.heads:  # one Linear in place of `heads`, as is common in fine-tuning
        tensors = {key.replace("heads.", "heads.head."): value for key, value in tensors.items()}
    n_classes = getattr(head, "out_features", 0)
    names = getattr(given, "meta", {}).get("categories", ())
    cfg = HookedViTConfig(
        image_size=(model.image_size, model.image_size),
        patch_size=live.patch_size(model.conv_proj),
        d_model=model.hidden_dim,
        n_layers=len(blocks),
        n_heads=live.the_same("num_heads", (block.self_attention.num_heads for block in blocks)),
        d_mlp=model.mlp_dim,
        n_classes=n_classes,
        table_align_corners=True,  # as in its `interpolate_embeddings`
        ln_eps=live.the_same("LayerNorm eps", (norm.eps for norm in norms)),
        activation=live.the_same("activation", (live.activation(b.mlp[1]) for b in blocks)),
        class_names=names if n_classes and len(names) == n_classes else None,
        why_no_preprocessing="A torchvision model does not remember its weights' transforms: pass "
        "those weights, such as ViT_B_16_Weights.IMAGENET1K_V1.",
    )
    return cfg, convert(cfg, _LAYOUT, tensors)


def preprocessing(given: Any) -> Preprocessing:
    """That of one of torchvision's weights, or of their `transforms()`."""
    preset = given.transforms() if hasattr(given, "meta") else given
    live.require_kind("As preprocessing, a transform of torchvision", preset, "ImageClassification")
    return Preprocessing(
        resize=preset.resize_size[0],
        crop=preset.crop_size * 2,
        interpolation=preset.interpolation.value,
        mean=preset.mean,
        std=preset.std,
    )
