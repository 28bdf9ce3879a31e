"""Errors that name the cause and the nearest valid choice."""

import difflib
from collections.abc import Iterable


class NotApplicableError(ValueError):
    """A valid intervention or metric has no meaning for this model or these images."""


def unknown(kind: str, given: object, choices: Iterable[object]) -> str:
    """The message for a name that is not among `choices`."""
    names = [str(choice) for choice in choices]
    message = f"Unknown {kind} {given!r}."
    if near := difflib.get_close_matches(str(given), names, n=3, cutoff=0.5):
        message += f" Did you mean {' or '.join(map(repr, near))}?"
    if len(names) <= 20:
        message += f" Choose from: {', '.join(names)}."
    return message


def require_choice(kind: str, given: object, choices: Iterable[object]) -> None:
    """Raise unless `given` is one of `choices`."""
    choices = list(choices)
    if given not in choices:
        raise ValueError(unknown(kind, given, choices))


def require_positive(**counts: object) -> None:
    """Raise unless every keyword's value is a whole number above zero."""
    for name, count in counts.items():
        if isinstance(count, bool) or not hasattr(count, "__index__") or count.__index__() < 1:
            raise ValueError(f"{name} must be a whole number above 0, not {count!r}.")
