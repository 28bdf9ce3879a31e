"""Live modules: taking off their wrappers, and refusing edits that a copy would silently lose."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from inspect import isfunction
from typing import Any, TypeVar

import torch
from torch import nn

from vitpe_interp.checkpoints.files import FOR_BARE_WEIGHTS
from vitpe_interp.checkpoints.layout import unsupported
from vitpe_interp.config import Nonlinearity

_LIBRARIES = ("torch", "timm", "transformers", "torchvision", "open_clip")
_ACTIVATIONS: dict[str, Nonlinearity] = {
    "GELU": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELU": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Swish": "silu",
}

_Value = TypeVar("_Value")


def library_of(code: object) -> str:
    """The package that defines a class or a function."""
    return str(getattr(code, "__module__", "")).partition(".")[0]


def unwrapped(module: Any) -> nn.Module:
    """The model inside torch.compile, DataParallel, DistributedDataParallel or a moving average.

    A user's own wrapper may compute anything, so it stays on.
    """
    if isinstance(module, nn.Module):
        _require_no_hooks("", module)
    if library_of(type(module)) in ("torch", "timm") and not isinstance(module, nn.Sequential):
        for name in ("_orig_mod", "module", "ema"):
            if isinstance(inner := getattr(module, name, None), nn.Module):
                return unwrapped(inner)
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"from_model takes a PyTorch module, not {type(module).__name__}. A name "
            f"or a folder goes to from_pretrained. {FOR_BARE_WEIGHTS}"
        )
    return module


def require_no_adapter(module: nn.Module) -> None:
    if any(library_of(type(part)) == "peft" for part in module.modules()):
        raise ValueError(
            "It has a PEFT adapter, such as LoRA. Merge that into the weights: "
            "HookedViT.from_model(peft_model.merge_and_unload()), where peft_model is a "
            "peft.PeftModel, as from peft.PeftModel.from_pretrained(base, adapter)."
        )


def require_no_added_code(module: nn.Module) -> None:
    """Only weights and settings are copied, so any code of the user's would be left behind."""
    for path, part in module.named_modules():
        _require_no_hooks(path, part)
        if library_of(type(part)) not in _LIBRARIES:
            raise ValueError(
                f"Its {path} is a {type(part).__name__}, a class that may compute anything. "
                "Put the library's own part back."
            )
        for name, value in vars(part).items():
            original = getattr(type(part), name, None)
            if isfunction(original) and value != original.__get__(part):
                raise ValueError(
                    f"{_describe(path)} has its `{name}` replaced, which a copy cannot keep. "
                    f"Restore it with `del part.{name}`, and make the change with a hook instead."
                )


def kind(part: object) -> str:
    """A part's class name. One from outside the known libraries gets its module's name too."""
    cls = type(part)
    return cls.__name__ if library_of(cls) in _LIBRARIES else f"{cls.__module__}.{cls.__name__}"


def require_kind(option: str, part: object, *kinds: str) -> None:
    if kind(part) not in kinds:
        raise unsupported(option, kind(part))


def require_parts(module: nn.Module, kinds: Mapping[str, str]) -> None:
    """Refuse a part unless the first pattern of `kinds` that matches its path lists its class."""
    for path, part in list(module.named_modules(remove_duplicate=False))[1:]:
        known = next((names for key, names in kinds.items() if fnmatchcase(path, key)), "")
        require_kind(f"Its {path}", part, *known.split())
        if getattr(part, "add_zero_attn", False):
            raise unsupported(f"Its {path}.add_zero_attn", True)


def the_same(option: str, values: Iterable[_Value]) -> _Value:
    """The one value that a setting has in all parts."""
    found = list(dict.fromkeys(values))
    if len(found) != 1:
        raise unsupported(f"More than one {option}", found)
    return found[0]


def activation(part: nn.Module) -> Nonlinearity:
    """Our name for an activation module."""
    require_kind("act_layer", part, *_ACTIVATIONS)
    return "gelu_tanh" if getattr(part, "approximate", None) == "tanh" else _ACTIVATIONS[kind(part)]


def patch_size(conv: Any) -> int:
    """The side of the patches that a convolution embeds."""
    if conv.in_channels != 3:
        raise unsupported("in_chans", conv.in_channels)
    if conv.kernel_size[0] != conv.kernel_size[1]:
        raise unsupported("patch_size", conv.kernel_size)
    if conv.stride != conv.kernel_size or any(conv.padding):
        raise unsupported("The patch projection's (stride, padding)", (conv.stride, conv.padding))
    return int(conv.kernel_size[0])


def require_fresh_buffers(path: str, part: nn.Module, reset_copy: Callable[[], nn.Module]) -> None:
    """Buffers outside the state dict, such as rotary frequencies, are rebuilt and not copied."""
    stored = part.state_dict()
    buffers = {name: b for name, b in part.named_buffers(recurse=False) if name not in stored}
    if not buffers:
        return
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        fresh = reset_copy()
    for name, found in buffers.items():
        rounding = max(torch.finfo(found.dtype).eps, 1e-5) if found.is_floating_point() else 0
        expected = fresh.get_buffer(name).to(found)
        if found.shape != expected.shape or not found.allclose(expected, rounding, rounding):
            raise ValueError(
                f"Its buffer {path}.{name} is not what its settings give: it was edited, or was "
                "rounded by a stay in half precision. Load the state dict into a new module."
            )


def _require_no_hooks(path: str, part: nn.Module) -> None:
    hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
    # transformers leaves hooks of its own behind, which only record outputs.
    if any(library_of(hook) != "transformers" for hook in hooks):
        raise ValueError(
            f"{_describe(path)} has a PyTorch hook, which a copy cannot keep. Remove it with "
            "handle.remove(), and hook the HookedViT instead, with its add_hook or a "
            "module's register_forward_hook."
        )


def _describe(path: str) -> str:
    return f"Its {path}" if path else "The module"
