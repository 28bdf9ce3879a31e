"""Faster ways through a block, which are taken only where nothing could see inside it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.model.block import Block
from vitpe_interp.model.kernels.attention import windowed_attention
from vitpe_interp.model.network import Network
from vitpe_interp.model.position.encoding import LayerPosition
from vitpe_interp.model.position.scheme import PositionScheme, Stream

_CHUNK_VALUES = 2**21 + 2**19  # in the largest temporary
_FIRED_BY_THE_NETWORK = ("hook_resid_pre", "axis_gain", "hook_resid_post")
_OF_TORCH = (nn.ModuleList, nn.ModuleDict, nn.Conv2d)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_plain(*modules: nn.Module | None) -> bool:
    """Whether these and their parts are our own, with no PyTorch hook and no replaced `forward`."""
    if any(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS):
        return False
    parts = (part for module in modules if module is not None for part in module.modules())
    return all(
        _is_known(part) and not any(vars(part).get(kind) for kind in (*_HOOKS, "forward"))
        for part in parts
    )


def _is_known(part: nn.Module) -> bool:
    is_ours = type(part).__module__.startswith("vitpe_interp.")
    return is_ours or type(part) in _OF_TORCH or isinstance(part, PositionScheme)


def run_block(
    network: Network, block: Block, x: Stream, position: LayerPosition, run: Run, compiled: bool
) -> Tensor:
    """`block(x, position, run)`, less the patches where nothing will read them again."""
    step: Callable[..., Tensor] = block
    if torch.compiler.is_compiling() or not _is_unwatched(network, block, position, run):
        return step(x, position, run)
    if compiled:
        step = partial(_compiled_forward(), block)
    elif _patches_end_at(network, block, position, run):
        step = partial(_prefix_only, block)
    elif side := _lone_window(network, position):
        step = partial(_by_window, block, side)
    run = replace(UNHOOKED, dropout=run.dropout)  # the same for every block, which share a graph
    if (n_chunks := _count_chunks(network, x, position)) == 1:
        return step(x, position, run)
    return torch.cat([step(part, position, run) for part in x.tensor_split(n_chunks)])


def _is_unwatched(network: Network, block: Block, position: LayerPosition, run: Run) -> bool:
    inside = f"blocks.{position.at.layer}."
    if any(n.startswith(inside) and not n.endswith(_FIRED_BY_THE_NETWORK) for n in run.hooks):
        return False
    return not position.at.moved and is_plain(block, network.position)


@cache
def _compiled_forward() -> Callable[..., Tensor]:
    # Each model, scheme and shape compiles anew, and torch's own limit is 8 for all of them.
    roomy = torch._dynamo.config.patch(recompile_limit=256)
    compiled: Callable[..., Tensor] = roomy(torch.compile(Block.forward))
    return compiled


def _patches_end_at(network: Network, block: Block, position: LayerPosition, run: Run) -> bool:
    if position.at.layer < len(network.blocks) - 1 or run.stop is not None:
        return False
    readout = [getattr(step, "__func__", None) for step in (network.unembed, network.embedding)]
    return (
        readout == [Network.unembed, Network.embedding]
        and is_plain(network.ln_final, network.pool)
        and not (network.pool.reads_patches or position.has("stream"))
        and not block.hook_resid_post.is_hooked(run)
        and not any(name.startswith("ln_final.") for name in run.hooks)
    )


def _prefix_only(block: Block, x: Stream, position: LayerPosition, run: Run) -> Tensor:
    """The patches give their keys and values, and go no further."""
    prefix = slice(position.encoding.n_prefix)
    q, k, v, bias = block.attn.project(block.ln1(x), position, run)
    if not position.has("values"):  # which are computed from the whole pattern
        q, bias = q[:, prefix], None if bias is None else bias[:, :, prefix]
    z = block.attn.attend(q, k, v, bias, position, run)[:, prefix]
    return block.after_attention(x[:, prefix], block.attn.combine(z), run)


def _lone_window(network: Network, position: LayerPosition) -> int | None:
    """The side of this layer's windows, if nothing in the block reaches across them."""
    cfg = network.cfg
    if cfg.n_prefix or cfg.causal or position.schemes.keys() - {"embed", "angles"}:
        return None
    return cfg.window_in(position.at.layer)


def _by_window(block: Block, side: int, x: Stream, position: LayerPosition, run: Run) -> Tensor:
    """No score is computed for a pair that the mask would hide."""
    q, k, v, _ = block.attn.project(block.ln1(x), replace(position, visible=None), run)
    z = windowed_attention(q, k, v, position.at.grid, side)
    return block.after_attention(x, block.attn.combine(z), run)


def _count_chunks(network: Network, x: Stream, position: LayerPosition) -> int:
    """A CPU takes a few images at a time, so that the allocator reuses their temporaries."""
    if not x.is_cpu or torch.is_grad_enabled():
        return 1
    cfg, (n_images, n_tokens, _) = network.cfg, x.shape
    biases = position.schemes.get("bias", [])
    holds_scores = position.has("values") or any(scheme.bias_per_image for scheme in biases)
    widest = max(cfg.d_mlp, cfg.n_heads * n_tokens if holds_scores else 0)
    # Every chunk reads all the weights. Where they are large, take more images.
    room = _CHUNK_VALUES * (2 if 2 * cfg.d_model * cfg.d_mlp > _CHUNK_VALUES else 1)
    return -(-n_images // max(1, room // (n_tokens * widest)))
