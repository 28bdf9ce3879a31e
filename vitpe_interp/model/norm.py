"""LayerNorm and RMSNorm. With its scale frozen each is linear, which the cache's analyses use."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.precision import widened

_Vectors = Float[Tensor, "*rows d_model"]


class Norm(nn.Module):
    """`centre(x) / scale * weight + bias`, where the scale is the root mean square of `centre(x)`.

    As it stands it is RMSNorm, with a bias of zeros that is neither trained nor stored.

    Args:
        cfg: The model's config.
        token_axis: `"pooled"` for a norm that follows the pooling.
        width: The width of its input, if not `d_model`. Its points then call that axis `d_mlp`.
        private: Leave its points out of `model.hook_dict`.
    """

    bias: Tensor
    w = property(lambda self: self.weight, doc="`weight`, by its name in TransformerLens.")
    b = property(lambda self: self.bias, doc="`bias`, likewise.")

    def __init__(
        self,
        cfg: HookedViTConfig,
        token_axis: str = "token",
        *,
        width: int | None = None,
        private: bool = False,
    ) -> None:
        super().__init__()
        channel, width = ("d_mlp", width) if width else ("d_model", cfg.d_model)
        self.eps = cfg.ln_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.register_buffer("bias", torch.zeros(width), persistent=False)
        point = partial(HookPoint, private=private, pooled=1, one=1, d_model=width, d_mlp=width)
        self.hook_scale = point(f"batch {token_axis} one")
        self.hook_normalized = point(f"batch {token_axis} {channel}")
        self.hook_out = point(f"batch {token_axis} {channel}")

    def centre(self, x: _Vectors) -> _Vectors:
        """The linear step before the division, from and to shape (..., d_model)."""
        return x

    def scale(self, centred: _Vectors) -> Float[Tensor, "*rows 1"]:
        """What `centred`, of shape (..., d_model), is divided by."""
        length: Tensor = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
        return (length.square() / centred.shape[-1] + self.eps).sqrt()

    def forward(self, x: _Vectors, run: Run = UNHOOKED) -> _Vectors:
        centred = self.centre(widened(x))  # outliers overflow when squared
        normalized = centred / self.hook_scale(self.scale(centred).to(x.dtype), run)
        normalized = self.hook_normalized(normalized.to(x.dtype), run)
        return self.hook_out(torch.addcmul(self.bias, normalized, self.weight), run)


class LayerNorm(Norm):
    """A `Norm` that subtracts each token's mean, and learns its bias."""

    def __init__(self, cfg: HookedViTConfig, token_axis: str = "token", **options: Any) -> None:
        super().__init__(cfg, token_axis, **options)
        self.bias = nn.Parameter(self.bias)

    def centre(self, x: _Vectors) -> _Vectors:
        return x - x.mean(-1, keepdim=True)

    def forward(self, x: _Vectors, run: Run = UNHOOKED) -> _Vectors:
        if self.hook_scale.is_hooked(run) or self.hook_normalized.is_hooked(run):
            return super().forward(x, run)
        out = F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return self.hook_out(out, run)


NORMS: dict[str, type[Norm]] = {"layer": LayerNorm, "rms": Norm}
