"""Turning TOML tables into values, with every key and type checked."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, fields
from typing import Any, TypeVar

import pydantic

import vitpe_interp
from vitpe_interp.errors import require_choice, unknown

T = TypeVar("T")
Table = dict[str, Any]


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where in the study a mistake is."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Table:
    """`base` with `changes`. Tables are merged, and all else is replaced."""
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_tables else value
    return result


def typed(key: str, value: Any, annotation: Any) -> Any:
    """`value` if it has this type. Only a whole number is converted, to a float."""
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, strict=True)
    try:
        checked = pydantic.TypeAdapter(annotation, config=config).validate_python(value)
        return list(checked) if isinstance(checked, Iterator) else checked  # Iterable is lazy
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ValueError(f"{key} = {value!r} has the wrong type or value. {reason}.") from None


def build(cls: type[T], table: Any, **known: Any) -> T:
    """A dataclass from a table of its fields. Those in `known` are not the table's to give."""
    if not isinstance(table, Mapping):
        raise ValueError(f"Expected a table of settings, got {table!r}.")
    specs = {spec.name: spec for spec in fields(cls) if spec.init and spec.name not in known}  # type: ignore[arg-type]
    for key in table:
        require_choice("key", key, specs)
    for key, spec in specs.items():
        if key not in table and spec.default is MISSING and spec.default_factory is MISSING:
            raise ValueError(f"The key {key!r} is missing.")
    return cls(**{key: typed(key, table[key], specs[key].type) for key in table}, **known)


def public_value(base: type[T], entry: str | Table) -> T:
    """The metric or intervention that `"Name"` or `{type = "Name", ...}` stands for."""
    settings = {"type": entry} if isinstance(entry, str) else dict(entry)
    if "type" not in settings:
        raise ValueError(f'{entry!r} needs a type, as in {{type = "SSDC", site = "ln1_out"}}.')
    name = settings.pop("type")
    public: list[str] = vars(vitpe_interp)["__all__"]

    def fits(name: str) -> bool:
        found = getattr(vitpe_interp, name)
        return isinstance(found, type) and issubclass(found, base) and not inspect.isabstract(found)

    if name not in public or not fits(name):
        raise ValueError(
            unknown(base.__name__.lower(), name, [each for each in public if fits(each)])
        )
    with within(name):
        value: T = build(getattr(vitpe_interp, name), settings)
    return value
