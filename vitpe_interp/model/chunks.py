"""How many images a block takes at a time.

On the CPU it takes a few. The allocator then reuses its temporaries; larger ones come fresh from
the system each time, and page faults take a fifth of the pass.
"""

import torch

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.table import HookTable
from vitpe_interp.model.position.encoding import LayerPosition
from vitpe_interp.model.position.scheme import Stream

_CHUNK_VALUES = 2**21 + 2**19  # in the largest temporary


def count_chunks(
    cfg: HookedViTConfig, stream: Stream, position: LayerPosition, inside: HookTable
) -> int:
    """Into how many parts to split `stream` for a block with the hooks `inside`."""
    divisible = all(chain.only_copied for chain in inside.chains.values())
    if not (stream.is_cpu and divisible) or torch.is_grad_enabled():
        return 1
    n_images, n_tokens, _ = stream.shape
    holds_scores = (
        position.reads_pattern
        or any(scheme.bias_per_image for scheme in position.providers["bias"])
        or inside.wants("attn.hook_attn_scores", "attn.hook_pattern")
    )
    widest = max(cfg.d_mlp, cfg.n_heads * n_tokens if holds_scores else 0)
    # Every chunk reads all the weights. Where they are large and temporaries few, take more.
    roomy = not inside.chains and 2 * cfg.d_model * cfg.d_mlp > _CHUNK_VALUES
    at_once = max(1, (2 if roomy else 1) * _CHUNK_VALUES // (n_tokens * widest))
    return -(-n_images // at_once)
