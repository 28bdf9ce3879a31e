"""Linear maps, LayerNorm and the MLP."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.table import NO_HOOKS, HookTable
from vitpe_interp.model.matmul import linear
from vitpe_interp.precision import widened

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}


class Linear(nn.Module):
    """Computes in the precision of its weight, which starts out unset: loading skips the draw."""

    def __init__(self, d_in: int, d_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(d_out, d_in))
        self.bias = nn.Parameter(torch.zeros(d_out))

    def forward(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        if not torch.is_autocast_enabled(x.device.type):
            x = x.to(self.weight.dtype)
        return linear(x, self.weight, self.bias)


class LayerNorm(nn.Module):
    """Fused, unless a hook edits or differentiates its scale."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.eps = cfg.ln_eps
        self.weight = nn.Parameter(torch.ones(cfg.d_model))
        self.bias = nn.Parameter(torch.zeros(cfg.d_model))

    def forward(
        self, x: Float[Tensor, "*rows d_model"], hooks: HookTable = NO_HOOKS
    ) -> Float[Tensor, "*rows d_model"]:
        if not hooks.wants("hook_scale", "hook_normalized"):
            out = F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
            return hooks("hook_out", out)
        wide = widened(x)  # outliers overflow when squared
        if hooks.acts_at("hook_scale"):
            centred = wide - wide.mean(-1, keepdim=True)
            deviation = (centred.square().mean(-1, keepdim=True) + self.eps).sqrt()
            normalized = centred / hooks("hook_scale", deviation.to(x.dtype))
        else:
            normalized, _, rstd = torch.native_layer_norm(wide, x.shape[-1:], None, None, self.eps)
            hooks("hook_scale", rstd.reciprocal().to(x.dtype))
        normalized = hooks("hook_normalized", normalized.to(x.dtype))
        return hooks("hook_out", torch.addcmul(self.bias, normalized, self.weight))


class MLP(nn.Module):
    """`down(activation(up(x)))`; in a gated MLP the activation is multiplied by `linear(x)`."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.activation = cfg.activation
        self.up = Linear(cfg.d_model, cfg.d_mlp)
        self.linear = Linear(cfg.d_model, cfg.d_mlp) if cfg.gated_mlp else None
        self.down = Linear(cfg.d_mlp, cfg.d_model)

    def forward(
        self, x: Float[Tensor, "batch token d_model"], hooks: HookTable = NO_HOOKS
    ) -> Float[Tensor, "batch token d_model"]:
        hidden = hooks("hook_pre", self.up(x))
        if self.activation == "gelu" and hooks.may_overwrite("hook_pre", hidden):
            torch.ops.aten.gelu_(hidden)  # the largest temporary of a pass, so not copied
        else:
            hidden = ACTIVATIONS[self.activation](hidden)
        if self.linear is not None:
            hidden = hidden * hooks("hook_pre_linear", self.linear(x))
        out: Tensor = self.down(hooks("hook_post", hidden))
        return out

    @property
    def W_in(self) -> Float[Tensor, "d_model d_mlp"]:
        return self.up.weight.T

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        return self.down.weight.T
