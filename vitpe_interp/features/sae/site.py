"""The tokens that an autoencoder reads, and the model that they come from."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.hooks.names import READOUT, Points
from vitpe_interp.hooks.point import TOKEN_AXES, HookPoint
from vitpe_interp.token_layout import TokenLayout
from vitpe_interp.vit import HookedViT

Tokens = Literal["patches", "all"] | str

_N_SAMPLED = 4  # entries of each weight matrix
_ROUNDING, _TINY = 0.01, 1e-6  # what a cast to half precision can change of a weight


def site_point(points: Points, site: str, layer: int | None) -> HookPoint:
    """The one point that `site` names in `layer`. It must hold a vector for each token."""
    names = points.sites(site, layer)
    if len(names) > 1:
        raise ValueError(f"An autoencoder reads one layer of {site!r}. Name it, as in layer=2.")
    return points[names[0]]


def token_view(
    x: Tensor, point: HookPoint, layout: TokenLayout, tokens: Tokens
) -> Float[Tensor, "batch token ..."]:
    """A view of the chosen `tokens` in `x`, the activation at `point`, with their axis second."""
    if tokens == "patches":
        return point.patches(x, layout)
    return x.movedim(point.axis(*TOKEN_AXES) or 1, 1)


def origin(model: HookedViT, point: HookPoint) -> dict[str, Any]:
    """Where an autoencoder is fitted. SAELens knows the first two names."""
    return {
        "model_name": model.cfg.provenance.get("source"),
        "hook_name": point.name,
        "model_position": list(model.cfg.schemes),
        "model_weights": _sampled_weights(model, point),
    }


def require_origin(provenance: Mapping[str, Any], model: HookedViT, point: HookPoint) -> None:
    """Raise if `provenance` has an `origin`, and that is another point or another model."""
    if not (fitted := provenance.get("model_weights")):
        return
    advice = "To apply it there all the same, use vi.Splice(sae, site, layer)."
    if (name := provenance.get("hook_name")) != point.name:
        raise ValueError(f"This autoencoder was fitted at {name}, not at {point.name}. {advice}")
    if (schemes := provenance.get("model_position")) != list(model.cfg.schemes):
        raise ValueError(
            f"This autoencoder was fitted on a model with position {schemes}. {advice}"
        )
    for weight, present in _sampled_weights(model, point).items():
        pairs = zip(fitted.get(weight, ()), present, strict=False)
        if any(abs(then - now) > _ROUNDING * abs(then) + _TINY for then, now in pairs):
            source = provenance.get("model_name") or "another model"
            raise ValueError(
                f"This autoencoder was fitted on {source}, whose {weight} differs from this "
                f"model's, so its features would mean something else here. {advice}"
            )


def _sampled_weights(model: HookedViT, point: HookPoint) -> dict[str, list[float]]:
    """A few entries of each matrix up to the block of `point`. A hash would not survive a cast."""
    n_layers = model.cfg.n_layers
    depth = model.points.depth.get(point.name, point.block or 0)
    later = (*READOUT, *(f"blocks.{layer}." for layer in range(depth + 1, n_layers)))
    sampled = {
        name: weight.detach().flatten()[:: weight.numel() // _N_SAMPLED + 1].float()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not name.startswith(later)
    }
    values = iter(torch.cat([*sampled.values()]).tolist())  # so that a GPU is asked only once
    return {name: list(islice(values, len(entries))) for name, entries in sampled.items()}
