"""The base of interventions and metrics: frozen settings that print as they were typed."""

import reprlib
from dataclasses import fields, is_dataclass
from typing import Any

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxother, _brief.maxtuple, _brief.maxlevel = 60, 120, 12, 2


def freeze(value: Any) -> Any:
    """Nested tuples in place of lists and ranges, so that the caller's copy can change freely."""
    return tuple(map(freeze, value)) if isinstance(value, list | range | tuple) else value


class Value:
    """Gives a frozen dataclass frozen fields, and a repr that leaves out the defaults."""

    def __init_subclass__(cls) -> None:
        # `dataclass` writes its own repr unless the class itself has one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, list | range):
                object.__setattr__(self, name, freeze(value))

    def __repr__(self) -> str:
        shown = []
        specs: tuple[Any, ...] = fields(self) if is_dataclass(self) else ()
        for spec in sorted(specs, key=lambda spec: bool(spec.kw_only)):
            value = getattr(self, spec.name)
            if spec.repr and not (type(value) is type(spec.default) and value == spec.default):
                shown.append(f"{spec.name}={_brief.repr(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"
