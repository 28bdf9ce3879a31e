"""What a metric is: frozen settings that start one accumulator for each condition."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, final

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.names import Indices
from vitpe_interp.hooks.value import Value
from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.activation import N_GROUPS, Activation
from vitpe_interp.metrics.intervals import Estimate, jackknife
from vitpe_interp.precision import precise
from vitpe_interp.token_layout import TokenLayout
from vitpe_interp.vit import HookedViT


@dataclass(frozen=True)
class Setup:
    """What a metric knows before the first batch.

    Attributes:
        model: The model. `model.points.expand("z", layers)` gives the full names of points.
        images: All the images.
        condition: The condition that this accumulator will see.
        conditions: The names of all of them. The first is the reference of paired metrics.
        seed: For anything random in the metric.
        size: The size that `measure` was given, if any.
        interventions: Those of the condition.
    """

    model: HookedViT
    images: Images
    condition: str
    conditions: tuple[str, ...]
    seed: int = 0
    size: Size | None = None
    interventions: Interventions = None

    @property
    def layout(self) -> TokenLayout:
        """Which token is which, unless the condition resizes the images."""
        return self.model.cfg.layout_at(self.size)


@dataclass(frozen=True)
class Row:
    """One number of the table. `measure` adds the condition, and the metric's variant and site.

    Attributes:
        metric: Its name in the `metric` column.
        estimate: Its value and interval.
        n_images: How many images it rests on.
        layer: The block, if it belongs to one.
        head: The head, likewise.
        chance: The value that is expected without the signal.
        control: A value that was measured without the signal.
    """

    metric: str
    estimate: Estimate
    n_images: int
    layer: int | None = None
    head: int | None = None
    chance: float = np.nan
    control: float = np.nan


@dataclass(frozen=True)
class Array:
    """A result that is more than one number, such as a similarity matrix; see `Result.array`.

    Attributes:
        name: What `Result.array` finds it by.
        values: Of any shape. They are stored in fp32.
        layer: The block, if it belongs to one.
    """

    name: str
    values: np.ndarray
    layer: int | None = None


@dataclass
class Tally:
    """All that an accumulator gathers. It merges by addition, so machines can share the images.

    Attributes:
        sums: Running sums, in double precision.
        kept: Tensors that are kept whole. The accumulator must bound their size.
    """

    sums: dict[Hashable, Tensor] = field(default_factory=dict)
    kept: dict[Hashable, list[Tensor]] = field(default_factory=dict)

    def add(self, key: Hashable, value: Tensor) -> None:
        """Add `value` to the sum called `key`."""
        value = precise(value)
        if key not in self.sums:
            self.start(key, value.shape, like=value)
        self.sums[key] += value.to(self.sums[key].device)

    def start(self, key: Hashable, shape: Sequence[int], like: Tensor) -> None:
        """Make the sum called `key`, as zeros of `shape`, if it fits in memory."""
        what, advice = f"Summing {key}", "Ask for fewer layers, or use smaller images."
        require_memory(like.element_size() * math.prod(shape), like.device, what, advice)
        self.sums[key] = like.new_zeros(tuple(shape))

    def add_by_group(
        self, key: Hashable, values: Shaped[Tensor, "batch ..."], activation: Activation
    ) -> None:
        """Add `values`, one for each image of `activation`, so that `mean` can give an interval."""
        values = precise(values)
        for name, each in ((key, values), ((key, "count"), values.new_ones(len(values)))):
            if name not in self.sums:
                self.start(name, (N_GROUPS, *each.shape[1:]), like=each)
            self.sums[name].index_add_(0, activation.batch.groups.to(each.device), each)

    def keep_per_image(
        self, metric: str, values: Shaped[Tensor, "batch ..."], activation: Activation
    ) -> None:
        """Keep the `values` behind the row `metric`, by image or by image and head, if asked to."""
        if activation.batch.per_image:
            for part, tensor in (("image ids", activation.batch.ids), ("image values", values)):
                self.kept.setdefault((part, metric, activation.hook.block), []).append(tensor.cpu())

    def image_values(self) -> dict[tuple[str, int | None, int | None], tuple[Tensor, Tensor]]:
        """What `keep_per_image` kept, by (metric, layer, head): sorted ids and their values."""
        found: dict[Any, tuple[Tensor, Tensor]] = {}
        for key in self.kept:
            if isinstance(key, tuple) and key[0] == "image ids":
                ids, order = torch.cat(self.kept[key]).sort()
                values = torch.cat(self.kept["image values", *key[1:]])[order].double()
                by_head = dict(enumerate(values.T)) if values.ndim > 1 else {None: values}
                found |= {(*key[1:], head): (ids, own) for head, own in by_head.items()}
        return found

    def by_group(self, key: Hashable) -> tuple[np.ndarray, np.ndarray]:
        """The counts and sums of `add_by_group`, ready for `jackknife`."""
        return self.sums[key, "count"].cpu().numpy(), self.sums[key].cpu().numpy()

    def grouped(self) -> list[Any]:
        """The keys that `add_by_group` was given."""
        return [key for key in self.sums if (key, "count") in self.sums]

    def count(self, key: Hashable) -> int:
        """How many images `add_by_group` has added to `key`."""
        return int(self.sums[key, "count"].sum())

    def mean(self, key: Hashable) -> Estimate:
        """The mean over images of what `add_by_group` was given."""
        return jackknife(lambda count, total: total / count, *self.by_group(key))

    def merge(self, other: "Tally") -> None:
        for key, value in other.sums.items():
            self.add(key, value)
        for key, tensors in other.kept.items():
            self.kept.setdefault(key, []).extend(tensors)

    def to(self, device: object) -> "Tally":
        """A tally whose sums are on `device`."""
        return Tally({key: value.to(str(device)) for key, value in self.sums.items()}, self.kept)


class Accumulator(ABC):
    """One metric under one condition. Whatever it learns from images goes in `self.tally`.

    Args:
        points: The full names of the points that it reads, or `"output"` for the model's output.
        sources: The points that it reads under other conditions, through `Activation.under`.

    Example:
        ```python
        class Norms(vi.Accumulator):
            def update(self, activation):
                norms = activation.patches.norm(dim=-1).mean(-1)
                self.tally.add_by_group(activation.hook.block, norms, activation)

            def finish(self):
                for layer in self.tally.grouped():
                    yield vi.Row("norm", self.tally.mean(layer), self.tally.count(layer), layer)
        ```
    """

    def __init__(
        self, points: Sequence[str], sources: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self.points, self.sources = points, sources or {}
        self.tally = Tally()

    @final
    def show(self, activation: Activation) -> None:
        """`update`, in full precision, with a check that it left the activation alone."""
        version = activation.tensor._version
        with torch.autocast(activation.tensor.device.type, enabled=False):
            self.update(activation)
        if activation.tensor._version != version:
            raise ValueError(f"A metric edited {activation.hook.name} in place. It must only read.")

    @abstractmethod
    def update(self, activation: Activation) -> None:
        """Reduce one `activation` of one batch into `self.tally`. Points come in firing order."""

    def solve(self) -> None:  # noqa: B027
        """Called once, with the merged tally, between the validation and the test images."""

    @abstractmethod
    def finish(self) -> Iterable[Row | Array]:
        """The results, from the merged tally."""


@dataclass(frozen=True, kw_only=True)
class Metric(Value, ABC):
    """Something that `measure` computes.

    Attributes:
        variant: A label that tells two uses of one metric apart in the table.
        fits: Whether it needs the images in three stages: fit, validation and test.
    """

    variant: str | None = None
    fits: ClassVar[bool] = False

    @abstractmethod
    def start(self, setup: Setup) -> Accumulator:
        """A fresh accumulator.

        Raises:
            NotApplicableError: If it has no meaning for this model or these images.
        """

    @property
    def labels(self) -> tuple[str | None, str | None]:
        """The `variant` and `site` of its rows."""
        return self.variant, None


@dataclass(frozen=True)
class SiteMetric(Metric):
    """A metric of the patch tokens at one site of each layer.

    Args:
        site: Any point with a token axis, such as `"resid_post"`, `"ln1_out"`, `"z"` or
            `"ln_final_out"`. Layer 0 of `resid_pre` is the input of block 0.
        layers: All by default.
    """

    site: str = "resid_pre"
    layers: Indices = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.site, str):
            raise ValueError(f"site is a name such as 'resid_pre', not {self.site!r}.")

    @property
    def labels(self) -> tuple[str | None, str | None]:
        return self.variant, self.site

    def points(self, model: HookedViT) -> list[str]:
        """The full names of the site in the chosen layers."""
        return model.points.sites(self.site, self.layers)
