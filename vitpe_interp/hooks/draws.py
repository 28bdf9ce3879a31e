"""Random numbers that are a function of (seed, kind, image id, step), with no hidden state.

So results do not depend on batch size, workers or ranks, and a replayed CUDA graph draws afresh
when its `step` tensor changes.
"""

import zlib
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

# SplitMix64 (Steele, Lea and Flood, 2014), with its constants read as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def _scramble(state: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
    state = state + _INCREMENT
    for shift, multiplier in _ROUNDS:
        high_bits = (state >> shift) & (2 ** (64 - shift) - 1)
        state = (state ^ high_bits) * multiplier
    return state


def content_ids(batch: Shaped[Tensor, "batch ..."]) -> Int[Tensor, " batch"]:
    """An id from each row's number and values: a batch repeats its draws, and a loop does not."""
    bits = batch.detach().float().flatten(1).contiguous().view(torch.int32)
    weights = _scramble(torch.arange(bits.shape[1], device=batch.device))
    return _scramble((bits * weights).sum(1)) + torch.arange(len(batch), device=batch.device)


@dataclass(frozen=True)
class Draws:
    """The random numbers of one pass. `kind` keeps different uses of one seed independent."""

    image_ids: Int[Tensor, " batch"]
    step: int | Int[Tensor, ""] = 0

    def integers(self, seed: int, kind: str, n: int) -> Int[Tensor, "batch n"]:
        """Uniform on [0, 2⁴⁰)."""
        key = _scramble(self.image_ids)
        for part in (seed, zlib.crc32(kind.encode()), self.step):
            key = _scramble(key ^ part)
        counters = torch.arange(n, device=key.device) * _INCREMENT
        return _scramble(key[:, None] + counters) & (2**40 - 1)

    def uniform(self, seed: int, kind: str, n: int) -> Float[Tensor, "batch n"]:
        """Uniform on (0, 1), never at either end."""
        return ((self.integers(seed, kind, n) >> 17) + 0.5).float() / 2**23

    def normal(self, seed: int, kind: str, n: int) -> Float[Tensor, "batch n"]:
        """Standard normal."""
        # A CPU hashes a few images at a time, so that the 64-bit temporaries stay in its cache.
        n_rows = max(1, 2**17 // n) if self.image_ids.is_cpu else len(self.image_ids)
        parts = (Draws(ids, self.step) for ids in self.image_ids.split(n_rows))
        return torch.cat([(2 * p.uniform(seed, kind, n) - 1).erfinv() * 2**0.5 for p in parts])
