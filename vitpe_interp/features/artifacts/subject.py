"""The model and images that `find_artifacts` studies, and the rule for what an artifact is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from vitpe_interp.analysis.passes import Pass, Show
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.features.passes import read_passes
from vitpe_interp.hooks.intervention import Intervention, Interventions, flatten
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.regional import outliers
from vitpe_interp.vit import HookedViT


@final
@dataclass(frozen=True, eq=False)
class Subject:
    """The arguments of `find_artifacts` that all its steps need."""

    model: HookedViT
    images: Images
    interventions: tuple[Intervention, ...]
    ratio: float
    size: Size | None
    batch_size: int | None
    progress: bool

    def artifacts(self, stream: Activation) -> Bool[Tensor, "batch patch"]:
        return outliers(stream, self.ratio)

    def streams(self, layers: Sequence[int] | None = None) -> list[str]:
        """The points at which these blocks' artifacts are counted: their outputs."""
        return self.model.points.expand("resid_post", layers)

    def passing(self, shown: Sequence[str], title: str, more: Interventions = None) -> Pass:
        return Pass(self.model, flatten([self.interventions, more]), shown, title)

    def read(self, readers: Mapping[Pass, Show], order: np.ndarray | None = None) -> None:
        read_passes(
            readers,
            self.images,
            size=self.size,
            batch_size=self.batch_size,
            progress=self.progress,
            order=order,
        )
