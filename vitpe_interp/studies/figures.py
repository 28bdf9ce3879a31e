"""One selection as a reader sees it: curves or a table over seeds, or one seed's pictures."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitpe_interp.studies.result import StudyResult, over_seeds
from vitpe_interp.studies.selection import NO_LAYER, Selection
from vitpe_interp.viz.curves import curves, intervals
from vitpe_interp.viz.page import cell_text
from vitpe_interp.viz.probes import probe_predictions
from vitpe_interp.viz.similarity import similarity_matrices
from vitpe_interp.viz.style import AS_TEXT, figure_of
from vitpe_interp.viz.tables import metric_label

# Arrays that a section can show, and a metric that is always measured with each.
_PICTURES = {"similarity": "ssdc", "probe_predictions": "probe_distance"}
_TITLE_WIDTH = 50  # characters

Shown = Figure | Axes | pd.DataFrame


def in_table(selection: Selection) -> Selection:
    """The selection of the rows that go with what `selection` shows."""
    return replace(selection, metric=_PICTURES.get(selection.metric, selection.metric))


def spread_text(mean: float, deviation: float) -> str:
    """Such as `0.853 ± 0.004`. One seed has no deviation."""
    return cell_text(mean) + ("" if pd.isna(deviation) else f" ± {cell_text(deviation)}")


def shown(selection: Selection, table: pd.DataFrame, result: StudyResult) -> Iterator[Shown]:
    """The figures and tables of one selection."""
    if selection.metric in _PICTURES:
        yield from _pictures(selection, table, result)
        return
    values = selection.values(table)
    keys = ["run", "condition", "layer"]
    rows = over_seeds(values, keys).merge(values.groupby(keys)["chance"].mean().reset_index())
    varying = [column for column in ("run", "condition") if rows[column].nunique() > 1]
    run, condition = (None if key in varying else rows[key].iloc[0] for key in keys[:2])
    title = replace(selection, run=run, condition=condition).words()
    lines = rows.assign(
        metric=selection.metric,
        line=rows[varying or ["run"]].agg(", ".join, axis=1),
        value=rows["mean"],
        low=rows["mean"] - rows["deviation"],
        high=rows["mean"] + rows["deviation"],
    )
    label = metric_label(selection.metric) + (" ÷ chance" if selection.per_chance else "")
    if (rows["layer"] != NO_LAYER).all():
        ax = curves(lines, selection.metric, by="line")
        yield _titled(ax, title[1:], ylabel=label.replace(" ÷", "\n÷"))
        return
    if len(varying) == 1:
        ax = intervals(lines.drop(columns="layer"), selection.metric, by="line")
        yield _titled(ax, title[1:], xlabel=label)
    about = replace(selection, run=None, condition=None).words()[1:]
    yield _runs_by_conditions(rows, ", ".join([label, *about]))


def _titled(ax: Axes, words: list[str], **labels: str) -> Axes:
    title = textwrap.fill(", ".join(words), _TITLE_WIDTH)
    figure_of(ax).suptitle(title, fontsize="medium", **AS_TEXT)
    ax.set(title="", **labels)
    return ax


def _runs_by_conditions(rows: pd.DataFrame, corner: str) -> pd.DataFrame:
    cells = rows.assign(text=list(map(spread_text, rows["mean"], rows["deviation"])))
    wide = cells.pivot(index="run", columns="condition", values="text")
    wide = wide.reindex(index=rows["run"].unique(), columns=rows["condition"].unique())
    return wide.reset_index(names=corner, allow_duplicates=True)


def _pictures(selection: Selection, table: pd.DataFrame, result: StudyResult) -> Iterator[Shown]:
    rows, seed = in_table(selection).rows(table), result.about["seeds"][0]
    for (run, name), own in rows.groupby(["run", "measurement"], sort=False):
        measured, conditions = result.measurement(str(name), str(run)), own["condition"].unique()
        site, variant = (
            None if pd.isna(cell) else cell for cell in own.iloc[0][["site", "variant"]]
        )
        where = {"site": site, "variant": variant}
        if selection.metric == "similarity":
            figure = similarity_matrices(measured, list(conditions), selection.layer, **where)
            figure.suptitle(f"{run}, {site}, seed {seed}", **AS_TEXT)
            yield figure
            continue
        chosen = own["layer"].max() if selection.layer is None else selection.layer
        for condition in conditions:
            for layer in chosen if isinstance(chosen, list) else [int(chosen)]:
                ax = probe_predictions(measured, condition, layer, **where)
                yield _titled(ax, [str(run), ax.get_title(), str(site), f"seed {seed}"])
