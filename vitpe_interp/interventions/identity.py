"""Telling whether a model is the one that an edit was fitted to, in any precision."""

import base64
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, final
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.fingerprint import settings_of
from vitpe_interp.vit import HookedViT

# Where each weight is sampled. Golden steps reach all rows and columns, and even ones would not.
_PLACES = [step * (5**0.5 - 1) / 2 % 1 for step in range(64)]
_ROUNDING = 2**-7  # twice that of bfloat16, the coarsest float that a model is kept in
_SMALLEST = 2**-23  # likewise for the numbers of float16 that are nearest to zero

# Settings that change no token: how images arrive, how training went, and what reads the tokens.
_IGNORED = {
    *("image_size", "table_grid", "preprocessing", "why_no_preprocessing"),
    *("provenance", "dropout", "table_init_std"),
    *("n_classes", "class_names", "problem_type", "cosine_head", "d_projection"),
    *("pooling", "n_pool_heads", "d_pool_mlp", "merge_size", "d_merged"),
}


@final
@dataclass(frozen=True, eq=False, repr=False)
class ModelIdentity:
    """A model's architecture and a sample of its weights, without its head.

    A hash would not do, since a model in half precision has other bits and is the same model.

    Attributes:
        source: Where the model came from, for messages.
        settings: The part of its config that shapes the tokens.
        with_pooling: Whether the pooling's weights count, as they do for an edit inside it.
        names: The weights that were sampled.
        samples: Entries from all over each of them.
    """

    source: str
    settings: Mapping[str, Any]
    with_pooling: bool
    names: tuple[str, ...]
    samples: Float[Tensor, "weight sample"]

    @staticmethod
    def of(model: HookedViT, points: Iterable[str]) -> "ModelIdentity":
        """The identity of `model`, for an edit at these points."""
        look_again(model)
        return _identity(model, any(name.startswith("pool.") for name in points))

    def as_json(self) -> dict[str, Any]:
        """Its fields, with the thousands of samples as one string of fp32 in base 64."""
        samples = base64.b64encode(self.samples.numpy().astype("<f4").tobytes()).decode()
        return {**vars(self), "names": list(self.names), "samples": samples}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "ModelIdentity":
        samples = torch.tensor(np.frombuffer(base64.b64decode(stored["samples"]), "<f4"))
        rest = {"names": tuple(stored["names"]), "samples": samples.view(-1, len(_PLACES))}
        return ModelIdentity(**{**stored, **rest})

    def difference(self, model: HookedViT) -> str | None:
        """How `model` differs from this one by more than rounding, if it does."""
        return _difference(self, _identity(model, self.with_pooling))


# Every call of a model checks its edits, so an identity is kept until a weight changes.
_known: WeakKeyDictionary[HookedViT, tuple[object, ModelIdentity]] = WeakKeyDictionary()


def look_again(model: HookedViT) -> None:
    """Drop what is kept of `model`, since a write through `.data` changes no version."""
    _known.pop(model, None)


def _identity(model: HookedViT, with_pooling: bool) -> ModelIdentity:
    state = (model.cfg, with_pooling, _versions(model))
    if (known := _known.get(model)) is None or known[0] != state:
        known = _known[model] = (state, _sampled(model, with_pooling))
    return known[1]


def _versions(model: HookedViT) -> list[object]:
    """Changes when a weight does. One that was made in inference mode does not count its edits."""
    modules: list[Any] = [model]
    for module in modules:  # which grows, and is several times faster than `model.parameters()`
        modules += filter(None, module._modules.values())
    return [
        object() if weight.is_inference() else (weight.data_ptr(), weight._version)
        for module in modules
        for weight in module._parameters.values()
        if weight is not None
    ]


def _sampled(model: HookedViT, with_pooling: bool) -> ModelIdentity:
    skipped = ("head.", "projection.", *(() if with_pooling else ("pool.",)))
    named: list[tuple[str, nn.Parameter]] = sorted(model.named_parameters())
    weights = {name: w for name, w in named if w.numel() and not name.startswith(skipped)}
    samples = [
        weight.detach().flatten()[[int(share * weight.numel()) for share in _PLACES]].float()
        for weight in weights.values()
    ]
    settings = {name: v for name, v in settings_of(model.cfg).items() if name not in _IGNORED}
    return ModelIdentity(
        source=str(model.cfg.provenance.get("source", model)),
        settings=json.loads(json.dumps(settings | {"pos_encoding": model.cfg.schemes})),
        with_pooling=with_pooling,
        names=tuple(weights),
        samples=torch.stack(samples).cpu(),
    )


@lru_cache(maxsize=64)
def _difference(fitted: ModelIdentity, given: ModelIdentity) -> str | None:
    for name in {**fitted.settings, **given.settings}:
        expected, found = (each.settings.get(name, "the default") for each in (fitted, given))
        if found != expected:
            return f"its {name} is {found}, not {expected}"
    if strays := set(fitted.names) ^ set(given.names):
        return f"only one of the two has the weight {min(strays)}"
    sizes = fitted.samples.abs()
    # A weight that was summed from rounded parts errs by their size, and not by its own.
    allowed = _ROUNDING * (sizes + sizes.mean(1, keepdim=True)) + _SMALLEST
    is_same = ((given.samples - fitted.samples).abs() <= allowed).all(1).tolist()
    return None if all(is_same) else f"its weight {fitted.names[is_same.index(False)]} differs"
