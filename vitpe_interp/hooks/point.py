"""A named place in the forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vitpe_interp.hooks.run import Run

TOKEN_AXES = ("token", "query", "patch")  # those that a slice or a region of tokens acts on


@dataclass(frozen=True, eq=False)
class HookPoint:
    """An entry of `model.hook_dict`.

    Attributes:
        name: Such as `blocks.3.attn.hook_z`.
        axes: What each axis of the activation counts, such as `("batch", "token", "d_model")`.
        ctx: Scratch space for hooks. It lasts until `model.reset_hooks()`.
    """

    name: str
    axes: tuple[str, ...]
    ctx: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def block(self) -> int | None:
        """The number of the block that holds this point, if one does."""
        return int(self.name.split(".")[1]) if self.name.startswith("blocks.") else None

    def layer(self) -> int:
        """The number of the block that holds this point."""
        if self.block is None:
            raise ValueError(f"{self.name} is outside the blocks, so it has no layer.")
        return self.block

    def axis(self, *kinds: str) -> int | None:
        """The first axis that counts one of `kinds`, if there is one."""
        return next((index for index, kind in enumerate(self.axes) if kind in kinds), None)


@dataclass(frozen=True, eq=False)
class Hook(HookPoint):
    """The second argument of every hook function: the point, and the pass that reached it."""

    run: Run = field(kw_only=True, repr=False)


# Called as fn(tensor, hook). An edit returns the new tensor, or None to keep the one it was given.
HookFn = Callable[..., Any]
