"""What an edit of one head's own input does to its queries, keys or values."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.matmul import is_transformed
from vitpe_interp.model.attention import Attention
from vitpe_interp.model.linear import Linear
from vitpe_interp.model.norm import Norm
from vitpe_interp.model.position.scheme import Stream


def head_changes(
    norm: Norm, attn: Attention, shared: Stream, normed: Stream, own: Mapping[int, Tensor]
) -> Float[Tensor, "batch token 3 head d_head"]:
    """What to add to the q, k and v of `normed`, so that each head reads its own input.

    Args:
        norm: The norm before `attn`. Each head's input is normalised by itself.
        attn: The attention.
        shared: The stream that the heads read unless they are edited.
        normed: What the norm made of it in this pass.
        own: The edited inputs, as (batch, token, head, d_model), under 0, 1 or 2 for q, k or v.
    """
    changes = normed.new_zeros(*shared.shape[:2], 3, attn.cfg.n_heads, attn.cfg.d_head)
    plain = norm.forward(shared)  # not through PyTorch's hooks, which see one call a pass
    for which, inputs in own.items():
        heads = _heads_that_matter(inputs, shared)
        if not heads:
            continue
        _require_plain_reading(attn, normed, plain)
        change = norm.forward(inputs[:, :, heads]) - plain[:, :, None]
        weight = (attn.W_Q, attn.W_K, attn.W_V)[which][heads].to(change)
        changes[:, :, which, heads] = torch.einsum("bthd,hde->bthe", change, weight).to(changes)
    return changes


def _heads_that_matter(inputs: Float[Tensor, "batch token head d"], shared: Stream) -> list[int]:
    heads = range(inputs.shape[2])
    if inputs.requires_grad or is_transformed():
        return list(heads)
    return [head for head in heads if not torch.equal(inputs[:, :, head], shared)]


def _require_plain_reading(attn: Attention, normed: Stream, plain: Stream) -> None:
    if type(attn.qkv) not in (Linear, nn.Linear):
        kind = type(attn.qkv).__name__
        raise ValueError(f"One head's input can be edited only if attn.qkv is linear, not {kind}.")
    rounding = max(1e-4, 8 * torch.finfo(plain.dtype).eps)
    if not is_transformed() and (normed - plain).float().norm() > rounding * plain.float().norm():
        raise ValueError(
            "ln1 and a head's own input (q_input, k_input or v_input) are both edited in one "
            "block. Each head normalises its own input, so the edit of ln1 could not reach it. "
            "Edit one of the two, or edit q, k or v."
        )
