"""Weights under TransformerLens's names, as copies that refuse what would silently go wrong."""

from collections.abc import Callable, Iterable
from itertools import product
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vitpe_interp.matmul import is_transformed
from vitpe_interp.model.folding import has_gain
from vitpe_interp.model.network import Network

_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "einsum", "linear", "mm", "bmm", "mv", "dot"}
_PRODUCTS |= {"mul", "__mul__", "__rmul__", "tensordot", "linalg_vecdot"}
_KEEPS_THE_MARK = {"__getitem__", "sum", "mean", "cumsum", "to", "cpu", "float", "double", "detach"}
_KEEPS_THE_MARK |= {"reshape", "view", "flatten", "permute", "transpose", "squeeze", "unsqueeze"}
_KEEPS_THE_MARK |= {"add", "sub", "__add__", "__sub__", "__radd__", "clone", "contiguous"}
_KEEPS_THE_MARK |= {"neg", "__neg__", "div", "__truediv__", "index_select", "t"}


class _Guarded(Tensor):
    """It is saved and copied as a plain tensor."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


class ReadOnly(_Guarded):
    """A copy of weights. Its views are read-only too, and all else made from it is plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            leaves = tree_leaves((args, kwargs))
            copies = [(t, t._version) for t in leaves if isinstance(t, ReadOnly)]
            _require_gain(func, leaves)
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
                kinds = [type(copy) for copy, _ in copies if _memory(tensor) == _memory(copy)]
                return tensor.as_subclass(kinds[0]) if kinds else tensor

            return _still_after_gain(tree_map_only(Tensor, guarded, out), func, leaves)


class AfterGain(_Guarded):
    """Weights that read a norm's output, where that norm has a gain or bias.

    Sums and slices of them keep the mark, as the direction of a logit difference should. A clone
    is plain.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, ReadOnly) for leaf in leaves):
            return ReadOnly.__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            _require_gain(func, leaves)
            return _still_after_gain(func(*args, **kwargs or {}), func, leaves)


class _ReadOnlyAfterGain(ReadOnly, AfterGain):
    pass


def _still_after_gain(out: Any, func: Any, leaves: list[Any]) -> Any:
    is_kept = func.__name__ in _KEEPS_THE_MARK - {"clone"} and isinstance(leaves[0], AfterGain)
    return out.as_subclass(AfterGain) if is_kept and type(out) is Tensor else out


class BeforeGain(_Guarded):
    """A stack that a norm has scaled, and that still lacks the norm's gain and bias.

    It refuses a product with the weights after that norm, which would be wrong and look right.
    Sums and slices of it keep the mark, and all else made from it is plain.

    Attributes:
        readers: The parameters of those weights.
    """

    readers: list[Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, ReadOnly) for leaf in leaves):
            return ReadOnly.__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            _require_gain(func, leaves)
            if func is Tensor.__repr__:
                return repr(args[0].as_subclass(Tensor))
            out, source = func(*args, **kwargs or {}), leaves[0]
            if func.__name__ in _KEEPS_THE_MARK and isinstance(source, cls) and type(out) is Tensor:
                out = out.as_subclass(cls)
                out.readers = source.readers
            return out


def before_gain(stack: Tensor, readers: Iterable[Tensor]) -> Tensor:
    """`stack` as a `BeforeGain`, for a norm whose output these parameters read."""
    if type(stack) is not Tensor:
        return stack
    marked = stack.as_subclass(BeforeGain)
    marked.readers = list(readers)
    return marked


def _require_gain(func: Any, leaves: list[Any]) -> None:
    if func.__name__ not in _PRODUCTS or is_transformed():
        return
    stacks = [leaf for leaf in leaves if isinstance(leaf, BeforeGain)]
    for stack, weight in product(stacks, (leaf for leaf in leaves if isinstance(leaf, Tensor))):
        if isinstance(weight, AfterGain) or _memory(weight) in map(_memory, stack.readers):
            raise ValueError(
                "This stack has been through a norm's scale but not its gain and bias, which these "
                "weights do not hold either, so the product would be wrong. Take the cache and "
                "the weights from model.folded(), or use cache.decompose_qk or cache.logit_attrs."
            )


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def read_only(compute: Callable[[], Tensor], lacks_gain: bool = False) -> Tensor:
    """What `compute` gives, which must be a copy."""
    with torch.set_grad_enabled(torch.is_grad_enabled()), torch.inference_mode(False):
        copy = compute()  # outside inference mode, which would not count its edits
    kind = _ReadOnlyAfterGain if lacks_gain else ReadOnly
    return copy.as_subclass(kind) if type(copy) is Tensor else copy


def stacked(path: str, axes: str, after: str | None = None) -> property:
    """The property that stacks one weight of every block, such as `attn.W_Q` after `ln1`."""

    def stack(network: Network) -> Tensor | None:
        if attrgetter(path)(network.blocks[0]) is None:
            return None
        lacks_gain = after is not None and any(has_gain(getattr(b, after)) for b in network.blocks)
        return read_only(lambda: torch.stack([*map(attrgetter(path), network.blocks)]), lacks_gain)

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
    return read_only(lambda: position(at)[0].clone())
