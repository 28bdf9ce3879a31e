"""One pre-norm Transformer block."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.table import HookTable
from vitpe_interp.model.attention import Attention
from vitpe_interp.model.layers import MLP, LayerNorm
from vitpe_interp.model.position.encoding import LayerPosition
from vitpe_interp.model.position.scheme import Stream


class Block(nn.Module):
    """From `resid_pre` to `resid_post`. The network fires those two points itself."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.n_prefix = cfg.n_prefix
        self.ln1, self.attn = LayerNorm(cfg), Attention(cfg)
        self.ln2, self.mlp = LayerNorm(cfg), MLP(cfg)
        self.attn_gain = nn.Parameter(torch.ones(cfg.d_model)) if cfg.layer_scale else None
        self.mlp_gain = nn.Parameter(torch.ones(cfg.d_model)) if cfg.layer_scale else None

    def forward(
        self,
        resid_pre: Stream,
        position: LayerPosition,
        hooks: HookTable,
        dropout: float,
        prefix_only: bool,
    ) -> Tensor:
        """With `prefix_only`, nothing reads the patches again, so they stop after attention."""
        attn_hooks = hooks.within("attn")
        z = self.attn(self.ln1(resid_pre, hooks.within("ln1")), position, attn_hooks, prefix_only)
        if prefix_only:
            z, resid_pre = z[:, : self.n_prefix], resid_pre[:, : self.n_prefix]
        attn_out = _written(self.attn.project(z, attn_hooks), self.attn_gain, dropout)
        resid_mid = hooks("hook_resid_mid", resid_pre + hooks("hook_attn_out", attn_out))

        mlp_out = self.mlp(self.ln2(resid_mid, hooks.within("ln2")), hooks.within("mlp"))
        resid_post = resid_mid + hooks("hook_mlp_out", _written(mlp_out, self.mlp_gain, dropout))
        return position.finish(resid_pre, resid_post, hooks)


def _written(out: Stream, gain: Tensor | None, dropout: float) -> Stream:
    out = out if gain is None else out * gain
    return F.dropout(out, dropout) if dropout else out
