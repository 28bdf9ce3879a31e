"""The fastest exact matrix product that this machine has.

On the CPU, `F.linear` goes to MKL in fp32. On some processors oneDNN, which torch also ships, is
twice as fast for the same arithmetic. The two are timed once, and oneDNN must win clearly.
"""

import timeit
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

_MIN_MULTIPLICATIONS = 2**22  # below this, oneDNN's setup costs more than it saves
_MIN_SPEEDUP = 1.25


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


@cache
def onednn_is_faster() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    x, weight = (torch.ones(n, 512, device="cpu", dtype=torch.float32) for n in (256, 512))
    rounds = [
        [timeit.timeit(lambda f=f: f(x, weight, None), number=1) for f in (F.linear, _onednn)]  # type: ignore[misc]
        for _ in range(12)
    ]
    default, onednn = map(min, zip(*rounds, strict=True))
    return bool(default > _MIN_SPEEDUP * onednn)


def linear(
    x: Float[Tensor, "*rows d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*rows d_out"]:
    """`x @ weight.T + bias`."""
    if (
        torch.compiler.is_compiling()
        or not x.is_cpu
        or x.dtype != torch.float32
        or x.numel() * len(weight) < _MIN_MULTIPLICATIONS
        or torch.is_autocast_enabled("cpu")
        or not torch.backends.mkldnn.enabled
        or not onednn_is_faster()
    ):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        # oneDNN's product has no gradient. A channels-last 1×1 convolution is the same, and has.
        image = rows[None, :, None].permute(0, 3, 1, 2)
        out = F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).contiguous()
    else:
        out = _onednn(rows.contiguous(), weight.contiguous(), bias)
    return out.view(*x.shape[:-1], len(weight))
