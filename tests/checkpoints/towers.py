"""Small vision-language models of transformers and open_clip, with every parameter random."""

import json

import open_clip
import transformers
from open_clip.push_to_hf_hub import save_for_hf

from tests.checkpoints.oracles import randomised

OWN = {"image_size": 16, "patch_size": 4, "width": 32, "head_width": 16, "layers": 2}
_OPEN_CLIP_TEXT = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
VIT = SIZES | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 16}
QWEN = SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 16}
QWEN2_5 = QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}
QWEN3 = QWEN | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]}
TEXT = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}


def built(name, **options):
    cls = getattr(transformers, name)
    return randomised(cls(cls.config_class(**options)))


def whole_model(name, tower, **options):
    vision = VIT | {"model_type": tower, "vision_use_head": False}
    return built(name, vision_config=vision, text_config=TEXT | {"model_type": "llama"}, **options)


def created(folder, vision, preprocessing=None, **options):
    """A random model, saved in `folder`, and its transform."""
    config = {"embed_dim": 6, "vision_cfg": vision, "text_cfg": _OPEN_CLIP_TEXT} | options
    folder.mkdir(exist_ok=True)
    whole = {"model_cfg": config, "preprocess_cfg": preprocessing or {}}
    (folder / "open_clip_config.json").write_text(json.dumps(whole))
    module, _, transform = open_clip.create_model_and_transforms(
        f"local-dir:{folder}", load_weights=False
    )
    save_for_hf(randomised(module), None, config, folder, safe_serialization=True)
    return module, transform
