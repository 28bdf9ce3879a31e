"""Streams that remember what their shape does not tell, for `start_at_layer`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vitpe_interp.hooks.run import Run
from vitpe_interp.model.network import Network


class MarkedStream(Tensor):
    """A stream that would pass for one on the native grid with unmoved positions, and is not.

    A tensor that is made from it, with as many tokens and channels, has the same mark.
    """

    grid: tuple[int, int]
    positions_moved: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            out = func(*args, **kwargs or {})
            source = next(t for t in tree_leaves((args, kwargs)) if isinstance(t, cls))
            if type(out) is not Tensor or out.shape[-2:] != source.shape[-2:]:
                return out
            return _marked(out, source.grid, source.positions_moved)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


torch.serialization.add_safe_globals([MarkedStream])


def _marked(stream: Tensor, grid: tuple[int, int], positions_moved: bool) -> Tensor:
    copy = stream.as_subclass(MarkedStream)
    copy.grid, copy.positions_moved = grid, positions_moved
    return copy


def handed_out(stream: Tensor, network: Network, run: Run) -> Tensor:
    """A stream of `run` for the user: a plain tensor, unless it could be taken for another."""
    stream = stream.as_subclass(Tensor) if isinstance(stream, MarkedStream) else stream
    native = network.cfg.layout
    moved = run.positions_moved and network.position.is_read_in_blocks
    misleads = moved or (run.layout != native and run.layout.n_tokens == native.n_tokens)
    return _marked(stream, run.grid, moved) if misleads and type(stream) is Tensor else stream
