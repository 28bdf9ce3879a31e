"""Moving the gains and biases of norms, and LayerScale, into the linear maps beside them."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.model.network import Network
from vitpe_interp.model.norm import Norm
from vitpe_interp.model.pooling import AttentionPool, Merger
from vitpe_interp.model.rebuilding import require_as_configured
from vitpe_interp.precision import widened

_Model = TypeVar("_Model", bound=Network)


def has_gain(norm: object) -> bool:
    """Whether a norm does more than centre and divide."""
    return isinstance(norm, Norm) and bool((norm.weight != 1).any() or norm.bias.any())


def reading(norm: Norm, weight: Float[Tensor, "*outputs width"]) -> Float[Tensor, "*outputs width"]:
    """What `weight` makes of a norm's input, but for the scale.

    Centring is symmetric, so the weight can take it in place of the input.
    """
    return norm.centre(widened(weight) * norm.weight.to(weight.device))


def final_reader(model: Network) -> Any:
    """The linear map that reads the final norm's output, or None if that is the model's output."""
    if isinstance(model.pool, Merger):
        return model.pool.up
    if isinstance(model.pool, AttentionPool) and not model.cfg.pool_before_norm:
        return model.pool.kv
    return model.projection or model.head


@torch.no_grad()
def folded(original: _Model, final_norm: bool) -> _Model:
    """`HookedViT.folded`."""
    require_as_configured(original, "Folding needs")
    model = copy.deepcopy(original)
    for block in model.blocks:
        attn, mlp = block.attn, block.mlp
        _fold(block.ln1, attn.qkv)
        _fold(attn.ln, attn.out)
        _fold(block.ln2, mlp.up, mlp.linear)
        _fold(mlp.ln, mlp.down)
        for gain, writer in ((block.attn_gain, attn.out), (block.mlp_gain, mlp.down)):
            if gain is not None:
                writer.weight.copy_(widened(writer.weight) * gain[:, None])
                writer.bias.copy_(widened(writer.bias) * gain)
        block.attn_gain = block.mlp_gain = None
    if isinstance(model.pool, AttentionPool) and model.cfg.d_pool_mlp:
        _fold(model.pool.ln, model.pool.up)
    model.cfg = replace(model.cfg, layer_scale=False)
    # A cosine head divides by the length of what it reads, so no gain can pass through it.
    reader = final_reader(model)
    is_linear = reader is not None and not (reader is model.head and model.cfg.cosine_head)
    if final_norm and is_linear and has_gain(model.ln_final):
        _fold(model.ln_final, reader)
        model.cfg = replace(model.cfg, final_norm_folded=True)
    return model


def _fold(norm: Norm | None, *readers: Any) -> None:
    if norm is None:
        return
    for reader in filter(None, readers):
        # A head or merger may read several normalised vectors, side by side.
        weight = widened(reader.weight).unflatten(1, (-1, len(norm.weight)))
        reader.bias.copy_(reader.bias + (weight * norm.bias).sum((1, 2)))
        reader.weight.copy_(reading(norm, weight).flatten(1))
    norm.weight.fill_(1)
    norm.bias.zero_()
