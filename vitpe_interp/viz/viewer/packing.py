"""Attention weights as short text. `unpack` in attention.js is the inverse.

A row keeps its largest weight as a float32, and each weight as a level on a logarithmic scale
below that. Half a step is 2.93%. The lowest level is 2^-15 of the largest, and level 0 is zero.
So few levels take about 7.5 bits each once deflated, even if the weights are noise.
"""

import base64
import zlib

import torch
from jaxtyping import Float
from torch import Tensor

STEPS_PER_OCTAVE = 12
TOP_LEVEL = 15 * STEPS_PER_OCTAVE + 1
BYTES_PER_WEIGHT = 1.25  # of noise, in base64


def pack(weights: Float[Tensor, "map token token"]) -> str:
    """Every row's largest weight, then every level: deflated, in base64."""
    peaks = weights.amax(-1, keepdim=True)
    octaves = (weights / peaks.clamp_min(torch.finfo(peaks.dtype).tiny)).log2()
    levels = (TOP_LEVEL + STEPS_PER_OCTAVE * octaves).round().clamp_min(0).to(torch.uint8)
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    raw = peaks.numpy().astype("<f4").tobytes() + levels.numpy().tobytes()
    return base64.b64encode(deflate.compress(raw) + deflate.flush()).decode()
