"""What each head does at each offset from query to key: its attention, bias and rotation."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from vitpe_interp.cache.entries import CacheEntries
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.position.scheme import Positions, PositionScheme
from vitpe_interp.viz.arrays import array_of, as_array, one_index
from vitpe_interp.viz.heatmaps import small_maps

_HEAD_AXES = ("head", "row offset", "column offset")
_Pairs = Float[Tensor, "head patch patch"]


def attention_by_offset(
    result: Any,
    condition: str | None = None,
    layer: int | None = None,
    *,
    variant: str | None = None,
    ax: Any = None,
) -> Figure:
    """Each head's mean attention at each offset, with the query at the centre.

    Args:
        result: A `Result` that holds `AttentionByOffset`, or one of its arrays.
        condition: As in `Result.array`, like `layer` and `variant`.
        ax: One axes for each head. By default, a new figure.
    """
    where = {"condition": condition, "layer": layer, "variant": variant}
    weights = array_of(result, "attention_by_offset", _HEAD_AXES, **where)
    return _kernels(weights, layer, "Mean attention", ax)


@torch.no_grad()
def bias_kernels(source: Hookable | CacheEntries, layer: int = 0, *, ax: Any = None) -> Figure:
    """What position adds to each head's scores, averaged over the pairs of patches at an offset.

    Args:
        source: A model, or a cache that holds `hook_pos_bias`. A bias that depends on content, as
            in `relative` and `semantic`, needs a cache, and is averaged over its images.
        layer: The block.
        ax: One axes for each head. By default, a new figure.
    """
    schemes, at = _providers(source, "bias", layer, "adds no bias to its scores")
    n_patches = at.coordinates.shape[1]
    if isinstance(source, CacheEntries):
        bias = _whole(source, "pos_bias", at.layer).float().mean(0)[:, -n_patches:, -n_patches:]
    else:
        bias = torch.stack([_fixed_bias(scheme, at) for scheme in schemes]).sum(0)
    return _kernels(_by_offset(bias, at.grid), at.layer, "Score bias", ax)


@torch.no_grad()
def rotary_kernels(source: Hookable | CacheEntries, layer: int = 0, *, ax: Any = None) -> Figure:
    """The mean cosine of the angle between a rotated query and key, for each head and offset.

    It is the share of its score that a key equal to the query keeps at that offset, if every pair
    of channels carries as much.

    Args:
        source: A model, or a cache that holds `hook_rot_angles`.
        layer: The block.
        ax: One axes for each head. By default, a new figure.
    """
    schemes, at = _providers(source, "angles", layer, "does not rotate its queries and keys")
    n_patches = at.coordinates.shape[1]
    if isinstance(source, CacheEntries):
        angles = _whole(source, "rot_angles", at.layer)[:, -n_patches:].float()
    else:
        parts = (scheme.angles(at)[:, -n_patches:].float() for scheme in schemes)
        angles = sum(parts, at.gain.new_zeros(1, 1, source.cfg.n_heads, 1))
    unit = torch.cat([angles.cos(), angles.sin()], -1)
    cosines = torch.einsum("bqhc,bkhc->hqk", unit, unit) / (len(unit) * angles.shape[-1])
    return _kernels(_by_offset(cosines, at.grid), at.layer, "Mean cosine of rotation", ax)


def _providers(
    source: Hookable | CacheEntries, signal: str, layer: int, lack: str
) -> tuple[list[PositionScheme], Positions]:
    if not isinstance(source, Hookable | CacheEntries):
        raise TypeError(f"Expected a model or a cache, got {type(source).__name__}.")
    model = source.model if isinstance(source, CacheEntries) else source
    layer = one_index("layer", layer, model.cfg.n_layers)
    if not (schemes := model.position.providers(signal, layer)):
        raise NotApplicableError(
            f"Layer {layer} of a model with pos_encoding={model.cfg.pos_encoding!r} {lack}."
        )
    grid = source.grid if isinstance(source, CacheEntries) else model.cfg.grid
    at = model.position.unmoved(grid, model.device)
    return schemes, Positions(at.coordinates, grid, at.gain, layer=layer)


def _whole(cache: CacheEntries, name: str, layer: int) -> Tensor:
    if cache.tokens is not None:
        raise ValueError("This figure needs every token. Record the cache without pos_slice.")
    return cache.batched((name, layer))


def _fixed_bias(scheme: PositionScheme, at: Positions) -> _Pairs:
    cfg, n_patches = scheme.cfg, at.coordinates.shape[1]
    shape = (2, 1, cfg.layout.on(at.grid).n_tokens, cfg.n_heads, cfg.d_head)
    content = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(at.gain)
    bias, swapped = scheme.bias(at, *content), scheme.bias(at, *content.flip(0))
    if not torch.equal(bias, swapped):
        raise NotApplicableError(
            f"The bias of {scheme.name!r} depends on the image. Pass a cache in place of the model."
        )
    return bias[0, :, -n_patches:, -n_patches:].float().expand(cfg.n_heads, -1, -1)


def _by_offset(pairs: _Pairs, grid: tuple[int, int]) -> np.ndarray:
    """The mean over pairs at each offset, key minus query."""
    cells, shape = np.indices(grid).reshape(2, -1), (2 * grid[0] - 1, 2 * grid[1] - 1)
    offsets = cells[:, None] - cells[:, :, None] + np.array(grid)[:, None, None] - 1
    index = np.ravel_multi_index(tuple(offsets), shape).ravel()
    sums = [np.bincount(index, head.ravel()) for head in as_array(pairs, "head", "query", "key")]
    return np.reshape(sums / np.bincount(index), (-1, *shape))


def measured_heads(maps: np.ndarray) -> list[int]:
    """The heads that have a map. Those that a metric's `heads` left out are NaN."""
    return [head for head, kernel in enumerate(maps) if not np.isnan(kernel).all()]


def _kernels(values: np.ndarray, layer: int | None, label: str, ax: Any) -> Figure:
    prefix = "Head" if layer is None else f"Layer {layer}, head"
    heads = measured_heads(values)
    return small_maps(
        values[heads],
        [f"{prefix} {head}" for head in heads],
        xlabel="Column offset",
        ylabel="Row offset",
        label=label,
        centred=True,
        ax=ax,
    )
