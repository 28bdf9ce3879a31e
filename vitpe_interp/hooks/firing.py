"""What happens when a pass reaches a point that is hooked."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from vitpe_interp.hooks.point import Hook, HookFn, HookPoint


@dataclass(eq=False)
class PointHooks:
    """One call's hooks at one point: edits, then readers; later, edits of the gradient.

    Each edit gets a copy, so that nothing it does in place can reach the weights, another row, the
    caller's input or a cache. Readers get the tensor itself and must leave it alone.
    """

    point: HookPoint
    edits: list[HookFn] = field(default_factory=list)
    readers: list[HookFn] = field(default_factory=list)
    grad_edits: list[HookFn] = field(default_factory=list)
    needs_grad: bool = False
    has_fired: bool = False

    @property
    def acts(self) -> bool:
        """Whether the point is edited or differentiated, and not only read."""
        return self.needs_grad or bool(self.edits or self.grad_edits)

    def fire(self, tensor: Tensor, hook: Hook) -> Tensor:
        if self.has_fired:
            raise ValueError(f"{hook.name} fired twice in a pass. Declare a point for each use.")
        self.has_fired = True
        tensor = _edited(self.edits, _as_declared(tensor, hook), hook)
        if self.needs_grad or self.grad_edits:
            # A node of its own: two points can pass on one tensor, and a frozen model has no graph.
            tensor = tensor.view_as(tensor) if tensor.requires_grad else tensor.clone()
            tensor.requires_grad_()
            if self.grad_edits:
                tensor.register_hook(lambda grad: _edited(self.grad_edits, grad, hook))
        for read in self.readers:
            read(tensor, hook)
        return tensor


def _as_declared(tensor: Tensor, hook: Hook) -> Tensor:
    """In a signal of position, one row may stand for every image, or for every head."""
    shape = hook.shape(hook.run.layout, len(hook.run.given))
    if tensor.shape == shape:
        return tensor
    if tensor.ndim == len(shape) and all(
        size in (got, -1) or (got == 1 and axis in ("batch", "head", "pair"))
        for axis, got, size in zip(hook.axes, tensor.shape, shape, strict=True)
    ):
        return tensor.expand(shape)
    raise ValueError(
        f"{hook.name} was declared as ({', '.join(hook.axes)}), which is {shape} in this pass, and "
        f"was called with shape {tuple(tensor.shape)}."
    )


def _edited(edits: list[HookFn], tensor: Tensor, hook: Hook) -> Tensor:
    for edit in edits:
        copy = tensor.clone(memory_format=torch.contiguous_format)
        result = edit(copy, hook)
        tensor = copy if result is None else _checked(edit, result, tensor, hook)
    return tensor


def _checked(edit: HookFn, result: object, original: Tensor, hook: Hook) -> Tensor:
    if not isinstance(result, Tensor):
        kind = type(result).__name__
        raise TypeError(f"{_named(edit, hook)} returned a {kind}, not a tensor or None.")
    if result.ndim != original.ndim or any(
        got != expected and axis not in ("height", "width")
        for axis, got, expected in zip(hook.axes, result.shape, original.shape, strict=True)
    ):
        raise ValueError(
            f"{_named(edit, hook)} returned shape {tuple(result.shape)}. "
            f"Expected {tuple(original.shape)}: ({', '.join(hook.axes)})."
        )
    return result.to(original)


def _named(edit: HookFn, hook: Hook) -> str:
    while hasattr(edit, "func"):  # a partial, whose arguments may be huge to print
        edit = edit.func
    return f"The hook {getattr(edit, '__qualname__', type(edit).__name__)} at {hook.name}"
