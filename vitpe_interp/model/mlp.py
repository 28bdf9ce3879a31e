"""The MLP of a block."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.model.linear import Linear
from vitpe_interp.model.norm import NORMS
from vitpe_interp.model.position.scheme import Stream

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}


class MLP(nn.Module):
    """`down(activation(up(x)))`; in a gated MLP the activation is multiplied by `linear(x)`."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.activation = cfg.activation
        self.up = Linear(cfg.d_model, cfg.d_mlp)
        self.linear = Linear(cfg.d_model, cfg.d_mlp) if cfg.gated_mlp else None
        self.down = Linear(cfg.d_mlp, cfg.d_model)
        self.hook_pre = HookPoint("batch token d_mlp", d_mlp=cfg.d_mlp)
        if cfg.gated_mlp:
            self.hook_pre_linear = HookPoint("batch token d_mlp", d_mlp=cfg.d_mlp)
        self.hook_post = HookPoint("batch token d_mlp", d_mlp=cfg.d_mlp)
        self.ln = NORMS[cfg.norm](cfg, width=cfg.d_mlp) if cfg.ln_mlp else None

    def forward(self, x: Stream, run: Run = UNHOOKED) -> Stream:
        hidden = ACTIVATIONS[self.activation](self.hook_pre(self.up(x), run))
        if self.linear is not None:
            hidden = hidden * self.hook_pre_linear(self.linear(x), run)
        hidden = self.hook_post(hidden, run)
        out: Tensor = self.down(hidden if self.ln is None else self.ln(hidden.to(x.dtype), run))
        return out

    # As in TransformerLens: with a gate, `W_gate` gives `hook_pre` and `W_in` `hook_pre_linear`.
    W_in = property(lambda self: (self.linear or self.up).weight.T, doc="A view: (d_model, d_mlp).")
    b_in = property(lambda self: (self.linear or self.up).bias, doc="The parameter: (d_mlp,).")
    W_gate = property(lambda self: self.linear and self.up.weight.T, doc="Likewise, or None.")
    b_gate = property(lambda self: self.linear and self.up.bias, doc="Likewise, or None.")
    b_out = property(lambda self: self.down.bias, doc="The parameter: (d_model,).")

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        return self.down.weight.T
