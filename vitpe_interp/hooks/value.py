"""The base of interventions and metrics: frozen settings that print as they were typed."""

import reprlib
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import Any

from numpy import ndarray
from torch import Tensor

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxother, _brief.maxtuple, _brief.maxlevel = 60, 120, 12, 2


def freeze(value: Any) -> Any:
    """Tuples for lists and copies for arrays, so that the caller's own can change freely."""
    if type(value) in (list, range, tuple):
        return tuple(map(freeze, value))
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, ndarray) else value


class Value:
    """Gives a frozen dataclass frozen fields, and a repr that leaves out the defaults."""

    def __init_subclass__(cls) -> None:
        # `dataclass` writes its own repr unless the class itself has one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, freeze(value))
        if not isinstance(seed := getattr(self, "seed", 0), Integral) or not 0 <= int(seed) < 2**63:
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")

    def __repr__(self) -> str:
        shown = []
        specs: tuple[Any, ...] = fields(self) if is_dataclass(self) else ()
        for spec in sorted(specs, key=lambda spec: bool(spec.kw_only)):
            value = getattr(self, spec.name)
            if spec.repr and not (type(value) is type(spec.default) and value == spec.default):
                shown.append(f"{spec.name}={_brief.repr(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"
