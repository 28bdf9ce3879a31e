"""Finding the array that one figure draws, and the part of it that the caller chose."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from vitpe_interp.hooks.names import indices


def as_array(values: Any, *axes: str) -> np.ndarray:
    """An array, or a tensor from any device, as floats with one dimension for each of `axes`."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().double().numpy()
    expected = f"Expected an array of ({', '.join(axes)})"
    try:
        array = np.asarray(values, dtype=float)
    except TypeError:
        raise TypeError(f"{expected}, got {type(values).__name__}.") from None
    if array.ndim != len(axes) or not array.size:
        raise ValueError(f"{expected}, got shape {array.shape}.")
    return array


def array_of(source: Any, name: str, axes: Sequence[str], **where: Any) -> np.ndarray:
    """`source.array(name, **where)` for a result. Anything else is taken for the array itself."""
    if hasattr(source, "arrays"):
        return as_array(source.array(name, **where), *axes)
    if given := [part for part, value in where.items() if value is not None]:
        raise ValueError(f"{given[0]} chooses among the arrays of a Result, and this is not one.")
    return as_array(source, *axes)


def one_index(kind: str, given: object, count: int) -> int:
    """A single layer, head or image. A negative one counts from the end."""
    if isinstance(given, Tensor) and given.ndim == 0:
        given = given.item()
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise ValueError(f"{kind} must be one whole number, not {given!r}.")
    return indices(kind, int(given), count)[0]


def spread(values: Sequence[Any], n: int) -> list[Any]:
    """At most `n` of `values`, evenly spaced from the first to the last."""
    places = np.linspace(0, len(values) - 1, min(n, len(values))).round().astype(int)
    return [values[place] for place in places]
