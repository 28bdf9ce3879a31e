"""Checking the types of a config's fields."""

import re
from dataclasses import fields
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from vitpe_interp.errors import require_choice


def normalise_fields(config: Any) -> None:
    """Check each field's type and freeze lists, so that a config equals its JSON round trip."""
    for spec in fields(config):
        value = plain(getattr(config, spec.name))
        if get_origin(spec.type) is Literal:
            require_choice(spec.name, value, get_args(spec.type))
        elif not _is_a(value, spec.type):
            kind = re.sub(r"<class '|'>|\w+\.", "", str(spec.type))
            raise ValueError(f"{spec.name} must be {kind}, not {value!r}.")
        object.__setattr__(config, spec.name, value)


def _is_a(value: Any, kind: Any) -> bool:
    """As `isinstance`, but an int is a float, a bool is no number, and a str is no sequence."""
    if isinstance(kind, UnionType):
        return any(_is_a(value, option) for option in get_args(kind))
    if isinstance(value, bool | str):
        return kind in (bool, str) and isinstance(value, kind)
    return isinstance(value, int | float if kind is float else get_origin(kind) or kind)


def plain(value: Any) -> Any:
    """Python's own numbers and tuples, in place of NumPy's and of lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value
