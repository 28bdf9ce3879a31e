"""The browser of units: their rows, maps and photos, packed for units.js."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
import pandas as pd
from PIL import Image

from vitpe_interp.viz.units import kind_labels
from vitpe_interp.viz.viewer.element import MAX_MEGABYTES, colours, element
from vitpe_interp.viz.viewer.picture import COLOUR_MAP
from vitpe_interp.viz.viewer.view import View

_MAX_UNITS = 500
_BYTES_A_UNIT = 48_000  # photos shrink to keep a view within this: 9.6 MB for 200 units
_BYTES_OF_TEXT = 2_500  # of a unit's row and its photos' names
_PHOTO_SIDES = (192, 160, 128, 96, 64, 32)
_BASE64 = 4 / 3


@final
@dataclass
class UnitsPage:
    """Gathers a view. It refuses one that would be too large before any photo is run.

    Attributes:
        rows: Of a table of units.
        maps: Theirs, by condition, as (unit, rows, columns).
        photos: The index of each of their strongest photos, or -1, as (unit, photo).
    """

    rows: pd.DataFrame
    maps: Mapping[str, np.ndarray]
    photos: np.ndarray
    _pictures: dict[int, dict[str, str]] = field(default_factory=dict)
    _activations: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        n_units, n_photos = self.photos.shape
        n_cells = self.maps["intact"][0].size
        numbers = _BYTES_OF_TEXT + _BASE64 * n_cells * (4 * len(self.maps) + 2 * n_photos)
        most = min(_MAX_UNITS, int(1e6 * MAX_MEGABYTES / max(_BYTES_A_UNIT, 1.1 * numbers)))
        if n_units > most:
            raise ValueError(
                f"A view holds at most {most} units on this grid, and {n_units:,} are chosen. "
                f"Choose some rows of the table, as in units.show(units.table.head({most}))."
            )
        room = n_units * (_BYTES_A_UNIT - numbers) / _BASE64
        self._bytes_a_photo = room / max(1, len(self.needed))

    @property
    def needed(self) -> np.ndarray:
        """The photos that any unit shows."""
        return np.unique(self.photos[self.photos >= 0])

    def add_picture(self, photo: int, name: str, picture: Image.Image) -> None:
        for side in _PHOTO_SIDES:
            small, file = picture.copy(), io.BytesIO()
            small.thumbnail((side, side))
            small.save(file, "WEBP", quality=60, method=2)
            if file.tell() <= self._bytes_a_photo:
                break
        self._pictures[photo] = {"name": name, "picture": _text(file.getvalue())}

    def add_activation(self, unit: int, photo: int, values: np.ndarray) -> None:
        """Half precision ties the cells near the peak, so the strongest is named beside them."""
        strongest = int(np.abs(values).argmax())
        peak = abs(float(values[strongest]))
        self._activations[unit, photo] = {
            "photo": photo,
            "strongest": strongest,
            "peak": peak,
            "values": _text((values / (peak or 1)).astype("<f2").tobytes()),
        }

    def view(self, noun: str, kinds: Sequence[str], caption: str) -> View:
        records = self.rows.astype(object).where(self.rows.notna(), None).to_dict("records")
        units = [
            {
                **record,
                **{name: _text(m[unit].astype("<f4").tobytes()) for name, m in self.maps.items()},
                "label": label,
                "photos": [self._activations[unit, p] for p in self.photos[unit] if p >= 0],
            }
            for unit, (record, label) in enumerate(
                zip(records, kind_labels(self.rows), strict=True)
            )
        ]
        data = {
            "caption": caption,
            "noun": noun.capitalize(),
            "kinds": kinds,
            "grid": self.maps["intact"].shape[1:],
            "units": units,
            "photos": self._pictures,
            "mapColours": colours("viridis"),
            "photoColours": _signed_colours(),
        }
        return View(element("units", data), caption)


def _signed_colours() -> list[list[int]]:
    """From bright blue through black at zero to the colours that attention is drawn in."""
    below = [[round(share * part) for part in (80, 200, 255)] for share in np.linspace(1, 0, 256)]
    return [[*rgb, 255] for rgb in below[:-1]] + colours(COLOUR_MAP)


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
