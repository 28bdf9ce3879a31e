"""What `find_units` returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, final

import numpy as np
import pandas as pd

from vitpe_interp.errors import require_choice
from vitpe_interp.features.sae.splice import Autoencoder
from vitpe_interp.features.units.control import matched_rows
from vitpe_interp.features.units.kinds import KINDS
from vitpe_interp.features.units.source import Source
from vitpe_interp.hooks.intervention import Composed, Intervention, flatten
from vitpe_interp.hooks.names import indices
from vitpe_interp.interventions.activations import Ablate, Patch
from vitpe_interp.interventions.tokens import PermuteTokens
from vitpe_interp.model.call import with_points_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from vitpe_interp.viz.viewer.view import View

# Rows of the table, or (layer, unit) pairs; or the units' numbers, if there is only one layer.
Chosen = pd.DataFrame | Iterable[Any]


@final
@dataclass(frozen=True, eq=False, repr=False)
class Units:
    """Every unit at a site, and how it depends on position. `find_units` makes it.

    Its methods take `chosen` units: rows of `table`, or a list of (layer, unit) pairs, or the
    units' numbers if there is only one layer.

    Attributes:
        table: A row for each unit: `layer`, `unit`, `kind`, its `row` and `column`, `pos_written`,
            `pos_share`, `selectivity`, `row_selectivity`, `column_selectivity`, `total_written`,
            `firing` and `q_value`. All are of the permuted run. Positional units come first, by
            the positional variance that they write.
        false_discovery_rate: A unit's `kind` is `"none"` unless its `q_value` is at most this.
        permutation: The shuffle of the permuted run.

    Example:
        ```python
        units = vi.find_units(model, images)
        units.plot(units.table.query("kind == 'column'").head(8))
        ```
    """

    table: pd.DataFrame
    false_discovery_rate: float
    permutation: PermuteTokens
    _source: Source
    _in_place: pd.DataFrame  # the table by layer and unit, like the arrays below
    _maps: Mapping[str, np.ndarray]
    _photos: np.ndarray
    _peaks: np.ndarray

    def maps(self, chosen: Chosen | None = None, condition: str = "permuted") -> np.ndarray:
        """The mean activation of units in each cell of the grid.

        Args:
            chosen: Which units. By default all, in the order of `table`.
            condition: `"permuted"`, or `"intact"`, where a map also shows how photos are laid out.

        Returns:
            Shape (unit, rows, columns).
        """
        require_choice("condition", condition, self._maps)
        return self._maps[condition].take(self._places(self.table if chosen is None else chosen), 0)

    def ablate(self, chosen: Chosen) -> Intervention:
        """The intervention that sets the `chosen` units to zero, on every token.

        Args:
            chosen: Which units.

        Returns:
            An intervention. For features it includes their autoencoder.

        Example:
            ```python
            model(x, interventions=units.ablate([(1, 44), (2, 499)]))
            ```
        """
        by_point: dict[str, list[int]] = {}
        for name, unit in self._named(self._rows(chosen)):
            by_point.setdefault(name, []).append(unit)
        edits = [Ablate(name, units=sorted(by_point[name])) for name in self._points(by_point)]
        return Composed(flatten([self._source.autoencoder, edits]))

    def matched(self, chosen: Chosen, seed: int = 0, *, top_up: bool = False) -> pd.DataFrame:
        """The rows of `table` that `control` ablates, one for each of the `chosen` units.

        Each is in its partner's layer and has a `pos_share` below 0.05. `seed` draws it from those
        whose `total_written` is nearest to its partner's. Any that `top_up` adds come last.

        Args:
            chosen: Which units.
            seed: As in `control`, like `top_up`.
        """
        return matched_rows(self._in_place, self._rows(chosen), seed, top_up)

    def control(
        self, chosen: Chosen | Intervention, seed: int = 0, *, top_up: bool = False
    ) -> Intervention:
        """The same ablation of other units: as many, in the same layers, and writing as much.

        Args:
            chosen: Some units; or an `Ablate` or `Patch` with `units=`, or a sum that holds some.
                Everything in it but those units stays as it is.
            seed: Each gives another draw. `matched` lists the units.
            top_up: Where the other units are smaller, take more of them, until they write as much.

        Returns:
            An intervention, to measure beside the ablation.

        Example:
            ```python
            ablation = vi.Ablate("post", "mean", layers=1, units=[5, 9])
            vi.measure(model, images, vi.SSDC(), {"a": ablation, "c": units.control(ablation)})
            ```
        """
        parts = flatten(chosen if isinstance(chosen, Intervention) else self.ablate(chosen))
        source, edited = self._source, dict[int, list[str]]()
        for other in (
            p for p in parts if isinstance(p, Autoencoder) and p is not source.autoencoder
        ):
            if other.points(source.model).keys() & source.points.keys():
                raise ValueError(f"These are another autoencoder's features than {other!r}'s.")
        with with_points_of(source.model, [source.interventions, source.autoencoder]):
            for index, part in enumerate(parts):
                if isinstance(part, Ablate | Patch) and part.units is not None:
                    edited[index] = source.model.points.expand(part.point, part.layers)
        if not edited:
            raise ValueError(f"{chosen!r} chooses no units. Give Ablate or Patch units=.")
        units = {
            (index, name): self._unit_numbers(name, parts[index])
            for index, names in edited.items()
            for name in names
        }
        pairs = [(source.points[n].block, u) for (_, n), own in units.items() for u in own]
        rows = self._rows(list(dict.fromkeys(pairs)))
        others = self._named(matched_rows(self._in_place, rows, seed, top_up))
        partner, extras = dict(zip(self._named(rows), others, strict=False)), others[len(rows) :]

        def swapped(index: int, name: str) -> Intervention:
            part = parts[index]
            assert isinstance(part, Ablate | Patch)
            own = [*(partner[name, unit] for unit in units[index, name]), *extras]
            numbers = sorted(unit for at, unit in own if at == name)
            return replace(part, point=name, layers=None, units=numbers)

        steps = [
            [swapped(index, name) for name in edited[index]] if index in edited else part
            for index, part in enumerate(parts)
        ]
        return Composed(flatten(steps))

    def plot(self, chosen: Chosen | None = None, *, ax: Any = None) -> "Figure":
        """The maps of some units as a figure, permuted above and intact below.

        Args:
            chosen: Which units, at most 64. By default the first 8 of `table`.
            ax: Axes to draw on, two for each unit.
        """
        from vitpe_interp.viz.units import unit_maps

        rows = self._rows(self.table.head(8) if chosen is None else chosen)
        maps = {condition: self.maps(rows, condition) for condition in ("permuted", "intact")}
        return unit_maps(rows, maps, self._source.noun, ax)

    def show(self, chosen: Chosen | None = None, *, progress: bool = True) -> "View":
        """A browser of units: sort and filter them, and see each on the photos where it fires most.

        It runs the model again on those photos, so the model must be as `find_units` saw it.

        Args:
            chosen: Which units, at most 500. By default the first 200 of `table`.
            progress: Show a bar on long work.

        Returns:
            A view that a notebook shows, and that `.save(path)` writes as one offline page.
        """
        from vitpe_interp.features.units.browser import browse

        rows = self._rows(self.table.head(200) if chosen is None else chosen)
        places = self._places(rows)
        maps = {condition: values[places] for condition, values in self._maps.items()}
        names = [name for name, _ in self._named(rows)]
        photos, peaks = self._photos[places], self._peaks[places]
        return browse(self._source, rows, names, maps, photos, peaks, progress)

    def _points(self, names: Iterable[str]) -> list[str]:
        """`names` in firing order."""
        return [name for name in self._source.points if name in names]

    def _named(self, rows: pd.DataFrame) -> list[tuple[str, int]]:
        """(the name of its point, its number) for each row."""
        return [(self._source.name_at(layer), unit) for layer, unit in _pairs(rows)]

    def _unit_numbers(self, name: str, edit: Any) -> list[int]:
        if name not in self._source.points:
            raise ValueError(
                f"{edit!r} acts at {name}, and these units are at {self._source.site}."
            )
        return indices("unit", edit.units, self._source.points[name].n_units)

    def _places(self, chosen: Chosen) -> np.ndarray:
        """Where the `chosen` lie among the maps. They go by layer and unit, never by an index."""
        points = {point.block: point for point in self._source.points.values()}
        starts = dict(
            zip(points, np.cumsum([0, *(p.n_units for p in points.values())]), strict=False)
        )
        places = []
        if isinstance(chosen, tuple) and len(points) == 1:
            raise ValueError(
                f"{chosen!r} could be units, or a layer and a unit. Give a list: [5, 9] for units, "
                "or [(1, 5)] for a pair."
            )
        for entry in _pairs(chosen) if isinstance(chosen, pd.DataFrame) else _listed(chosen):
            if isinstance(entry, Integral) and len(points) == 1:
                entry = (*points, entry)
            if not (isinstance(entry, tuple | list) and len(entry) == 2):
                raise ValueError(
                    f"Choose units as rows of the table, or as (layer, unit) pairs. Got {entry!r}."
                )
            require_choice("layer of these units:", entry[0], points)
            (unit,) = indices("unit", [entry[1]], points[entry[0]].n_units)
            places.append(starts[entry[0]] + unit)
        if not places:
            raise ValueError("No unit is chosen.")
        if len(set(places)) < len(places):
            raise ValueError("A unit is chosen twice.")
        return np.array(places)

    def _rows(self, chosen: Chosen) -> pd.DataFrame:
        return self._in_place.iloc[self._places(chosen)]

    def _repr_html_(self) -> str:
        from vitpe_interp.viz.page import render_table

        return render_table(self.table.head(10), f"{self!r}. These are the first rows of .table.")

    def __repr__(self) -> str:
        counts = self._in_place["kind"].value_counts()
        kinds = ", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if kind in counts)
        units = f"{len(self._in_place):,} {self._source.noun}s"
        return f"Units({units} on {len(self._source.images):,} images: {kinds})"


def _pairs(rows: pd.DataFrame) -> list[tuple[int | None, int]]:
    if missing := {"layer", "unit"} - set(rows.columns):
        raise ValueError(f"The chosen rows need the table's column {min(missing)!r}.")
    layers = [None if pd.isna(layer) else layer for layer in rows["layer"].tolist()]
    return list(zip(layers, rows["unit"].tolist(), strict=True))


def _listed(chosen: Any) -> list[Any]:
    if isinstance(chosen, pd.Series) and "unit" in chosen.index:  # one row
        return _pairs(chosen.to_frame().T)
    if isinstance(chosen, tuple) or not isinstance(chosen, Iterable):  # one pair, or one number
        return [chosen]
    return list(chosen.tolist() if hasattr(chosen, "tolist") else chosen)
