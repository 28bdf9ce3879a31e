"""Each family of encoders beside the library that it comes from."""

from functools import partial

import einops
import torch

import vitpe_interp as vi
from benchmarks.caching import speeds
from benchmarks.timing import duration, floor, header, race, row

# Deep towers keep their released widths and their share of global layers, and lose depth.
_QWEN2_5 = {"hidden_size": 1280, "depth": 8, "fullatt_block_indexes": [7]}
_QWEN3 = {"hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048, "depth": 8}


def _transformers(name, **options):
    import transformers

    cls = getattr(transformers, name)
    return cls._from_config(cls.config_class(**options), attn_implementation="sdpa")


def _timm(name):
    import timm

    return timm.create_model(name)


def _open_clip():
    import open_clip

    return open_clip.create_model("ViT-B-16").visual


def _torchvision():
    from torchvision.models import vit_b_16

    return vit_b_16()


def _qwen2_5():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    cls = qwen.Qwen2_5_VisionTransformerPretrainedModel
    return cls._from_config(cls.config_class(**_QWEN2_5), attn_implementation="sdpa")


FAMILIES = {
    "SigLIP B/16": partial(_transformers, "SiglipVisionModel"),
    "SigLIP B/16, timm": partial(_timm, "vit_base_patch16_siglip_224"),
    "MAE B/16": partial(_transformers, "ViTMAEModel", mask_ratio=0.0),
    "I-JEPA B/16": partial(_transformers, "IJepaModel"),
    "torchvision B/16": _torchvision,
    "open_clip B/16": _open_clip,
    "EVA-02 B/14": partial(_timm, "eva02_base_patch14_224"),
    "Perception Encoder B/16": partial(_timm, "vit_pe_core_base_patch16_224"),
    "AIMv2 L/14, 8 layers": partial(_transformers, "Aimv2VisionModel", num_hidden_layers=8),
    "Pixtral, 8 layers": partial(_transformers, "PixtralVisionModel", num_hidden_layers=8),
    "Qwen2.5-VL, 8 layers": _qwen2_5,
    "Qwen3-VL, 8 layers": partial(
        _transformers, "Qwen3VLVisionModel", **_QWEN3, deepstack_visual_indexes=[]
    ),
}


def _their_inputs(cfg, x):
    """Qwen takes flat patches of two frames. Its processor makes them, so that is not timed."""
    if cfg.pooling != "merger":
        return (x,)
    pattern = "b c (y i h) (x j w) -> (b y x i j) (c frame h w)"
    patches = einops.repeat(x, pattern, i=2, j=2, h=cfg.patch_size, w=cfg.patch_size, frame=2)
    return patches, torch.tensor([[1, *cfg.grid]] * len(x), device=x.device)


@torch.no_grad()
def family_passes(images, device):
    """An unhooked pass of each family in fp32, on random weights, beside its own library."""
    header("Family", "Pixels", "Batch", "Time", "Its library", "Ratio")
    for title, build in FAMILIES.items():
        theirs = build().eval().to(device)
        ours = vi.HookedViT.from_model(theirs)
        height, width = ours.cfg.image_size
        for batch in (1, 8 if height < 400 else 2):
            x = torch.randn(batch, 3, height, width, device=device)
            both = {
                "ours": partial(ours, x),
                "theirs": partial(theirs, *_their_inputs(ours.cfg, x)),
            }
            mine, other = race(both, min_rounds=4).values()
            row(title, height, batch, duration(mine), duration(other), f"{other / mine:.2f}×")


def _nnsight_streams(model, x, blocks, **options):
    streams = []
    with model.trace(x, **options):
        for block in blocks:
            streams.append(block.input)
    return streams


@torch.no_grad()
def family_caches(images, device):
    """SigLIP and MAE caching 12 streams at batch 16 on the CPU, beside nnsight."""
    import transformers
    from nnsight import NNsight

    in_order = {"noise": torch.arange(196.0).expand(16, -1)}
    cases = {
        "SigLIP": ("google/siglip-base-patch16-224", transformers.SiglipVisionModel, {}, {}),
        "MAE": ("facebook/vit-mae-base", transformers.ViTMAEModel, {"mask_ratio": 0.0}, in_order),
    }
    header("12 streams, batch 16", "img/s", "Peers in fp32, img/s", "Against the faster")
    for title, (name, cls, settings, options) in cases.items():
        model = vi.HookedViT.from_pretrained(name)
        peer = NNsight(cls.from_pretrained(name, attn_implementation="sdpa", **settings).eval())
        x = model.preprocess(images.sample(16))
        blocks = peer.encoder.layers if hasattr(peer, "encoder") else peer.layers
        theirs = {"nnsight": partial(_nnsight_streams, peer, x, blocks, **options)}
        ours = partial(model.run_with_cache, x, "resid_pre")
        torch.testing.assert_close(
            ours()[1]["resid_pre", -1], theirs["nnsight"]()[-1], atol=1e-2, rtol=1e-3
        )
        speeds(f"{title}, fp32", 16, ours, theirs, rounds=8)
        speeds(
            f"{title}, fast path",
            16,
            partial(model.accelerated().run_with_cache, x, "resid_pre"),
            theirs,
        )
        rate = 1 / floor(partial(model.run_with_cache, x[:1], "resid_pre"))
        row(f"{title}, matrix products alone", f"{rate:.1f}", "", "")
