"""The tokens that an autoencoder reads, and the model that they come from."""

from collections.abc import Mapping
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.names import READOUT, Points
from vitpe_interp.hooks.point import TOKEN_AXES, HookPoint
from vitpe_interp.token_layout import TokenLayout
from vitpe_interp.vit import HookedViT

Tokens = Literal["patches", "all"] | str
Signature = Mapping[str, list[float]]

_N_SAMPLED = 4  # entries of each weight matrix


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
    require_choice("tokens", tokens, ("patches", "all"))
    if tokens == "patches":
        return point.patches(x, layout)
    return x.movedim(point.axis(*TOKEN_AXES) or 1, 1)


def signature(model: HookedViT, point: HookPoint) -> Signature:
    """A few entries of each weight matrix, up to the block of `point`.

    Unlike a hash, they still match after a cast to half precision.
    """
    depth = model.points.depth.get(point.name, model.cfg.n_layers)
    later = (*READOUT, *(f"blocks.{layer}." for layer in range(depth + 1, model.cfg.n_layers)))
    sampled = {
        name: weight.detach().flatten()[:: -(-weight.numel() // _N_SAMPLED)].float()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and weight.numel() and not name.startswith(later)
    }
    values = torch.cat([*sampled.values()]).cpu().split([*map(len, sampled.values())])
    return {name: part.tolist() for name, part in zip(sampled, values, strict=True)}


def first_difference(fitted: Signature, present: Signature) -> str | None:
    """A weight that two signatures share, and that differs by more than bf16's rounding."""
    for name in filter(present.__contains__, fitted):
        pairs = zip(fitted[name], present[name], strict=False)
        if any(abs(then - now) > 0.01 * abs(then) + 1e-6 for then, now in pairs):
            return name
    return None
