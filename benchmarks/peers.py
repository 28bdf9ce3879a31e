"""The same checkpoint in the libraries that we compare with: `pip install -e ".[bench]"`."""

from functools import partial

import torch

VIT_B = "google/vit-base-patch16-224"
VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MODELS = {"ViT-Tiny": VIT_TINY, "ViT-B/16": VIT_B}


def load_transformers(name=VIT_B, attention="sdpa"):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name, attn_implementation=attention)
    return model.eval()


def load_timm(name=VIT_TINY, **options):
    import timm

    return timm.create_model(f"hf-hub:{name}", pretrained=True, **options).eval()


def load_transformer_lens(name=VIT_B):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()


def load_nnsight(name=VIT_B, fused=True):
    """The checkpoint's own library under nnsight, for images of any size."""
    from nnsight import NNsight

    if name == VIT_TINY:
        source = load_timm(dynamic_img_size=True)
        for block in source.blocks:
            block.attn.fused_attn = fused
    else:
        source = load_transformers(name, "sdpa" if fused else "eager")
        source.forward = partial(source.forward, interpolate_pos_encoding=True)
    return NNsight(source)


def nnsight_streams(model, x):
    """The input of every block."""
    streams, blocks = [], model.vit.layers if hasattr(model, "vit") else model.blocks
    with model.trace(x):
        for block in blocks:
            streams.append(block.input)
    return streams


def nnsight_everything(model, x):
    """Every module's output. It needs eager attention, whose output includes the pattern."""
    with model.trace(x) as tracer:
        cache = tracer.cache().save()
    return cache  # noqa: RET504  (nnsight runs the block's body by itself, and cannot return)
