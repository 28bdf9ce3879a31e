"""Hashes that tell whether two runs, or two processes, were given the same things.

Stored work is found by these hashes, so a release must not change them. A field that is added to a
config, a recipe, a metric or an intervention needs a default that behaves as before, and
`metadata={"added_later": True}`.
"""

import hashlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

_LIBRARIES = {"vitpe_interp", "torch", "numpy", *sys.stdlib_module_names}
_CONSTANTS = (CodeType, int, float, str, tuple, list, dict, np.ndarray, torch.Tensor)


def fingerprint(value: object) -> str:
    """A hash of a value's whole content, which a `repr` abbreviates, and of a user's own code.

    It is the same in every process and on every device. It covers a function's defaults and
    closure, and not the globals that it reads.
    """
    return _hash(value, ())


def settings_of(value: Any) -> dict[str, Any]:
    """`dataclasses.asdict`, less the fields that were added later and are at their defaults."""
    return {
        name: settings_of(each) if is_dataclass(each) else each
        for name, each in _fields(value).items()
    }


def own_code(cls: type) -> dict[str, object]:
    """The bytecode and the constants of the user's classes among `cls` and its bases."""
    code: dict[str, object] = {}
    for name, member in _own_members(cls).items():
        for wrapped in ("fget", "func", "__func__"):  # properties and static methods
            member = getattr(member, wrapped, member)
        if isinstance(member, FunctionType):
            defaults = [*(member.__defaults__ or ()), *(member.__kwdefaults__ or {}).values()]
            # A dataclass's defaults are in its instances.
            counted = defaults and not (name == "__init__" and is_dataclass(cls))
            member = (member.__code__, defaults) if counted else member.__code__
        is_special = name.startswith("__") and name not in ("__init__", "__call__")
        if isinstance(member, _CONSTANTS) and not is_special:
            code[name] = member
    return code


def _own_members(cls: type) -> dict[str, object]:
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    return {name: member for base in reversed(own) for name, member in vars(base).items()}


def _fields(value: Any) -> dict[str, Any]:
    return {
        spec.name: getattr(value, spec.name)
        for spec in fields(value)
        if not spec.metadata.get("added_later")
        or fingerprint(getattr(value, spec.name)) != fingerprint(spec.default)
    }


def _hash(value: Any, inside: tuple[int, ...]) -> str:
    if id(value) in inside:  # it holds itself, as a recursive function does
        return str(inside.index(id(value)))
    if isinstance(getattr(type(value), "fingerprint", None), cached_property):  # `Images`
        return str(value.fingerprint)
    of = partial(_hash, inside=(*inside, id(value)))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if hasattr(type(value), "__array__") and not isinstance(value, np.generic):
        array = np.asarray(value)
        cells = of(array.tolist()).encode() if array.dtype == object else array.tobytes()
        content = repr(array.shape).encode() + cells
    elif (parts := _parts(value)) is not None:
        content = of(parts).encode()
    elif is_dataclass(type(value)):
        content = (type(value).__name__ + of(list(_fields(value).values()))).encode()
    elif isinstance(value, CodeType):
        content = value.co_code + of([value.co_consts, value.co_names]).encode()
    elif isinstance(value, frozenset | set):
        content = " ".join(sorted(map(of, value))).encode()
    elif isinstance(value, list | tuple):
        content = " ".join(map(of, value)).encode()
    else:
        content = repr(value.type if isinstance(value, torch.device) else value).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _parts(value: Any) -> list[Any] | None:
    """What a mapping, a function or a user's object is made of."""
    kind = type(value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, FunctionType):
        closure = [held for cell in value.__closure__ or () for held in _held(cell)]
        keywords = sorted((value.__kwdefaults__ or {}).items())
        return [value.__code__, value.__defaults__, closure, *keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, torch.nn.Module):
        return [repr(value), value.state_dict(), own_code(kind)]
    members = _own_members(kind)
    if members and hasattr(value, "__dict__") and not isinstance(value, type):
        cached = {name for name, each in members.items() if isinstance(each, cached_property)}
        state = {name: each for name, each in vars(value).items() if name not in cached}
        return [kind.__name__, state, own_code(kind)]
    return None


def _held(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # a variable that has no value yet
        return [cell.cell_contents]
    return []
