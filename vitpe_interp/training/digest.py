"""Hashes that tell whether two runs were given the same things."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from types import CodeType, FunctionType

import numpy as np
from torch import Tensor

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.data.images import Images
from vitpe_interp.hooks.value import Value
from vitpe_interp.model.position.scheme import SCHEMES

_LIBRARIES = ("vitpe_interp", "torch", "builtins", "abc", "typing")


def digest(value: object) -> str:
    """A hash of a value's whole content, which a `repr` abbreviates, and of a user's own code."""
    if isinstance(value, Images):
        return value.fingerprint
    if isinstance(value, Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        content = repr(value.shape).encode() + value.tobytes()
    elif isinstance(value, Value) and (methods := _own_methods(type(value))):
        cached = {name for name, each in methods.items() if isinstance(each, cached_property)}
        state = {name: each for name, each in vars(value).items() if name not in cached}
        content = digest([type(value).__name__, state, _code(methods)]).encode()
    elif is_dataclass(value):
        parts = [getattr(value, spec.name) for spec in fields(value)]
        content = (type(value).__name__ + digest(parts)).encode()
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        content = digest([value.__code__, value.__defaults__, cells]).encode()
    elif isinstance(value, CodeType):
        content = value.co_code + digest([value.co_consts, value.co_names]).encode()
    elif isinstance(value, Mapping):
        content = digest(sorted(value.items(), key=lambda item: str(item[0]))).encode()
    elif isinstance(value, frozenset | set):
        content = " ".join(sorted(map(digest, value))).encode()
    elif isinstance(value, list | tuple):
        content = " ".join(map(digest, value)).encode()
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def scheme_code(cfg: HookedViTConfig) -> dict[str, str]:
    """A hash of each scheme that the user wrote, since its name stays when it is edited."""
    methods = {name: _own_methods(SCHEMES[name]) for name in cfg.schemes}
    return {f"the code of {name}": digest(_code(own)) for name, own in methods.items() if own}


def _own_methods(cls: type) -> dict[str, object]:
    """What the user's classes among `cls` and its bases define."""
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    return {name: member for base in reversed(own) for name, member in vars(base).items()}


def _code(members: Mapping[str, object]) -> dict[str, object]:
    """The bytecode of methods, and the values of constants."""
    return {
        name: getattr(member, "__code__", member)
        for name, member in members.items()
        if isinstance(member, FunctionType | int | float | str | tuple)
        and (name == "__init__" or not name.startswith("__"))
    }
