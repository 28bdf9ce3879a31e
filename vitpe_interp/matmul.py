"""The fastest exact matrix products that this machine has.

On the CPU, torch sends fp32 products to MKL. On some processors oneDNN, which torch also ships, is
twice as fast for the same arithmetic. The two are timed once, and oneDNN must win clearly.
"""

import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

_MIN_MULTIPLICATIONS = 2**22  # below this, oneDNN's setup costs more than it saves
_MIN_IN_EACH, _MIN_IN_BATCH = 2**20, 2**24  # likewise for a batch of products, which is copied
_MIN_SPEEDUP = 1.25

_are_weights_fixed = ContextVar("are_weights_fixed", default=False)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """Inside the block, `linear` may leave out the gradients of weights and biases."""
    token = _are_weights_fixed.set(True)
    try:
        yield
    finally:
        _are_weights_fixed.reset(token)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


class _FixedLinear(torch.autograd.Function):
    """oneDNN's product with the gradient of its input alone, so that the input is not kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _onednn(rows.contiguous(), weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _onednn(grad.contiguous(), ctx.saved_tensors[0].T, None), None, None


@cache
def onednn_is_faster() -> bool:
    x, weight = (torch.ones(n, 512, device="cpu", dtype=torch.float32) for n in (256, 512))
    rounds = [
        [timeit.timeit(lambda f=f: f(x, weight, None), number=1) for f in (F.linear, _onednn)]  # type: ignore[misc]
        for _ in range(12)
    ]
    default, onednn = map(min, zip(*rounds, strict=True))
    return bool(default > _MIN_SPEEDUP * onednn)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode derivatives are at work, which `no_grad` leaves on."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def suits_onednn(x: Tensor, n_multiplications: int) -> bool:
    """Whether oneDNN is the best at a product of this size, with tensors like `x`."""
    if (
        torch.compiler.is_compiling()
        or not x.is_cpu
        or n_multiplications < _MIN_MULTIPLICATIONS
        or torch.is_autocast_enabled("cpu")
        or is_transformed()  # oneDNN would drop the tangents without a word
        or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    ):
        return False
    if x.dtype == torch.bfloat16:
        return not torch.is_grad_enabled() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return x.dtype == torch.float32 and onednn_is_faster()


def linear(
    x: Float[Tensor, "*rows d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*rows d_out"]:
    """`x @ weight.T + bias`."""
    if not suits_onednn(x, x.numel() * len(weight)):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled() and _are_weights_fixed.get():
        bias = None if bias is None else bias.detach()
        out: Tensor = _FixedLinear.apply(rows, weight.detach().contiguous(), bias)
    elif torch.is_grad_enabled():
        # oneDNN's product has no gradient. A channels-last 1×1 convolution is the same, and has.
        out = F.conv2d(_as_image(rows), weight[:, :, None, None], bias)
        out = out.permute(0, 2, 3, 1).contiguous()
    else:
        out = _onednn(rows.contiguous(), weight.contiguous(), bias)
    return out.view(*x.shape[:-1], len(weight))


def products(
    left: Float[Tensor, "*batch left width"], right: Float[Tensor, "*#batch right width"]
) -> Float[Tensor, "*batch left right"]:
    """`left @ right.mT`. In memory, the rows of the result may come before its batch."""
    (*batch, n_left, width), n_right = left.shape, right.shape[-2]
    if right.shape[:-2].numel() == 1:
        weight = right.reshape(n_right, width)
        if left.is_contiguous():
            return linear(left, weight)
        return linear(left.movedim(-2, 0), weight).movedim(0, -2)
    n_multiplications = left.numel() * n_right
    if (
        left.dtype != torch.float32  # torch itself sends bf16 to oneDNN
        or torch.is_grad_enabled()
        or n_left * n_right * width < _MIN_IN_EACH
        or n_multiplications < _MIN_IN_BATCH
        or not suits_onednn(left, n_multiplications)
    ):
        return left @ right.mT
    # torch reaches oneDNN's batched product only as a convolution with a group for each matrix.
    image = _as_image(left.movedim(-2, 0).reshape(n_left, -1))
    filters = right.expand(*batch, -1, -1).reshape(-1, 1, 1, width).permute(0, 3, 1, 2)
    n_groups = len(filters) // n_right
    out: Tensor = torch.ops.mkldnn._convolution_pointwise(
        image, filters, None, [0, 0], [1, 1], [1, 1], n_groups, "none", [], ""
    )
    return out.permute(0, 2, 3, 1).reshape(n_left, *batch, n_right).movedim(0, -2)


def _as_image(rows: Float[Tensor, "row width"]) -> Float[Tensor, "1 width row 1"]:
    return rows[None, :, None].permute(0, 3, 1, 2)
