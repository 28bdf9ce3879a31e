"""Hashes that tell whether two runs, or two processes, were given the same things.

Stored work is found by these hashes, so a release must not change them. A field that is added to a
config, a recipe, a metric or an intervention needs a default that behaves as before, and
`metadata={"added_later": True}`.
"""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, NoneType
from typing import Any

import numpy as np
import torch

from vitpe_interp.user_code import CORE_PACKAGES, closure_of, is_users, outside_values, package_of

_CONSTANTS = (CodeType, int, float, str, tuple, list, dict, np.ndarray, torch.Tensor)
_ATOMS = (NoneType, bool, int, float, complex, str, bytes, CodeType, torch.device)


def fingerprint(value: object) -> str:
    """A hash of a value's whole content, which a `repr` abbreviates, and of a user's own code.

    It is the same in every process and on every device. It covers a function's defaults and
    closure, and the globals that a user's function reads, helper functions and classes included.
    """
    return _hash(value, ())


def hooks_fingerprint(scopes: object) -> str:
    """As `fingerprint`, for hooks, whose closures can hold anything."""
    return fingerprint(_spelled_out(scopes, {}))


def settings_of(value: Any) -> dict[str, Any]:
    """`dataclasses.asdict`, less the fields that were added later and are at their defaults."""
    return {
        name: settings_of(each) if is_dataclass(each) else each
        for name, each in _fields(value).items()
    }


def own_code(cls: type) -> dict[str, object]:
    """The user's classes among `cls` and its bases: their bytecode, constants and globals."""
    code: dict[str, object] = {}
    for name, member in _own_members(cls).items():
        member = _unwrapped(member)
        if isinstance(member, FunctionType):
            defaults = [*(member.__defaults__ or ()), *(member.__kwdefaults__ or {}).values()]
            # A dataclass's defaults are in its instances.
            counted = defaults and not (name == "__init__" and is_dataclass(cls))
            member = (member.__code__, defaults) if counted else member.__code__
        is_special = name.startswith("__") and name not in ("__init__", "__call__")
        if isinstance(member, _CONSTANTS) and not is_special:
            code[name] = member
    if is_users(cls) and (outside := dict(_read_by(cls))):
        code["outside values"] = _spelled_out(outside, {})
    return code


def _own_members(cls: type) -> dict[str, object]:
    own = [base for base in cls.__mro__ if package_of(base) not in CORE_PACKAGES]
    return {name: member for base in reversed(own) for name, member in vars(base).items()}


def _unwrapped(member: object) -> object:
    for wrapped in ("fget", "func", "__func__"):  # properties and static methods
        member = getattr(member, wrapped, member)
    return member


def _written_members(cls: type) -> Iterator[tuple[str, object]]:
    """The methods and attributes in a user's class, less what Python adds and instances hold."""
    left_out = {"_abc_impl", "__repr__"}
    if is_dataclass(cls):
        left_out |= {"__init__", *(spec.name for spec in fields(cls))}
    for name, member in _own_members(cls).items():
        member = member if isinstance(member, partial) else _unwrapped(member)
        is_internal = name[0] == name[-1] == "_" or inspect.isdatadescriptor(member)
        if name not in left_out and (isinstance(member, FunctionType) or not is_internal):
            yield name, member


def _read_by(cls: type) -> Iterator[tuple[str, object]]:
    """What a class's behaviour depends on, beside its bytecode and constants."""
    for name, member in _written_members(cls):
        if not isinstance(member, FunctionType):
            if not isinstance(member, (*_CONSTANTS, NoneType, cls)):
                yield name, member
        elif not name.startswith("__") or name in ("__init__", "__call__"):
            for key, value in outside_values(member).items():
                if not any(value is base for base in cls.__mro__):  # as `super()` reads it
                    yield f"{name}: {key}", value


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
    if _hashes_itself(value):
        return str(value.fingerprint)
    of = partial(_hash, inside=(*inside, id(value)))
    if isinstance(value, torch.Tensor):
        widest = torch.promote_types(value.dtype, torch.float64)
        value = value.detach().cpu().to_dense().to(widest).numpy(force=True)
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
        closure = list(closure_of(value).values())
        keywords = sorted((value.__kwdefaults__ or {}).items())
        outside = outside_values(value, with_closure=False)
        read = [_spelled_out(outside, {})] if outside else []
        return [value.__code__, value.__defaults__, closure, *keywords, *read]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if _is_decorated(value):
        return [value.__wrapped__]
    if isinstance(value, torch.nn.Module):
        return [repr(value), value.state_dict(), own_code(kind)]
    members = _own_members(kind)
    if members and hasattr(value, "__dict__") and not isinstance(value, type):
        cached = {name for name, each in members.items() if isinstance(each, cached_property)}
        state = {name: each for name, each in vars(value).items() if name not in cached}
        if is_dataclass(kind) and "__slots__" in members:
            state |= _fields(value)
        return [kind.__name__, state, own_code(kind)]
    return None


def _hashes_itself(value: object) -> bool:
    return isinstance(getattr(type(value), "fingerprint", None), cached_property)  # `Images`


def _is_decorated(value: object) -> bool:
    """Whether a library's object, such as `functools.cache` makes, stands for a function."""
    return not is_users(type(value)) and "__wrapped__" in getattr(value, "__dict__", ())


def _spelled_out(value: Any, seen: dict[int, tuple[int, object]]) -> object:
    """`value` as nested lists of atoms and arrays. A global can be anything, with any `repr`."""
    is_array = hasattr(type(value), "__array__") and package_of(type(value)) in ("numpy", "torch")
    if type(value) in _ATOMS or is_array or _hashes_itself(value):
        return value
    if id(value) in seen:
        return f"part {seen[id(value)][0]} again"
    if type(value) is not tuple:  # which Python shares between equal constants as it pleases
        seen[id(value)] = (len(seen), value)  # held, so that no later part gets its id
    return [_spelled_out(piece, seen) for piece in _pieces(value)]


def _pieces(value: Any) -> Iterable[object]:
    if type(value) in (list, tuple):
        return [type(value).__name__, *value]
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    if type(value) in (dict, MappingProxyType):
        return [piece for item in value.items() for piece in item]
    if isinstance(value, type):
        return [value.__qualname__, *(_written_members(value) if is_users(value) else ())]
    if isinstance(value, FunctionType):
        read = outside_values(value) if is_users(value) else closure_of(value)
        attributes = {} if hasattr(value, "__wrapped__") else vars(value)  # not a decorator's
        return [value.__code__, value.__defaults__, value.__kwdefaults__, attributes, read]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if _is_decorated(value):
        return [value.__wrapped__]
    if isinstance(value, torch.nn.Module) and package_of(value) == "vitpe_interp":
        # Not all of its attributes, since running it can change some.
        return [getattr(value, "cfg", None), value.state_dict(), *map(type, value.modules())]
    if is_dataclass(value) and not is_users(value):
        return [type(value), _fields(value)]
    with suppress(Exception):  # what pickle would store, unless it cannot, as for an open file
        stored = value.__reduce_ex__(4)
        if isinstance(stored, str):
            return [stored]
        return [list(part) if isinstance(part, Iterator) else part for part in stored]
    return [repr(value)]
