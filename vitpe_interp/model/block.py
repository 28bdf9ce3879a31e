"""One pre-norm Transformer block."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.model.attention import Attention
from vitpe_interp.model.head_inputs import head_changes
from vitpe_interp.model.mlp import MLP
from vitpe_interp.model.norm import NORMS
from vitpe_interp.model.position.encoding import LayerPosition, axis_gain_point
from vitpe_interp.model.position.scheme import Stream


class Block(nn.Module):
    """Attention and then an MLP, each added to the stream. Subclass it to change or watch either.

    The network fires `hook_resid_pre` and `hook_resid_post` around `forward`, so they hold the
    stream whatever a subclass does.

    Args:
        cfg: The model's config.
    """

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        stream = partial(HookPoint, "batch token d_model", d_model=cfg.d_model)
        self.hook_resid_pre, self.axis_gain = stream(), axis_gain_point(cfg)
        self.attention_input = stream(private=True)  # of all the heads, and not of the stream
        axes = "batch token head d_model"
        own = partial(HookPoint, axes, on_request=True, head=cfg.n_heads, d_model=cfg.d_model)
        self.hook_q_input, self.hook_k_input, self.hook_v_input = own(), own(), own()
        self.ln1, self.attn = NORMS[cfg.norm](cfg), Attention(cfg)
        self.hook_attn_out, self.hook_resid_mid = stream(), stream()
        self.hook_mlp_in = stream(on_request=True)
        self.ln2, self.mlp = NORMS[cfg.norm](cfg), MLP(cfg)
        self.hook_mlp_out, self.hook_pos_out = stream(), stream(signal="stream")
        self.hook_resid_post = stream()
        self.attn_gain = nn.Parameter(torch.ones(cfg.d_model)) if cfg.layer_scale else None
        self.mlp_gain = nn.Parameter(torch.ones(cfg.d_model)) if cfg.layer_scale else None

    def forward(self, resid_pre: Stream, position: LayerPosition, run: Run = UNHOOKED) -> Stream:
        """The stream after this block, as (batch, token, d_model).

        Args:
            resid_pre: The stream before it, of the same shape.
            position: The signals of position in this layer.
            run: The pass, which every hook point takes.
        """
        resid = self.after_attention(resid_pre, self.attention(resid_pre, position, run), run)
        if position.has("stream"):
            resid = resid + self.hook_pos_out(position.stream(resid_pre, resid), run)
        return resid

    def attention(self, resid_pre: Stream, position: LayerPosition, run: Run) -> Tensor:
        """The first part of `forward`: the norm, and the sum of the heads' outputs."""
        x = self.attention_input(resid_pre, run)
        own: dict[int, Tensor] = {}  # the inputs that are edited
        for which, point in enumerate((self.hook_q_input, self.hook_k_input, self.hook_v_input)):
            if point.is_hooked(run):
                inputs = point(x[:, :, None].expand(-1, -1, point.sizes["head"], -1), run)
                own |= {which: inputs} if point.is_edited(run) else {}
        normed = self.ln1(x, run)
        changes = [head_changes(self.ln1, self.attn, x, normed, own)] if own else []
        out: Tensor = self.attn(normed, position, run, *changes)
        return out

    def after_attention(self, resid_pre: Stream, attn_out: Stream, run: Run) -> Stream:
        """The part of `forward` that takes each token by itself: add `attn_out`, then the MLP's."""
        attn_out = self.hook_attn_out(_written(attn_out, self.attn_gain, run), run)
        resid_mid = self.hook_resid_mid(resid_pre + attn_out, run)
        mlp_out = self.mlp(self.ln2(self.hook_mlp_in(resid_mid, run), run), run)
        return resid_mid + self.hook_mlp_out(_written(mlp_out, self.mlp_gain, run), run)


def _written(out: Stream, gain: Tensor | None, run: Run) -> Stream:
    return F.dropout(out if gain is None else out * gain, run.dropout)
