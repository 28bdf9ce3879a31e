"""Multi-head self-attention. Position enters through three calls, whatever the scheme."""

import einops
import torch
from fancy_einsum import einsum
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.table import HookTable
from vitpe_interp.model.layers import Linear
from vitpe_interp.model.mixing import attend, mix, score, softmax
from vitpe_interp.model.position.encoding import LayerPosition
from vitpe_interp.model.position.scheme import Heads, Pairs


class Attention(nn.Module):
    """Step by step only where this layer's scores or pattern is wanted."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.qkv = Linear(cfg.d_model, 3 * cfg.d_model)
        self.out = Linear(cfg.d_model, cfg.d_model)

    def forward(
        self,
        x: Float[Tensor, "batch token d_model"],
        position: LayerPosition,
        hooks: HookTable,
        prefix_only: bool,
    ) -> Float[Tensor, "batch _token head d_head"]:
        """Each head's mix of values, `z`. With `prefix_only`, it may leave out the patches'."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.cfg.n_heads, -1)).unbind(2)
        q, k, v = hooks("hook_q", q), hooks("hook_k", k), hooks("hook_v", v)
        rot_q, rot_k = position.rotate(q, k, hooks)
        bias = self._masked(position.bias(q, k, hooks), q)
        rot_q, rot_k, v = rot_q.transpose(1, 2), rot_k.transpose(1, 2), v.transpose(1, 2)

        if not (hooks.wants("hook_attn_scores", "hook_pattern") or position.reads_pattern):
            if prefix_only and not hooks.wants("hook_z"):
                rot_q = rot_q[:, :, : self.cfg.n_prefix]
                bias = None if bias is None else bias[:, :, : self.cfg.n_prefix]
            return hooks("hook_z", attend(rot_q, rot_k, v, bias).transpose(1, 2))

        scores = hooks("hook_attn_scores", score(rot_q, rot_k, bias))
        spare = hooks.may_overwrite("hook_attn_scores", scores)
        pattern = hooks("hook_pattern", softmax(scores, v.dtype, spare))
        return hooks("hook_z", position.add_values(mix(pattern, v).transpose(1, 2), pattern, hooks))

    def project(self, z: Heads, hooks: HookTable) -> Float[Tensor, "batch token d_model"]:
        """The sum of the heads' outputs, and the bias."""
        if not hooks.wants("hook_result"):
            out: Tensor = self.out(z.flatten(2))
            return out
        return hooks("hook_result", self.head_results(z)).sum(2) + self.out.bias

    def head_results(
        self, z: Float[Tensor, "*rows head d_head"]
    ) -> Float[Tensor, "*rows head d_model"]:
        """Each head's output, before the bias and any LayerScale."""
        pattern = "... head d_head, head d_head d_model -> ... head d_model"
        result: Tensor = einsum(pattern, z, self.W_O.to(z))
        return result

    def _masked(self, bias: Pairs | None, q: Heads) -> Pairs | None:
        if not self.cfg.causal:
            return bias
        key = torch.arange(q.shape[1], device=q.device)
        query, n_prefix = key[:, None], self.cfg.n_prefix
        hidden = (query >= n_prefix) & ((key > query) | (key < n_prefix))
        bias = q.new_zeros(1, 1, *hidden.shape) if bias is None else bias
        return bias.masked_fill(hidden, -torch.inf)

    def _projection(self, which: int) -> Float[Tensor, "head d_model d_head"]:
        pattern = "(qkv head d_head) d_model -> qkv head d_model d_head"
        return einops.rearrange(self.qkv.weight, pattern, qkv=3, head=self.cfg.n_heads)[which]

    @property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self._projection(0)

    @property
    def W_K(self) -> Float[Tensor, "head d_model d_head"]:
        return self._projection(1)

    @property
    def W_V(self) -> Float[Tensor, "head d_model d_head"]:
        return self._projection(2)

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        pattern = "d_model (head d_head) -> head d_head d_model"
        return einops.rearrange(self.out.weight, pattern, head=self.cfg.n_heads)
