"""Matching the classes of a data set to a model's logits."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from vitpe_interp.data.classes import are_numerals
from vitpe_interp.data.images import Images
from vitpe_interp.data.sources import Indices
from vitpe_interp.errors import NotApplicableError

_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_GIVE_LOGITS = "give each image's logit with labels= (--labels, a table of files and logits)."
_RENAME = (
    f"Name them as in the model's class_names or, for ImageNet, by WordNet id. Or {_GIVE_LOGITS}"
)
_NUMBERED = (
    "The classes are known only by numbers, which may count folders or a data set's own classes. "
    'If they are logit indices, load the images with labels="index" (--labels index). '
    "If not, name them, in the folders or with classes=."
)


def match_classes(images: Images, class_names: Sequence[str] | None, n_classes: int) -> Indices:
    """The logit that stands for each label value, found by WordNet id or by name.

    Example:
        >>> targets = match_classes(images, cfg.class_names, cfg.n_classes)[images.labels]

    Returns:
        An index for each label value; -1 for a class that has neither a match nor an image.

    Raises:
        NotApplicableError: If any image's class has no match or more than one.
    """
    if not n_classes:
        raise NotApplicableError("The model has no classification head.")
    if images.labels is None:
        if not images.labelled.any():
            raise NotApplicableError(f"The images of {images.description} have no labels.")
        raise NotApplicableError(
            f"{(~images.labelled).sum():,} of the {len(images):,} images have no label. "
            "Label or remove them. In Python, images[images.labelled] keeps the others."
        )
    if images.classes is None:
        if (highest := images.labels.max(initial=0)) >= n_classes:
            raise NotApplicableError(
                f"The labels go up to {highest}, and the model has {n_classes} classes."
            )
        if class_names and are_numerals(class_names) and (name := _misplaced(class_names)):
            raise NotApplicableError(
                f"The labels are numbers, and the model calls logit {class_names.index(name)} "
                f"{name!r}, so they could be logits or names. Put the images in folders named as "
                "the model's classes, or pass its class_names as classes= if they are logits."
            )
        return np.arange(n_classes)
    numbered = are_numerals(images.classes)
    if class_names is None:
        raise NotApplicableError(
            "The images' classes have names and the model's have none, so they cannot be matched. "
            + (_NUMBERED if numbered else f"Give the model class_names, or {_GIVE_LOGITS}")
        )
    if images.classes == tuple(class_names):
        return np.arange(n_classes)

    candidates = _candidates(images.classes, class_names)
    used = np.unique(images.labels).tolist()
    problems = [
        f"{len(names):,} {problem} ({', '.join(map(repr, names[:5]))}{', ...' * (len(names) > 5)})"
        for problem, names in (
            ("with no match", [images.classes[i] for i in used if not candidates[i]]),
            ("ambiguous", [images.classes[i] for i in used if len(candidates[i]) > 1]),
        )
        if names
    ]
    if problems:
        raise NotApplicableError(
            f"The images' {len(used):,} classes do not all match one of the model's "
            f"{n_classes:,}: {' and '.join(problems)}. {_NUMBERED if numbered else _RENAME}"
        )
    return np.array([min(found) if len(found) == 1 else -1 for found in candidates], dtype=np.int64)


def _misplaced(numerals: Sequence[str]) -> str | None:
    return next((name for logit, name in enumerate(numerals) if int(name) != logit), None)


def _synonyms(name: str) -> set[str]:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return {" ".join(re.split(r"[\s_-]+", term)).strip() for term in folded.split(",")} - {""}


def _candidates(classes: Sequence[str], class_names: Sequence[str]) -> list[set[int]]:
    """For each of `classes`, the logits that it could mean."""
    logits: dict[str, set[int]] = defaultdict(set)
    for logit, name in enumerate(class_names):
        for synonym in _synonyms(name):
            logits[synonym].add(logit)
    model_ids = _imagenet_ids(class_names)
    logit_of_id = {wordnet_id: logit for logit, wordnet_id in model_ids.items()}
    image_ids = _imagenet_ids(classes) if model_ids else {}

    candidates = []
    for label, name in enumerate(classes):
        written = _WORDNET_ID.match(name)
        wordnet_id = written[0] if written else image_ids.get(label)
        if wordnet_id in logit_of_id:
            candidates.append({logit_of_id[wordnet_id]})
        else:
            found = [logits[synonym] for synonym in _synonyms(name) if synonym in logits]
            candidates.append(set.intersection(*found) if found else set())
    return candidates


def _imagenet_ids(names: Sequence[str]) -> dict[int, str]:
    """The WordNet id of each index, if `names` are ImageNet-1k's classes in their usual order."""
    if len(names) != 1000:
        return {}
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    ids = {}
    for index, name in enumerate(names):
        wordnet_id = info.index_to_label_name(index)
        known = _synonyms(f"{wordnet_id}, {info.index_to_description(index, detailed=False)}")
        # Some lists tell the two cranes apart as "crane" and "crane2".
        if known & (_synonyms(name) | _synonyms(name.rstrip("0123456789"))):
            ids[index] = wordnet_id
    # Published lists reword a few classes. Those few are matched by name alone.
    return ids if len(ids) >= 950 else {}
