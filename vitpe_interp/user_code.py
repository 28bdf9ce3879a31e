"""Which code is the user's own, and what it reads from outside itself."""

import dis
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

CORE_PACKAGES = {"vitpe_interp", "torch", "numpy", *sys.stdlib_module_names}


def package_of(value: Any) -> str:
    """The top-level package of a module, or that which defines a class, function or object."""
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name or type(value).__module__).partition(".")[0]


def is_users(value: object) -> bool:
    """Whether `value` is the user's: not installed, or in a package that imports this one."""
    package = package_of(value)
    if package in CORE_PACKAGES:
        return False
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    return {"site-packages", "dist-packages"}.isdisjoint(folders) or _imports_us(package)


@cache
def _imports_us(package: str) -> bool:
    modules = [each for name, each in sys.modules.copy().items() if name.split(".")[0] == package]
    return any(
        issubclass(type(value), type | ModuleType) and package_of(value) == "vitpe_interp"
        for module in modules
        for value in list(getattr(module, "__dict__", {}).values())
    )


def closure_of(function: FunctionType) -> dict[str, object]:
    """The variables of enclosing functions that `function` reads, and that have a value yet."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def outside_values(function: FunctionType, with_closure: bool = True) -> dict[str, object]:
    """What a user's function reads from outside itself, less the imports of libraries.

    That is its globals and closure, what it takes from the user's modules, and what it decorates.
    """
    if not is_users(function):
        return {}
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if hasattr(function, "__wrapped__") and home and not is_users(home):  # a library's decorator
        return {"__wrapped__": function.__wrapped__}
    codes = list(_with_nested(function.__code__))
    values = {name: value for code in codes for name, value in _loads(code, function.__globals__)}
    values |= closure_of(function) if with_closure else {}
    return dict(_less_libraries(values, {name for code in codes for name in code.co_names}))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _loads(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """The globals that `code` reads, and the modules that it imports."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in namespace:
            yield step.argval, namespace[step.argval]
        elif step.opname == "IMPORT_NAME":
            level, names = (earlier.argval for earlier in steps[index - 2 : index])
            with suppress(ImportError):
                yield step.argval, __import__(step.argval, namespace, None, names, level)


def _less_libraries(
    values: Mapping[str, object], attributes: set[str]
) -> Iterator[tuple[str, object]]:
    """`values`, where a user's module stands for those of `attributes` that it has."""
    for name, value in values.items():
        if not inspect.ismodule(value):
            if not _is_from_library(name, value):
                yield name, value
        elif is_users(value):
            taken = {key: each for key, each in vars(value).items() if key in attributes}
            for key, each in _less_libraries(taken, attributes - {name}):
                yield f"{name}.{key}", each


def _is_from_library(name: str, value: object) -> bool:
    """As after `from math import pi, sin`. After `wave = math.sin`, the user has made a choice."""
    if any(name in vars(module) and vars(module)[name] is value for module in (math, np, torch)):
        return True
    return not is_users(value) and getattr(value, "__name__", None) == name
