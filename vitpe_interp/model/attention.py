"""Multi-head self-attention. Position enters as angles, a bias or values, whatever the scheme."""

from functools import partial

import torch
from fancy_einsum import einsum
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.model.factored import FactoredMatrix
from vitpe_interp.model.kernels.attention import fused_attention, mix, score, softmax
from vitpe_interp.model.linear import Linear
from vitpe_interp.model.norm import NORMS
from vitpe_interp.model.position.encoding import LayerPosition
from vitpe_interp.model.position.scheme import Heads, Pairs, Stream
from vitpe_interp.precision import widened

_QKV = Float[Tensor, "batch token 3 head d_head"]
_Queries = Float[Tensor, "batch query head d_head"]


class Attention(nn.Module):
    """From the normalised stream to the sum of the heads' outputs."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.qkv = Linear(cfg.d_model, 3 * cfg.d_model)
        # Private, since an edit inside it would belong to no head's result.
        self.ln = NORMS[cfg.norm](cfg, private=True) if cfg.ln_attn else None
        self.out = Linear(cfg.d_model, cfg.d_model)
        point = partial(HookPoint, head=cfg.n_heads, d_head=cfg.d_head, d_model=cfg.d_model)
        vectors, pairs = "batch token head d_head", "batch head query key"
        self.hook_q, self.hook_k, self.hook_v = point(vectors), point(vectors), point(vectors)
        self.hook_rot_angles = point("batch token head pair", signal="angles", pair=cfg.d_head // 2)
        self.hook_rot_q = point(vectors, signal="angles")
        self.hook_rot_k = point(vectors, signal="angles")
        self.hook_pos_bias = point(pairs, signal="bias")
        self.hook_attn_scores, self.hook_pattern = point(pairs), point(pairs)
        self.hook_pos_values = point(vectors, signal="values")
        self.hook_z = point(vectors)
        self.hook_result = point("batch token head d_model")

    def forward(
        self, x: Stream, position: LayerPosition, run: Run = UNHOOKED, changes: _QKV | None = None
    ) -> Stream:
        z = self.hook_z(self.attend(*self.project(x, position, run, changes), position, run), run)
        out = self.combine(z)
        if self.hook_result.is_hooked(run):  # `out` is their sum already, so add only the change
            results = self.head_results(z)
            out = out + (self.hook_result(results, run) - results).sum(2)
        return out

    def project(
        self, x: Stream, position: LayerPosition, run: Run, changes: _QKV | None = None
    ) -> tuple[Heads, Heads, Heads, Pairs | None]:
        """The rotated queries and keys, the values, and what is added to the scores.

        `changes` is what edits of single heads' inputs add to q, k and v.
        """
        qkv = self.qkv(x).unflatten(-1, (3, self.cfg.n_heads, -1))
        q, k, v = (qkv if changes is None else qkv + changes.to(qkv)).unbind(2)
        q, k, v = self.hook_q(q, run), self.hook_k(k, run), self.hook_v(v, run)
        rot_q, rot_k = q, k
        if position.has("angles"):
            rot_q, rot_k = position.rotate(q, k, self.hook_rot_angles(position.angles(), run))
            rot_q, rot_k = self.hook_rot_q(rot_q, run), self.hook_rot_k(rot_k, run)
        bias = self.hook_pos_bias(position.bias(q, k), run) if position.has("bias") else None
        return rot_q, rot_k, v, position.masked(bias, q)

    def attend(
        self, q: _Queries, k: Heads, v: Heads, bias: Pairs | None, position: LayerPosition, run: Run
    ) -> _Queries:
        """Each head's mix of the values."""
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        is_hooked = self.hook_attn_scores.is_hooked(run) or self.hook_pattern.is_hooked(run)
        if not (is_hooked or position.has("values")):
            return fused_attention(q, k, v, bias).transpose(1, 2)
        scores = self.hook_attn_scores(score(q, k, bias), run)
        pattern = self.hook_pattern(softmax(scores, v.dtype), run)
        z = mix(pattern, v).transpose(1, 2)
        if position.has("values"):
            z = z + self.hook_pos_values(position.values(pattern).to(z), run)
        return z

    def combine(self, z: Float[Tensor, "*rows head d_head"]) -> Float[Tensor, "*rows d_model"]:
        """The sum of the heads' outputs, and the bias."""
        z = z.flatten(-2)
        out: Tensor = self.out(z if self.ln is None else self.ln(z.to(self.ln.weight.dtype)))
        return out

    def head_results(
        self, z: Float[Tensor, "*rows head d_head"]
    ) -> Float[Tensor, "*rows head d_model"]:
        """Each head's output, before the bias and any LayerScale. `ln` keeps its scale frozen."""
        W_O = self.W_O.to(z)
        if (ln := self.ln) is not None:
            W_O = ln.centre(self.out.weight.to(z) * ln.weight.to(z)).T.reshape_as(W_O)
            z = z / ln.scale(ln.centre(widened(z.flatten(-2))))[..., None].to(z)
        pattern = "... head d_head, head d_head d_model -> ... head d_model"
        result: Tensor = einsum(pattern, z, W_O)
        return result

    def _weight(self, which: int) -> Float[Tensor, "head d_model d_head"]:
        return torch.unflatten(self.qkv.weight, 0, (3, self.cfg.n_heads, -1))[which].mT

    W_Q = property(lambda self: self._weight(0), doc="A view: (head, d_model, d_head).")
    W_K = property(lambda self: self._weight(1), doc="A view: (head, d_model, d_head).")
    W_V = property(lambda self: self._weight(2), doc="A view: (head, d_model, d_head).")

    def _bias(self, which: int) -> Float[Tensor, "head d_head"]:
        return torch.unflatten(self.qkv.bias, 0, (3, self.cfg.n_heads, -1))[which]

    b_Q = property(lambda self: self._bias(0), doc="A view: (head, d_head).")
    b_K = property(lambda self: self._bias(1), doc="A view: (head, d_head).")
    b_V = property(lambda self: self._bias(2), doc="A view: (head, d_head).")
    b_O = property(lambda self: self.out.bias, doc="The parameter: (d_model,).")

    QK = property(lambda self: FactoredMatrix(self.W_Q, self.W_K.mT), doc="Without ln1's gain.")
    OV = property(lambda self: FactoredMatrix(self.W_V, self.W_O), doc="Likewise, and LayerScale.")

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return torch.unflatten(self.out.weight.T, 0, (self.cfg.n_heads, -1))
