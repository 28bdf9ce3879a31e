"""What `patching_sweep` returns."""

from dataclasses import dataclass
from typing import Any, Literal, final

import pandas as pd

from vitpe_interp.errors import require_choice

_VALUES = {"score": "", "change": "change in ", "recovered": "fraction recovered: "}
_MOST_UNITS = 24


@final
@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The score of each cell of a sweep.

    Attributes:
        table: One row a cell. `layer`, `point`, and `head`, `row` and `column`, `region` or `unit`
            say which. `change` is its `score` less the target's, and `recovered` is that as a
            fraction of the way to the source's, missing if the two do not differ. `change_low`,
            `change_high`, `recovered_low` and `recovered_high` are 95% intervals over images.
        source_score: The score of the source run; in an ablation, of the intact model.
        target_score: The score of the target run with nothing replaced.
        score_name: What was scored.
        method: `"exact"`, `"attribution"` or `"layerwise"`.
        n_images: How many images were run.
    """

    table: pd.DataFrame
    source_score: float
    target_score: float
    score_name: str
    method: str
    n_images: int

    def plot(
        self,
        ax: Any = None,
        *,
        value: Literal["score", "change", "recovered"] | str | None = None,
        layer: int | None = None,
    ) -> Any:
        """A heat map with layers across, like `vi.plot.head_grid`. Returns the matplotlib Axes.

        Args:
            ax: The Axes to draw on; new ones by default.
            value: The column to show: `recovered`, or `change` where that is missing.
            layer: Show this layer alone. A sweep over patches is then drawn on its grid.
        """
        from vitpe_interp.viz.labelled import table_heatmap
        from vitpe_interp.viz.style import set_title

        table = self.table
        if value is None:
            value = "recovered" if table["recovered"].notna().any() else "change"
        require_choice("value", value, _VALUES)
        across, down = (
            "layer",
            [name for name in table.loc[:, :"score"].columns[:-1] if name != "layer"],
        )
        point = None
        if len(down) > 1 and table["point"].nunique() == 1:
            down.remove("point")
            point = table["point"].iloc[0]
        if layer is not None:
            require_choice("layer of this sweep", layer, table["layer"].unique())
            table = table[table["layer"] == layer]
            if "column" in down:
                across = down.pop()
        if "unit" in down:  # of thousands, show those with the largest change in any layer
            largest = table["change"].abs().groupby(table["unit"]).max().nlargest(_MOST_UNITS)
            table = table[table["unit"].isin(largest.index)]
        label = _VALUES[value] + self.score_name
        ax = table_heatmap(
            table, value, down, across, label=label, diverging=value != "score", ax=ax
        )
        if across == "column":
            ax.set_aspect("equal")
        set_title(ax, point, None if self.method == "exact" else self.method, layer=layer)
        return ax

    def __repr__(self) -> str:
        points = ", ".join(self.table["point"].unique())
        return (
            f"Sweep({len(self.table)} cells of {points}, {self.method}, on {self.n_images} images; "
            f"{self.score_name}: source {self.source_score:.4g}, target {self.target_score:.4g})"
        )
