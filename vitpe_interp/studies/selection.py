"""Picking values out of a study's table."""

from dataclasses import dataclass
from typing import Literal, final

import pandas as pd

from vitpe_interp.errors import require_choice
from vitpe_interp.viz.tables import select

LINE = ["run", "condition"]
NO_LAYER = -1


def listed(names: str | list[str] | None) -> list[str]:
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
        layer: One or several, with -1 the last. By default, all.
        reduce: Makes one value of the layers. `"change"` is the last listed less the first.
    """

    metric: str
    run: str | list[str] | None = None
    condition: str | list[str] | None = None
    measurement: str | None = None
    site: str | None = None
    variant: str | None = None
    layer: int | list[int] | None = None
    reduce: Literal["mean", "min", "max", "change"] | None = None

    def values(self, table: pd.DataFrame) -> pd.DataFrame:
        """Rows of run, condition, seed, layer, value and chance. A lone layer is `NO_LAYER`."""
        require_choice("metric", self.metric, table["metric"].unique())
        rows = table[table["metric"] == self.metric]
        for column in ("run", "measurement", "condition"):
            for name in (names := listed(getattr(self, column))):
                require_choice(f"{column} of {self.metric!r}", name, rows[column].unique())
            rows = rows[rows[column].isin(names)] if names else rows
        rows = select(rows, self.metric, site=self.site, variant=self.variant)
        if (twice := rows.duplicated([*LINE, "seed", "layer", "head"], keep=False)).any():
            found = ", ".join(rows.loc[twice, "measurement"].unique())
            raise ValueError(f"Say which measurement of {self.metric!r}: {found}.")
        rows = rows.assign(layer=rows["layer"].fillna(NO_LAYER).astype(int))
        keys = [*LINE, "seed"]
        lines = rows.groupby(keys, sort=False)
        return pd.concat(
            [self._layers(line).assign(**dict(zip(keys, key, strict=True))) for key, line in lines],
            ignore_index=True,
        )

    def _layers(self, line: pd.DataFrame) -> pd.DataFrame:
        by_layer = line.groupby("layer")[["value", "chance"]].agg(lambda x: x.mean(skipna=False))
        if self.layer is not None:
            depth = int(line["n_layers"].iloc[0])
            wanted = [self.layer] if isinstance(self.layer, int) else self.layer
            layers = [layer + depth if -depth <= layer < 0 else layer for layer in wanted]
            for layer in layers:
                present = by_layer.index.drop(NO_LAYER, errors="ignore")
                require_choice(f"layer of {self.metric!r}", layer, present)
            by_layer = by_layer.loc[layers]
        if self.reduce == "change":
            change = by_layer["value"].iloc[-1] - by_layer["value"].iloc[0]
            return pd.DataFrame({"layer": [NO_LAYER], "value": change, "chance": float("nan")})
        if self.reduce is not None:
            by_layer = getattr(by_layer, self.reduce)(skipna=False).to_frame().T
        elif not isinstance(self.layer, int):
            return by_layer[~by_layer.index.duplicated()].reset_index()
        return by_layer.assign(layer=NO_LAYER).reset_index(drop=True)
