"""The activation cache, and the analyses that read it."""

from typing import final

from vitpe_interp.model.activations import Activations


@final
class ActivationCache(Activations):
    """What `run_with_cache` recorded. Every entry is a copy that shares nothing.

    Example:
        ```python
        cache["blocks.3.attn.hook_z"], cache["z", 3], cache["pattern", -1]
        cache["scale", 0, "ln1"], cache["pos_embed"], cache.as_grid("resid_pre", 0)
        ```
    """
