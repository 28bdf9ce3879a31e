"""A head whose rows are a text tower's embeddings of the classes."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from vitpe_interp.checkpoints.text_towers import checked_prompts, load_text_tower, text_head
from vitpe_interp.model.folding import final_reader
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.linear import CosineHead

_Model = TypeVar("_Model", bound=Hookable)


def with_text_head(
    original: _Model,
    classes: Sequence[str] | None,
    templates: str | Sequence[str],
    text_model: Any,
    tokenizer: Any,
) -> _Model:
    """`HookedViT.with_classes`."""
    cfg = original.cfg
    if cfg.final_norm_folded and final_reader(original) is original.head:
        raise ValueError("The final norm is folded into the old head. Call with_classes first.")
    classes, templates = checked_prompts(classes, templates)
    tower = load_text_tower(text_model, tokenizer, cfg.provenance)
    names, weight, bias, problem_type = text_head(classes, templates, *tower)
    if (width := cfg.d_projection or original.pool.width) != weight.shape[1]:
        raise ValueError(f"The embeddings of text have width {weight.shape[1]}, not {width}.")
    model = copy.deepcopy(original)
    with torch.device("meta"):  # so that no weight is drawn
        model.head = CosineHead(width, len(names))
    model.head.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    model.head.to(model.device, model.dtype)
    model.cfg = replace(
        cfg,
        n_classes=len(names),
        class_names=names,
        cosine_head=True,
        problem_type=problem_type,
        provenance={**cfg.provenance, "templates": templates},
    )
    return model
