"""Where some units are, and how to run the model so as to see them."""

from dataclasses import dataclass
from typing import final

import numpy as np
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.analysis.passes import Pass
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.features.sae.splice import Autoencoder, Splice
from vitpe_interp.features.writing import inner_gain, neuron_directions
from vitpe_interp.hooks.intervention import Intervention, Interventions, flatten
from vitpe_interp.hooks.names import Indices
from vitpe_interp.hooks.point import TOKEN_AXES, HookPoint
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.model.call import with_points_of
from vitpe_interp.vit import HookedViT

_NEURONS = "mlp.hook_post"


@final
@dataclass(frozen=True, eq=False)
class Source:
    """The units at some points of a model, on some images.

    Attributes:
        points: By full name.
        interventions: The user's, which apply in every pass.
        autoencoder: The one whose features these are, if they are features.
    """

    model: HookedViT
    images: Images
    points: dict[str, HookPoint]
    interventions: tuple[Intervention, ...]
    autoencoder: Autoencoder | None
    size: Size | None

    @classmethod
    def of(
        cls,
        model: HookedViT,
        images: Images,
        site: object,
        layers: Indices,
        interventions: Interventions,
        size: Size | None,
    ) -> "Source":
        edits, autoencoder = flatten(interventions), None
        if isinstance(site, Autoencoder):
            if layers is not None:
                raise ValueError("An autoencoder has its own layer, so leave layers= out.")
            autoencoder, site = site, next(iter(site.points(model)))
        elif not isinstance(site, str):
            raise TypeError(
                "site is the name of a point, such as 'post', or a vi.SAE or vi.Splice. "
                f"Got a {type(site).__name__}."
            )
        elif site.endswith("sae_acts"):
            raise ValueError("For an autoencoder's features, pass the autoencoder itself as site.")
        with with_points_of(model, [edits, autoencoder]):
            points = {name: model.points[name] for name in model.points.sites(site, layers)}
        for name, point in points.items():
            if len(point.axes) != 3 or point.axes[1] not in TOKEN_AXES:
                raise ValueError(
                    f"Units lie along the last axis of (batch, token, unit), and the axes of "
                    f"{name} are {point.axes}. Try site='post'."
                )
        return cls(model, images, points, edits, autoencoder, size)

    @property
    def noun(self) -> str:
        """What one of these units is called."""
        if self.autoencoder is not None:
            return "feature"
        return "neuron" if next(iter(self.points.values())).axes[-1] == "d_mlp" else "channel"

    @property
    def site(self) -> str:
        """The points' name, such as `blocks.2.mlp.hook_post`, with `*` for several layers."""
        first, *others = self.points
        return f"blocks.*.{first.split('.', 2)[2]}" if others else first

    def name_at(self, layer: int | None) -> str:
        return next(name for name, point in self.points.items() if point.block == layer)

    def passing(self, names: list[str], title: str, *more: Intervention) -> Pass:
        """A pass that shows the points `names`, under `more` interventions."""
        edits = flatten([self.interventions, more])
        scoped = [part for scope in self.model.scopes.active() for part in scope.interventions]
        is_spliced = any(part is self.autoencoder for part in (*scoped, *edits))
        return Pass(
            self.model, edits + flatten(() if is_spliced else self.autoencoder), names, title
        )

    def gain_point(self, name: str) -> str:
        """The point from which `gain` tells how strongly the units at `name` write."""
        if not isinstance(self.autoencoder, Splice):
            return name
        with with_points_of(self.model, self.interventions):
            return self.autoencoder.site_of(self.model).name

    def gain(self, activation: Activation) -> Float[Tensor, " batch"]:
        """For each image, the mean factor by which a norm in the MLP or autoencoder scales them."""
        if isinstance(self.autoencoder, Splice):
            return self.autoencoder.gain(activation.patches).mean(1)
        if not activation.hook.name.endswith(_NEURONS):
            return activation.patches.new_ones(len(activation.patches))
        return inner_gain(self.model.blocks[activation.hook.layer()], activation.patches).mean(1)

    def squared_reach(self, name: str) -> np.ndarray:
        """The squared length of what each unit at `name` writes for an activation of 1."""
        if self.autoencoder is not None:
            directions = self.autoencoder.W_dec
        elif name.endswith(_NEURONS):
            directions = neuron_directions(self.model.blocks[self.points[name].layer()])
        else:
            return np.ones(self.points[name].n_units)
        return np.asarray(directions.square().sum(1).cpu(), dtype=np.float64)
