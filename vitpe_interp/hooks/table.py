"""The hooks of one call, as an immutable table that the forward pass consults."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vitpe_interp.hooks.point import Hook, HookFn


class Finished(Exception):
    """Unwinds a pass that has fired the last point anyone reads."""


@dataclass(eq=False)
class Chain:
    """Everything that happens at one point: edits, then readers; later, edits of the gradient.

    Each edit gets a copy, so that nothing it does in place can reach the weights, another row, the
    caller's input or a cache. Readers get the tensor itself and must leave it alone.
    """

    hook: Hook
    edits: list[HookFn] = field(default_factory=list)
    readers: list[HookFn] = field(default_factory=list)
    grad_edits: list[HookFn] = field(default_factory=list)
    needs_grad: bool = False
    is_last: bool = False
    only_copied: bool = False  # so it may be shown a few rows at a time, and overwritten after

    @property
    def in_graph(self) -> bool:
        """Whether anyone wants the gradient here."""
        return self.needs_grad or bool(self.grad_edits)

    def fire(self, tensor: Tensor) -> Tensor:
        tensor = self._edited(self.edits, tensor)
        if self.in_graph:
            # A node of its own: two points can pass on one tensor, and a frozen model has no graph.
            tensor = tensor.view_as(tensor) if tensor.requires_grad else tensor.clone()
            tensor.requires_grad_()
            if self.grad_edits:
                tensor.register_hook(lambda grad: self._edited(self.grad_edits, grad))
        for read in self.readers:
            read(tensor, self.hook)
        if self.is_last:
            raise Finished
        return tensor

    def _edited(self, edits: list[HookFn], tensor: Tensor) -> Tensor:
        for edit in edits:
            copy = tensor.clone(memory_format=torch.contiguous_format)
            result = edit(copy, self.hook)
            tensor = copy if result is None else self._checked(edit, result, tensor)
        return tensor

    def _checked(self, edit: HookFn, result: object, original: Tensor) -> Tensor:
        who = f"The hook {getattr(edit, '__qualname__', edit)} at {self.hook.name}"
        if not isinstance(result, Tensor):
            raise TypeError(f"{who} returned a {type(result).__name__}, not a tensor or None.")
        axes = self.hook.axes
        if result.ndim != original.ndim or any(
            got != expected and axis not in ("height", "width")
            for axis, got, expected in zip(axes, result.shape, original.shape, strict=True)
        ):
            raise ValueError(
                f"{who} returned shape {tuple(result.shape)}. "
                f"Expected {tuple(original.shape)}: ({', '.join(axes)})."
            )
        return result.to(original)


@dataclass(frozen=True, eq=False)
class HookTable:
    """Maps the name of each point in use to its chain. Any other point costs a dict lookup."""

    chains: Mapping[str, Chain]

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """Fire the point `name`, and return what the pass goes on with."""
        return self.chains[name].fire(tensor) if name in self.chains else tensor

    def shared(self, name: str, tensor: Tensor, batch_size: int) -> Tensor:
        """Fire a point whose tensor may have a single row that stands for the whole batch."""
        if name not in self.chains:
            return tensor
        return self(name, tensor.expand(batch_size, *tensor.shape[1:]))

    def wants(self, *names: str) -> bool:
        """Whether any of these points is in use."""
        return any(name in self.chains for name in names)

    def acts_at(self, name: str) -> bool:
        """Whether this point is edited or differentiated, and not only read."""
        chain = self.chains.get(name)
        return chain is not None and (bool(chain.edits) or chain.in_graph)

    def may_overwrite(self, name: str, fired: Tensor) -> bool:
        """Whether neither a hook nor autograd still needs the tensor that this point gave."""
        chain = self.chains.get(name)
        return not fired.requires_grad and (chain is None or chain.only_copied)

    def within(self, owner: str) -> "HookTable":
        """The points of a submodule, by their local names."""
        prefix = owner + "."
        return HookTable(
            {name[len(prefix) :]: c for name, c in self.chains.items() if name.startswith(prefix)}
        )

    def without(self, *names: str) -> "HookTable":
        """The table less these points."""
        return HookTable({name: c for name, c in self.chains.items() if name not in names})


NO_HOOKS = HookTable({})
