"""Weights under TransformerLens's names, as copies that refuse an edit which would do nothing."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vitpe_interp.model.network import Network


class ReadOnly(Tensor):
    """A copy of weights. Its views are read-only too, and all else made from it is plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            copies = [(t, t._version) for t in tree_leaves((args, kwargs)) if isinstance(t, cls)]
            out = func(*args, **kwargs or {})
            is_setter = func.__name__ in ("__set__", "requires_grad_")
            if is_setter or any(copy._version != version for copy, version in copies):
                raise ValueError(
                    "This is a copy of the weights, so editing it would not change the model. Edit "
                    "the views in model.blocks[i].attn and .mlp, use vi.ScalePE or a hook at "
                    "'pos_embed' for a computed W_pos, or take a .clone() for your own use."
                )
            if func is Tensor.numpy:
                out.flags.writeable = False

            def guarded(tensor: Tensor) -> Tensor:
                is_view = any(_memory(tensor) == _memory(copy) for copy, _ in copies)
                return tensor.as_subclass(cls) if is_view else tensor

            return tree_map_only(Tensor, guarded, out)

    def __reduce_ex__(self, protocol: Any) -> Any:  # saved and copied as a plain tensor
        return self.as_subclass(Tensor).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _read_only(compute: Callable[[], Tensor]) -> Tensor:
    with torch.set_grad_enabled(torch.is_grad_enabled()), torch.inference_mode(False):
        copy = compute()  # outside inference mode, which would not count its edits
    return copy.as_subclass(ReadOnly) if type(copy) is Tensor else copy


def stacked(path: str, axes: str) -> property:
    """The property that stacks one weight of every block, such as `attn.W_Q`."""

    def stack(network: Network) -> Tensor:
        return _read_only(lambda: torch.stack(list(map(attrgetter(path), network.blocks))))

    return property(stack, doc=f"A read-only stack of `blocks[i].{path}`: (layer, {axes}).")


def position_table(network: Network) -> Tensor:
    """The additive position at `cfg.stored_grid`, as (token, d_model), prefix rows first.

    It is the parameter itself where one learned table holds all of it, and read-only otherwise.
    """
    position, cfg = network.position, network.cfg
    tables = position.providers("embed")
    if [table.name for table in tables] == ["learned"] and cfg.prefix_position == "learned":
        return tables[0].get_parameter("table")
    at = position.unmoved(cfg.stored_grid, network.prefix_tokens.device)
    return _read_only(lambda: position(at)[0].clone())
