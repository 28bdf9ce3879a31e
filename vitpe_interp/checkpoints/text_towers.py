"""A classification head from the text tower of CLIP or SigLIP. It needs transformers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from vitpe_interp.config import ProblemType

_PROMPTS_AT_ONCE = 32
_PROBLEM_TYPES: dict[str, ProblemType] = {
    "clip": "single_label_classification",
    "siglip": "multi_label_classification",  # each of its logits goes through a sigmoid
}


class TextHead(NamedTuple):
    """The map from an image embedding of unit length to the logits of `names`."""

    names: Sequence[str]
    weight: Float[Tensor, "classes width"]
    bias: Float[Tensor, " classes"]
    problem_type: ProblemType


@torch.no_grad()
def text_head(
    classes: Sequence[str] | None, templates: Sequence[str], text_model: Any, tokenizer: Any
) -> TextHead:
    """Each class's weight is the mean direction of its prompts, times the model's logit scale."""
    names, subjects = _imagenet_classes() if classes is None else (classes, classes)
    prompts = [template.replace("{}", s).lower() for s in subjects for template in templates]
    config = text_model.config
    longest = config.text_config.max_position_embeddings
    if too_long := [p for p in prompts if len(tokenizer(p)["input_ids"]) > longest]:
        raise ValueError(f"The text tower takes {longest} tokens, and {too_long[0]!r} has more.")
    # SigLIP reads its last position, and was trained on padding that it attends to.
    padding = "max_length" if config.model_type == "siglip" else "longest"
    embeddings, starts = [], range(0, len(prompts), _PROMPTS_AT_ONCE)
    for start in tqdm(starts, "Embedding the classes", delay=2, leave=False):
        part = prompts[start : start + _PROMPTS_AT_ONCE]
        ids = tokenizer(part, padding=padding, max_length=longest, truncation=True)["input_ids"]
        out = text_model.get_text_features(input_ids=torch.tensor(ids, device=text_model.device))
        embeddings.append(F.normalize(out.pooler_output.float()))
    directions = F.normalize(torch.cat(embeddings).unflatten(0, (len(names), -1)).mean(1))
    bias = directions.new_zeros(len(names)) + getattr(text_model, "logit_bias", 0)
    weight = text_model.logit_scale.float().exp() * directions
    return TextHead(names, weight, bias, _PROBLEM_TYPES[config.model_type])


def checked_prompts(classes: Any, templates: Any) -> tuple[list[str] | None, list[str]]:
    templates = [templates] if isinstance(templates, str) else list(templates)
    if not (templates and all("{}" in template for template in templates)):
        raise ValueError(f"Each template needs {{}} where the class goes. Got {templates!r}.")
    if classes is None:
        return None, templates
    names = [] if isinstance(classes, str) else list(classes)
    if not (names and all(isinstance(name, str) and name.strip() for name in names)):
        raise ValueError(f"classes is a list of names, such as ['cat', 'dog'], not {classes!r}.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The class {twice[0]!r} is named twice.")
    if ids := [name for name in names if re.match(r"n\d{8}", name)]:
        raise ValueError(f"{ids[0]!r} is an id, and no words. with_classes() takes ImageNet's.")
    return names, templates


def load_text_tower(given: Any, tokenizer: Any, provenance: Mapping[str, Any]) -> tuple[Any, Any]:
    """The whole model of transformers and its tokenizer: `given`, or the one that we came from."""
    try:
        from transformers import AutoConfig, AutoModel, AutoTokenizer
    except ImportError as error:
        raise ImportError("with_classes needs transformers: install the `text` extra.") from error
    way_out = "Pass text_model=: the name of the whole CLIP or SigLIP, or that model itself."
    where: dict[str, Any] = {}
    if given is None:
        if "source" not in provenance or provenance.get("live"):
            raise ValueError(f"This model was not loaded from a checkpoint as it is. {way_out}")
        given = provenance["source"].removeprefix("hf-hub:").removeprefix("hf_hub:")
        given = given.rpartition("@")[0] if "commit" in provenance and "@" in given else given
        where = {"revision": provenance.get("commit"), "subfolder": provenance.get("subfolder", "")}
    is_name = isinstance(given, str | PathLike)
    try:
        config = AutoConfig.from_pretrained(given, **where) if is_name else given.config
    except (OSError, ValueError, AttributeError) as error:
        raise ValueError(
            f"transformers finds no text tower in {given!s:.200}. {way_out}"
        ) from error
    if config.model_type not in _PROBLEM_TYPES:
        raise ValueError(f"A {config.model_type!r} has no text tower that we read. {way_out}")
    model = given
    if is_name:
        model, found = AutoModel.from_pretrained(given, output_loading_info=True, **where)
        if found["missing_keys"]:  # which transformers fills with random numbers
            raise ValueError(f"{given} lacks {min(found['missing_keys'])}. {way_out}")
    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(
            given if is_name else config.name_or_path, **where
        )
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # as it is built from no files
            raise ValueError(f"{config.name_or_path} has no tokenizer. Pass tokenizer=.")
    return model, tokenizer


def _imagenet_classes() -> tuple[list[str], list[str]]:
    """ImageNet-1k's class names, and what a prompt calls each: its first synonym."""
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    names = [info.index_to_description(index) for index in range(1000)]
    subjects = [name.partition(",")[0] for name in names]
    for index in [index for index, subject in enumerate(subjects) if subjects.count(subject) > 1]:
        meaning = info.index_to_description(index, detailed=True).partition(": ")[2]
        subjects[index] += f" ({meaning})"  # which tells the two cranes apart
    return names, subjects
