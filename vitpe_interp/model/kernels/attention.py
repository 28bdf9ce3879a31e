"""The arithmetic of attention: in three steps that hooks can see, or fused."""

from itertools import product

import einops
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.matmul import is_transformed, products, suits_onednn
from vitpe_interp.model.position.scheme import Heads, Pairs

Queries = Float[Tensor, "batch head query d_head"]
Keys = Float[Tensor, "batch head key d_head"]
Scores = Float[Tensor, "batch head query key"]

_SCORES_AT_ONCE = 2**20  # that stay in a CPU's cache
_MOST_PAIRS = 2**22  # in one head; beyond this the scores themselves are the cost
_MOST_PAIRS_KEPT = 2**20  # likewise, where gradients keep the scores of the whole batch
_FEWEST_PAIRS, _FEWEST_SCORES = 2**14, 2**19  # in one head and in all, to repay the copies in fp32


def score(q: Queries, k: Keys, bias: Pairs | None) -> Scores:
    if q.dtype == torch.float16:  # whose largest number is 65,504
        q, k = q.float(), k.float()
    scores = products(q * q.shape[-1] ** -0.5, k)
    if bias is None:
        return scores
    return scores + bias if is_transformed() else scores.add_(bias)


def softmax(scores: Scores, dtype: torch.dtype, overwrite: bool = False) -> Scores:
    axis = 0 if scores.is_contiguous() else 2  # the first in memory, as `products` laid them out
    rows = scores.movedim(axis, 0)
    fits_in_place = scores.is_cpu and rows.is_contiguous() and scores.dtype == dtype
    if overwrite and fits_in_place and not is_transformed():
        return torch.softmax(rows, -1, out=rows).movedim(0, axis)
    return rows.softmax(-1).to(dtype).movedim(0, axis)


def mix(pattern: Scores, v: Keys) -> Queries:
    return products(pattern, v.mT)


def fused_attention(q: Queries, k: Keys, v: Keys, bias: Pairs | None) -> Queries:
    """All three steps, without holding the scores of a large batch unless gradients need them."""
    n_images, n_heads, n_queries, _ = q.shape
    n_pairs = n_queries * k.shape[2]
    if not _steps_beat_the_kernel(q, n_pairs):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
    at_once = max(1, _SCORES_AT_ONCE // n_pairs)
    if torch.is_grad_enabled() or is_transformed() or at_once >= n_images * n_heads:
        return mix(softmax(score(q, k, bias), v.dtype, not torch.is_grad_enabled()), v)
    z = q.new_empty(n_images, n_queries, n_heads, v.shape[-1]).transpose(1, 2)
    bias = None if bias is None else bias.expand(n_images, n_heads, -1, -1)
    for part in product(_slices(n_images, max(1, at_once // n_heads)), _slices(n_heads, at_once)):
        scores = score(q[part], k[part], None if bias is None else bias[part])
        z[part] = mix(softmax(scores, v.dtype, overwrite=True), v[part])
    return z


def windowed_attention(q: Heads, k: Heads, v: Heads, grid: tuple[int, int], side: int) -> Heads:
    """Attention inside each window of a `grid` of patches, with the windows as a batch."""

    def spans(length: int) -> list[tuple[slice, int]]:
        """The whole windows along an axis, then the one that the edge cuts; and their side."""
        cut = length // side * side
        both = [(slice(0, cut), side), (slice(cut, length), length - cut)]
        return [(span, size) for span, size in both if span.stop > span.start]

    def attend(rows: slice, height: int, columns: slice, width: int) -> Tensor:
        parts = [x.unflatten(1, grid)[:, rows, columns] for x in (q, k, v)]
        sizes = {"b": len(q), "y": parts[0].shape[1] // height, "h": height, "w": width}
        on_grid, apart = "b (y h) (x w) head d", "(b y x) head (h w) d"
        queries, keys, values = (
            einops.rearrange(x, f"{on_grid} -> {apart}", **sizes) for x in parts
        )
        z = fused_attention(queries, keys, values, None)
        return einops.rearrange(z, f"{apart} -> {on_grid}", **sizes)

    bands = [
        torch.cat([attend(*rows, *columns) for columns in spans(grid[1])], 2)
        for rows in spans(grid[0])
    ]
    return torch.cat(bands, 1).flatten(1, 2)


def _steps_beat_the_kernel(q: Queries, n_pairs: int) -> bool:
    """On the CPU, torch's fused kernel is slow in bf16, and in fp32 wherever MKL is."""
    if not q.is_cpu or n_pairs > (_MOST_PAIRS_KEPT if torch.is_grad_enabled() else _MOST_PAIRS):
        return False
    if q.dtype == torch.bfloat16:
        return True
    n_scores = q.shape[0] * q.shape[1] * n_pairs
    is_large = n_pairs >= _FEWEST_PAIRS and n_scores >= _FEWEST_SCORES
    return is_large and not torch.is_grad_enabled() and suits_onednn(q, n_scores * q.shape[3])


def _slices(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]
