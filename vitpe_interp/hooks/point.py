"""A named place in the forward pass."""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxtyping import Shaped
from torch import Tensor

from vitpe_interp.habits import no_attribute
from vitpe_interp.token_layout import TokenLayout

if TYPE_CHECKING:
    from vitpe_interp.hooks.run import Run

TOKEN_AXES = ("token", "query", "patch")  # those that a slice or a region of tokens acts on
_SIZED_BY_THE_PASS = ("batch", "key", "merged", "height", "width", *TOKEN_AXES)

_declarations = itertools.count()


class HookPoint:
    """A place where an activation can be read and edited. A module declares it, and calls it.

    Args:
        axes: What each axis counts, as words. The pass gives the sizes of `batch`, `token`,
            `patch`, `query` and `key`, and of `merged`: the patches over `patches_per_merged`.
        sizes: The size of each other axis.
        signal: A signal of position, such as `"bias"`. Only layers that have it get the point.
        private: Leave it out of `model.hook_dict`.
        on_request: Leave it out of the default cache, and of filter functions that match its name
            only in passing, as `"hook_q" in name` does `hook_q_input`.

    Attributes:
        name: Its path in the model, such as `blocks.3.attn.hook_z`.
        axes: Such as `("batch", "token", "d_model")`.
        ctx: Scratch space for hooks. It lasts until `model.reset_hooks()`.

    Example:
        ```python
        self.hook_gate = vi.HookPoint("batch token d_model", d_model=cfg.d_model)  # in __init__
        gate = self.hook_gate(gate, run)                                           # in forward
        ```
    """

    def __init__(
        self,
        axes: str,
        *,
        signal: str | None = None,
        private: bool = False,
        on_request: bool = False,
        **sizes: int,
    ) -> None:
        self.name, self.axes, self.sizes = "", tuple(axes.split()), sizes
        self.signal, self.private, self.on_request = signal, private, on_request
        self.ctx: dict[str, Any] = {}
        self.declared_at = next(_declarations)
        if unsized := [axis for axis in self.axes if axis not in (*sizes, *_SIZED_BY_THE_PASS)]:
            raise ValueError(f"Give the size of the axis {unsized[0]!r}, as {unsized[0]}=64.")
        if self.axes[:1] != ("batch",) and not private:
            raise ValueError(f"The first axis of a hook point is 'batch', and these are {axes!r}.")

    def __call__(self, tensor: Tensor, run: "Run") -> Tensor:
        """Show `tensor` to the hooks of `run`, and return what the pass goes on with."""
        return run.fire(self.name, tensor) if run.hooks else tensor

    def is_hooked(self, run: "Run") -> bool:
        """Whether anything reads or edits it in `run`. If not, it need not be computed."""
        return len(run.hooks) > 0 and self.name in run.hooks

    def is_edited(self, run: "Run") -> bool:
        """Whether `run` edits or differentiates it, and does not only read it."""
        return self.is_hooked(run) and run.hooks[self.name].acts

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

    def shape(self, layout: TokenLayout, n_images: int = 1) -> tuple[int, ...]:
        """Its shape for `n_images` with this `layout`. The height and width of pixels are -1."""
        sizes = {"batch": n_images, "patch": layout.n_patches, "height": -1, "width": -1}
        sizes["merged"] = layout.n_patches // self.sizes.get("patches_per_merged", 1)
        sizes |= self.sizes
        return tuple(sizes.get(axis, layout.n_tokens) for axis in self.axes)

    def patches(self, tensor: Tensor, layout: TokenLayout) -> Shaped[Tensor, "batch patch ..."]:
        """A view of the patch tokens in this point's `tensor`, with their axis second."""
        if (axis := self.axis(*TOKEN_AXES)) is None:
            raise ValueError(f"{self.name} has no token axis: its axes are {self.axes}.")
        return tensor.movedim(axis, 1)[:, -layout.n_patches :]

    def width(self, layout: TokenLayout) -> int:
        """How many numbers each token has here."""
        sizes = zip(self.axes, self.shape(layout), strict=True)
        return math.prod(size for axis, size in sizes if axis not in TOKEN_AXES)

    @property
    def n_units(self) -> int:
        """How many neurons, features or channels lie along its last axis."""
        if self.axes[-1] not in self.sizes:
            raise ValueError(f"{self.name} has no units: its axes are {self.axes}.")
        return self.sizes[self.axes[-1]]

    if not TYPE_CHECKING:  # to which every name would then exist

        def __getattr__(self, name):
            raise no_attribute("hook", name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r}, axes={self.axes})"


class Hook(HookPoint):
    """The second argument of every hook function: the point, and the pass that reached it.

    Attributes:
        run: The pass, with its `layout`, `grid`, `n_prefix` and random `draws`.
    """

    def __init__(self, point: HookPoint, run: "Run") -> None:
        vars(self).update(vars(point))
        self.run = run


# Called as fn(tensor, hook). An edit returns the new tensor, or None to keep the one it was given.
HookFn = Callable[..., Any]
