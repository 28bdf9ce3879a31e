"""Streams that remember what their shape does not tell, for `start_at_layer`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vitpe_interp.hooks.point import Hook, HookFn
from vitpe_interp.hooks.run import Run
from vitpe_interp.model.network import Network


class MarkedStream(Tensor):
    """A stream that would pass for one on the native grid with unmoved positions, and is not.

    A tensor of the same width that is made from it has the same mark.
    """

    grid: tuple[int, int]
    positions_moved: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            source = next(t for t in tree_leaves((args, kwargs)) if isinstance(t, cls))

            def marked(out: Tensor) -> Tensor:
                is_like = out.shape[-1:] == source.shape[-1:]
                return _marked(out, source.grid, source.positions_moved) if is_like else out

            return tree_map_only(Tensor, marked, func(*args, **kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


torch.serialization.add_safe_globals([MarkedStream])


def _marked(stream: Tensor, grid: tuple[int, int], positions_moved: bool) -> Tensor:
    if type(stream) is not Tensor:
        return stream
    copy = stream.as_subclass(MarkedStream)
    copy.grid, copy.positions_moved = grid, positions_moved
    return copy


def unmarked(tensor: Any) -> Any:
    return tensor.as_subclass(Tensor) if isinstance(tensor, MarkedStream) else tensor


def handed_out(tensor: Tensor, network: Network, run: Run) -> Tensor:
    """A tensor of `run` for the user: a plain one, unless it is a stream that could be mistaken."""
    plain: Tensor = unmarked(tensor)
    if plain.shape[1:] != (run.layout.n_tokens, network.cfg.d_model):
        return plain
    moved = False
    if run.positions_moved and network.position.is_read_in_blocks:
        own = network.position.unmoved(run.grid, plain.device).coordinates
        moved = run.positions is not None and bool((run.positions.to(own) != own).any())
    native = network.cfg.layout
    misleads = moved or (run.layout != native and run.layout.n_tokens == native.n_tokens)
    return _marked(plain, run.grid, moved) if misleads else plain


class UsersHook:
    """A hook function, which may keep the stream that it is shown."""

    def __init__(self, func: HookFn, network: Network) -> None:
        self.func, self.network = func, network

    def __call__(self, tensor: Tensor, hook: Hook) -> Any:
        return unmarked(self.func(handed_out(tensor, self.network, hook.run), hook))
