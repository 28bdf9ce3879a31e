"""Small models of timm and transformers, and comparisons with them."""

import json

import timm
import torch
import transformers
from timm.models._hub import save_for_hf

from tests.helpers import relative_error

TOLERANCE = 1e-4
NATIVE, WIDE, TALL = (16, 16), (12, 28), (32, 8)  # TALL has as many patches as NATIVE
_RESIZE_ON_REQUEST = ("ViT", "DeiT", "CLIP", "IJepa", "Siglip")


def randomised(module):
    """Every parameter random, since zeros and unit gains hide errors."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            is_gain = parameter.ndim == 1 and not name.endswith("bias")
            parameter.copy_(is_gain + 0.2 * torch.randn(parameter.shape, generator=generator))
    return module.eval()


def transformers_model(name, init=None, **options):
    cls = getattr(transformers, name)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    # An epsilon this large shows in the output, so ignoring it would too.
    vision = sizes | {"image_size": 16, "patch_size": 4, "layer_norm_eps": 1e-2}
    if not name.startswith("Dinov2"):
        vision["intermediate_size"] = 48
    if cls.config_class in (transformers.CLIPConfig, transformers.SiglipConfig):
        text = sizes | {
            "intermediate_size": 8,
            "vocab_size": 8,
            "bos_token_id": 0,
            "eos_token_id": 1,
        }
        config = cls.config_class(vision_config=vision, text_config=text, **options)
    else:
        config = cls.config_class(**vision | options)
    return randomised(cls(config, **init or {}))


def timm_model(name, **options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    arguments = sizes | {"num_classes": 5} | options
    module = randomised(timm.create_model(name, **arguments))
    # Older releases of timm do not remember these, and `save` needs them.
    module.built_with = {
        key: arguments[key] for key in arguments.keys() - {"num_classes", "pretrained_cfg_overlay"}
    }
    return module


def save(module, folder, **options):
    """Write `module` with its own library."""
    if hasattr(module, "save_pretrained"):
        module.save_pretrained(folder, **options)
    else:
        save_for_hf(
            module,
            folder,
            model_args=getattr(module, "built_with", None),
            safe_serialization=True,
            **options,
        )
        if hasattr(module, "patch_embed"):  # a model that takes any size is saved at its usual one
            path, size = folder / "config.json", {"input_size": (3, *module.patch_embed.img_size)}
            edit_json(path, pretrained_cfg=json.loads(path.read_text())["pretrained_cfg"] | size)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def output_of(module, x):
    """What we promise to return for this kind of module."""
    name = type(module).__name__
    if not hasattr(module, "config"):
        return module(x)
    resizes = x.shape[2:] != _native_size(module) and name.startswith(_RESIZE_ON_REQUEST)
    options = {"interpolate_pos_encoding": True} if resizes else {}
    if name.startswith("ViTMAE"):  # unmasked, and sorted noise keeps the patches in order
        module, module.config.mask_ratio = module.base_model, 0.0
        n_patches = x[0, 0].numel() // module.config.patch_size**2
        options["noise"] = torch.arange(n_patches).expand(len(x), -1)
    if name in ("CLIPModel", "SiglipModel"):
        return module.get_image_features(pixel_values=x, **options).pooler_output
    if "Masked" in name:
        module = module.base_model
    out = module(pixel_values=x, **options)
    if "Classification" in name:
        return out.logits
    if name.endswith("WithProjection"):
        return out.image_embeds
    if name.startswith("Beit") and module.config.use_mean_pooling and out.pooler_output is None:
        return out.last_hidden_state[:, 1:].mean(1)
    if name.startswith(("Beit", "CLIP", "Siglip")) and out.pooler_output is not None:
        return out.pooler_output
    if name.startswith(("IJepa", "Siglip")):
        return out.last_hidden_state.mean(1)
    return out.last_hidden_state[:, 0]


def _native_size(module):
    size = getattr(module.config, "vision_config", module.config).image_size
    return (size, size) if isinstance(size, int) else tuple(size)


@torch.no_grad()
def worst_error(model, module, x, output_of=output_of, as_ours=lambda stream: stream):
    """The largest relative error among the output and the stream before and after each block.

    `as_ours` brings the library's streams into our shape and order.
    """
    expected = []
    handles = [
        block.register_forward_hook(
            lambda _, inputs, out: expected.extend(map(as_ours, [inputs[0], out]))
        )
        for block in module.modules()
        if type(block).__name__.endswith(("Layer", "Block")) and type(block).__name__ != "MLPBlock"
    ]
    expected.append(output_of(module, x))
    for handle in handles:
        handle.remove()
    _, cache = model.run_with_cache(x, ["resid_pre", "resid_post"])
    layers = range(model.cfg.n_layers)
    actual = [*(cache[site, i] for i in layers for site in ("resid_pre", "resid_post")), model(x)]
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]
    return torch.tensor(list(map(relative_error, actual, expected))).max().item()
