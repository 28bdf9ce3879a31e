"""Picking values out of a study's table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, final

import pandas as pd

from vitpe_interp.errors import require_choice
from vitpe_interp.viz.tables import select

NO_LAYER = -1
_CELL = ["run", "seed", "layer", "head"]


def listed(names: str | Sequence[str] | None) -> list[str]:
    """One name, several or none, as a list."""
    return [names] if isinstance(names, str) else list(names or ())


@final
@dataclass(frozen=True, kw_only=True)
class Selection:
    """Some values of one metric. A metric of heads is the mean of each layer's heads.

    Attributes:
        metric: A value of the table's `metric` column.
        run: One or several. By default, all that have the metric.
        condition: Likewise.
        measurement: Needed only if several measured the same thing.
        site: Needed only if the metric was measured at several.
        variant: Likewise.
        per_chance: Divide each value by its chance level.
        away_from: Take each value's absolute difference from its value under this condition.
        layer: One or several, with -1 the last. By default, all.
        reduce: Makes one value of the layers. `"change"` is the last listed less the first.
    """

    metric: str
    run: str | list[str] | None = None
    condition: str | list[str] | None = None
    measurement: str | None = None
    site: str | None = None
    variant: str | None = None
    per_chance: bool = False
    away_from: str | None = None
    layer: int | list[int] | None = None
    reduce: Literal["mean", "min", "max", "change"] | None = None

    def __post_init__(self) -> None:
        if [] in (self.run, self.condition, self.layer):
            raise ValueError("An empty list selects nothing. Leave the key out to select all.")

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table's rows of the chosen runs and conditions, at every layer and head."""
        require_choice("metric", self.metric, table["metric"].unique())
        rows = table[table["metric"] == self.metric]
        for column in ("run", "measurement", "condition"):
            for name in (names := listed(getattr(self, column))):
                require_choice(f"{column} of {self.metric!r}", name, rows[column].unique())
            rows = rows[rows[column].isin(names)] if names else rows
        rows = select(rows, self.metric, site=self.site, variant=self.variant)
        if (twice := rows.duplicated(["condition", *_CELL], keep=False)).any():
            found = ", ".join(rows.loc[twice, "measurement"].unique())
            raise ValueError(f"Say which measurement of {self.metric!r}: {found}.")
        if self.per_chance and rows["chance"].isna().all():
            raise ValueError(f"per_chance needs a chance level, and {self.metric!r} has none.")
        if self.per_chance:
            rows = rows.assign(value=rows["value"] / rows["chance"], chance=1.0)
        return rows

    def values(self, table: pd.DataFrame) -> pd.DataFrame:
        """Rows of run, condition, seed, layer, value and chance. A lone layer is `NO_LAYER`.

        Args:
            table: A study's table, with each model's depth in the column `n_layers`.
        """
        rows = self.rows(table)
        if self.away_from is not None:
            reference = replace(self, condition=self.away_from).rows(table)
            there = rows[_CELL].merge(reference, on=_CELL, how="left")["value"].to_numpy()
            rows = rows.assign(value=(rows["value"] - there).abs(), chance=float("nan"))
        rows = rows.assign(layer=rows["layer"].fillna(NO_LAYER).astype(int))
        keys = ["run", "condition", "seed"]
        lines = {key: self._layers(line) for key, line in rows.groupby(keys, sort=False)}
        return pd.concat(lines, names=keys).reset_index(keys).reset_index(drop=True)

    def words(self) -> list[str]:
        """What was selected, as short phrases."""
        metric = self.metric + (" ÷ chance" if self.per_chance else "")
        away = self.away_from and f"away from {self.away_from}"
        named = [metric, self.variant, *listed(self.run), *listed(self.condition), away, self.site]
        if isinstance(self.layer, int):
            depth = "last layer" if self.layer == -1 else f"layer {self.layer}"
        else:
            depth = "" if self.layer is None else f"layers {self.layer}"
            depth = f"{self.reduce} over {depth or 'layers'}" if self.reduce else depth
        return [word for word in (*named, depth) if word]

    def _layers(self, line: pd.DataFrame) -> pd.DataFrame:
        heads = line.groupby("layer")[["value", "chance"]]
        by_layer = heads.mean().where(heads.count().eq(heads.size(), axis=0))
        if (self.layer is not None or self.reduce) and list(by_layer.index) == [NO_LAYER]:
            raise ValueError(f"{self.metric!r} has no layers. Leave out layer and reduce.")
        if self.layer is not None:
            depth = int(line["n_layers"].iloc[0])
            wanted = [self.layer] if isinstance(self.layer, int) else self.layer
            layers = [layer + depth if -depth <= layer < 0 else layer for layer in wanted]
            for layer in layers:
                require_choice(f"layer of {self.metric!r}", layer, by_layer.index)
            by_layer = by_layer.loc[layers]
        if self.reduce == "change":
            if by_layer.index[0] == by_layer.index[-1]:
                raise ValueError('reduce = "change" needs two layers, as in layer = [0, 1].')
            change = by_layer["value"].iloc[-1] - by_layer["value"].iloc[0]
            return pd.DataFrame({"layer": [NO_LAYER], "value": change, "chance": float("nan")})
        if self.reduce is not None:
            by_layer = getattr(by_layer, self.reduce)(skipna=False).to_frame().T
        elif not isinstance(self.layer, int):
            return by_layer[~by_layer.index.duplicated()].reset_index()
        return by_layer.assign(layer=NO_LAYER).reset_index(drop=True)
