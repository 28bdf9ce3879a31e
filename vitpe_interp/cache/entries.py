"""Recorded activations, looked up by name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from jaxtyping import Int
from torch import Tensor

from vitpe_interp.errors import require_choice
from vitpe_interp.habits import no_attribute
from vitpe_interp.hooks.names import Key, Points
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.token_layout import TokenLayout


class MissingActivation(KeyError):
    """A `KeyError` that reads as a sentence."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(eq=False, repr=False)
class CacheEntries(Mapping[Any, Tensor]):
    """The mapping at the base of `ActivationCache`.

    Attributes:
        tensors: The activations by full name. Gradients have `_grad` after the name.
        model: The model that ran.
        points: The hook points of that run.
        layout: Which token was which in that run.
        permutation: The cell that each slot's content came from: the identity, unless permuted.
        edited: The points at which a hook or intervention ran, cached or not.
        tokens: The tokens that `pos_slice` kept, or None for all of them.
        has_batch_dim: False after `remove_batch_dim`.
    """

    tensors: dict[str, Tensor]
    model: Hookable
    points: Points
    layout: TokenLayout
    permutation: Int[Tensor, "*batch patch"]
    edited: frozenset[str] = frozenset()
    tokens: Int[Tensor, " kept"] | None = None
    has_batch_dim: bool = True

    __eq__ = object.__eq__  # a mapping's own would ask tensors for their truth
    __hash__ = object.__hash__

    @property
    def grid(self) -> tuple[int, int]:
        """(rows, columns) of patches."""
        return self.layout.grid

    @property
    def n_prefix(self) -> int:
        """How many tokens come before the patches."""
        return self.layout.n_prefix

    @property
    def cache_dict(self) -> dict[str, Tensor]:
        """`tensors`, by its name in TransformerLens."""
        return self.tensors

    def name_of(self, key: Key) -> str:
        """The full name of a cached entry: `("q", -1)` may be `blocks.11.attn.hook_q`."""
        if isinstance(key, str) and key in self.tensors:
            return key
        name, *rest = key if isinstance(key, tuple) and key else (key,)
        suffix = "_grad" if isinstance(name, str) and name.endswith("_grad") else ""
        point = name.removesuffix(suffix) if isinstance(name, str) else name
        try:
            full = self.points.one((point, *rest) if rest else point) + suffix
        except ValueError as error:
            raise MissingActivation(str(error)) from None
        if full not in self.tensors:
            advice = "Pass incl_bwd=True, and name" if suffix else "Name"
            raise MissingActivation(f"{full} was not cached. {advice} the point in names_filter.")
        return full

    def __getitem__(self, key: Any) -> Tensor:
        return self.tensors[self.name_of(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def axes(self, key: Key) -> tuple[str, ...]:
        """What each axis of an entry counts, such as `("batch", "head", "query", "key")`."""
        axes = self.points[self.name_of(key).removesuffix("_grad")].axes
        return axes if self.has_batch_dim else axes[1:]

    def batched(self, key: Key) -> Tensor:
        """An entry with its batch axis, even after `remove_batch_dim`."""
        return self[key] if self.has_batch_dim else self[key][None]

    def as_grid(self, *key: Any, axis: Literal["query", "key"] | None = None) -> Tensor:
        """A view with each token axis as (rows, columns), and prefix tokens dropped from it.

        Args:
            key: As for `cache[key]`.
            axis: For scores and patterns, change only this one of the two token axes.

        Example:
            ```python
            cache.as_grid("resid_pre", 3)                    # batch, rows, columns, d_model
            cache.as_grid("pattern", 3, axis="key")[:, :, 0]  # where the class token looks
            ```
        """
        name = self.name_of(key[0] if len(key) == 1 else key)
        tensor, axes = self[name], self.axes(name)
        kinds = [kind for kind in axes if kind in ("token", "patch", "query", "key")]
        if not kinds:
            raise ValueError(f"{name} has no token axis: its axes are {axes}.")
        if axis is not None:
            require_choice(f"token axis of {name}", axis, kinds)
        for kind in reversed(kinds) if axis is None else [axis]:
            if self.tokens is not None and kind != "key":
                raise ValueError(f"pos_slice cut the {kind} axis of {name}, so it is no grid.")
            index, n_patches = axes.index(kind), self.layout.n_patches
            tensor = tensor.narrow(index, -n_patches, n_patches).unflatten(index, self.grid)
        return tensor

    def to(self, device: str | torch.device) -> Self:
        """Move this cache to `device` in place, as TransformerLens does, and return it."""
        for name, tensor in self.tensors.items():
            self.tensors[name] = tensor.to(device)
        self.permutation = self.permutation.to(device)
        return self

    def remove_batch_dim(self) -> Self:
        """Drop the batch axis of a single image in place, and return the cache."""
        if not self.has_batch_dim:
            return self
        if len(self.permutation) != 1:
            raise ValueError(f"remove_batch_dim needs one image, not {len(self.permutation)}.")
        self.tensors = {name: tensor[0] for name, tensor in self.tensors.items()}
        self.permutation, self.has_batch_dim = self.permutation[0], False
        return self

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Self:
        """A cache of some images: a slice, a list, (start, stop), or an index, with no axis."""
        if not self.has_batch_dim:
            raise ValueError("This cache's batch axis was removed, so it cannot be sliced.")
        index = slice(*batch_slice) if isinstance(batch_slice, tuple) else batch_slice
        rows = torch.arange(len(self.permutation), device=self.permutation.device)[index]
        tensors = {name: t[rows.flatten().to(t.device)] for name, t in self.tensors.items()}
        some = replace(self, tensors=tensors, permutation=self.permutation[rows.flatten()])
        return some if rows.ndim else some.remove_batch_dim()

    if not TYPE_CHECKING:  # to which every name would then exist

        def __getattr__(self, name):
            raise no_attribute("cache", name)

    def __repr__(self) -> str:
        n_images = len(self.permutation) if self.has_batch_dim else 1
        megabytes = sum(tensor.nbytes for tensor in self.tensors.values()) / 1e6
        return (
            f"{type(self).__name__}({len(self)} activations, batch of {n_images}, "
            f"{self.grid[0]}×{self.grid[1]} grid, {megabytes:,.1f} MB)"
        )
