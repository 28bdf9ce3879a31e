"""One image's attention, read out of a cache and checked."""

from dataclasses import dataclass
from typing import final

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.cache.entries import CacheEntries
from vitpe_interp.viz.arrays import one_index


@final
@dataclass(frozen=True)
class Patterns:
    """The attention patterns of row `image` of `cache`."""

    cache: CacheEntries
    image: int

    @classmethod
    def of(cls, cache: object, image: object) -> "Patterns":
        if not isinstance(cache, CacheEntries):
            raise ValueError(
                f"Expected an ActivationCache, not a {type(cache).__name__}. "
                "It is the second result of model.run_with_cache."
            )
        patterns = cls(cache, one_index("image", image, len(torch.atleast_2d(cache.permutation))))
        if not patterns.layers:
            raise ValueError("The cache holds no attention. Name 'pattern' in names_filter.")
        if cache.tokens is not None and cache.tokens.tolist() != list(range(patterns.n_tokens)):
            raise ValueError("pos_slice cut the queries of this cache. Run again without it.")
        return patterns

    @property
    def n_images(self) -> int:
        return len(torch.atleast_2d(self.cache.permutation))

    @property
    def n_tokens(self) -> int:
        return self.cache.layout.n_tokens

    @property
    def origins(self) -> Int[Tensor, " patch"]:
        """The cell that each slot's content came from."""
        return self.cache.permutation.reshape(self.n_images, -1)[self.image].cpu()

    @property
    def prefix_names(self) -> list[str]:
        return self.cache.layout.prefix_names

    @property
    def layers(self) -> list[int]:
        """The layers whose pattern was cached."""
        n_layers = self.cache.model.cfg.n_layers
        return [layer for layer in range(n_layers) if ("pattern", layer) in self.cache]

    @property
    def rollout_depth(self) -> int:
        """How many layers, from 0, were cached without a gap."""
        return sum(rank == layer for rank, layer in enumerate(self.layers))

    def token(self, given: object) -> int:
        """An index, or a patch's (row, column). None is the class token, or else the centre."""
        rows, columns = self.cache.grid
        if given is None:
            given = 0 if self.cache.layout.class_token else (rows // 2, columns // 2)
        if not (isinstance(given, tuple) and len(given) == 2):
            return one_index("token", given, self.n_tokens)
        row, column = one_index("row", given[0], rows), one_index("column", given[1], columns)
        return self.cache.n_prefix + row * columns + column

    def at(self, layer: int) -> Float[Tensor, "head token token"]:
        if layer not in self.layers:
            raise ValueError(
                f"The pattern of layer {layer} was not cached, only those of {self.layers}. "
                "Name 'pattern' in names_filter."
            )
        pattern = self.cache.batched(("pattern", layer))[self.image].float().cpu()
        if not (pattern.isfinite() & (pattern >= 0)).all():
            raise ValueError(
                f"The pattern of layer {layer} has negative or non-finite values, "
                "which cannot be drawn as attention."
            )
        return pattern

    def rollouts(self, layers: list[int]) -> dict[int, Float[Tensor, "token token"]]:
        """Attention rollout (Abnar and Zuidema, 2020) from the input through each of `layers`."""
        flow = identity = torch.eye(self.n_tokens)
        kept = {}
        for layer in range(max(layers, default=-1) + 1):
            step = self.at(layer).mean(0) + identity
            flow = (step / step.sum(-1, keepdim=True)) @ flow
            if layer in layers:
                kept[layer] = flow
        return kept
