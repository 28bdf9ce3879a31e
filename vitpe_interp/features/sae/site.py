"""The tokens that an autoencoder reads, and the model that they come from."""

from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor

from vitpe_interp.hooks.names import Points
from vitpe_interp.hooks.point import TOKEN_AXES, HookPoint
from vitpe_interp.interventions.identity import ModelIdentity
from vitpe_interp.token_layout import TokenLayout
from vitpe_interp.vit import HookedViT

Tokens = Literal["patches", "all"] | str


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
        "fitted_to": ModelIdentity.of(model, [point.name]).as_json(),
    }


def require_origin(fitted_to: ModelIdentity, name: str, model: HookedViT, point: HookPoint) -> None:
    """Raise unless `point` of `model` is the point `name` of the model that was fitted to."""
    advice = "To apply it there all the same, use vi.Splice(sae, site, layer)."
    if name != point.name:
        raise ValueError(f"This autoencoder was fitted at {name}, not at {point.name}. {advice}")
    if difference := fitted_to.difference(model):
        raise ValueError(
            f"This autoencoder was fitted to {fitted_to.source}, and this is another model: "
            f"{difference}. Its features would mean something else here. {advice}"
        )
