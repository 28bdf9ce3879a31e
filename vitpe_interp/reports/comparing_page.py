"""The page of a report on several models: which figures it shows, and how to read them."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes

from vitpe_interp.analysis.result import Result
from vitpe_interp.reports.comparing_text import (
    clear_differences,
    comparing_findings,
    comparing_table,
)
from vitpe_interp.reports.page import omissions
from vitpe_interp.reports.plan import AT_OUTPUT
from vitpe_interp.reports.quantities import COST, HEADS, LEAK, READ
from vitpe_interp.reports.text import RANKS, VARIANCES, rows_of
from vitpe_interp.reports.wording import CONDITIONS, OUTLIERS, image_facts
from vitpe_interp.viz.curves import curves, intervals
from vitpe_interp.viz.page import Section, render_page
from vitpe_interp.viz.style import set_title
from vitpe_interp.viz.tables import DEPTH, has, table_of

# For each section: its panels as (metric, condition), and how to read them.
_FIGURES = {
    READ: (
        [("probe_r2", "permuted"), ("probe_accuracy", "permuted")],
        "A linear probe reads a token's row and column from the permuted run, where the picture "
        "cannot give them away, and is scored on images that it was not fitted on. R² is the share "
        "of their variance that it explains. Accuracy asks for the exact cell, which is harder on "
        "a finer grid.",
    ),
    HEADS: (
        [("positional_score", "permuted")],
        "The positional score is how much of a head's attention stays on the same slots when the "
        "patches are permuted: near 1 for a head that always reads one neighbour, and near 0 for "
        "one that follows content. A head that rests on outliers in fixed slots scores high too. "
        "Early heads are those of the first half of the blocks.",
    ),
    COST: (
        [
            ("accuracy", "intact"),
            ("fragility", "no PE"),
            ("feature_change_standardised", "no PE"),
            ("feature_change", "no PE"),
        ],
        "Fragility is the share of the intact accuracy that is lost. Feature change needs no "
        "labels: it is 1 less the cosine between a patch's output with and without the PE, after "
        "each image's mean is subtracted. A few large channels can set the raw value, so the "
        "standardised one first scales each channel to unit variance in each image.",
    ),
    LEAK: (
        [(metric, condition) for metric in VARIANCES for condition in ("intact", "permuted")],
        "The positional share is the part of the tokens' variance that a slot has in common over "
        "all images. Intact, it includes the layout that photos share, such as sky at the top. "
        f"The leak is that share at the output, without outliers and less chance. {OUTLIERS} "
        "The final norm evens out the tokens' norms, so few are outliers at the output.",
    ),
    "Geometry across depth": (
        [
            *(("ssdc", condition) for condition in CONDITIONS),
            ("ssdc_reliability", "permuted"),
            *((metric, "intact") for metric in RANKS),
        ],
        "SSDC, the spatial similarity distance correlation, is high when nearby patches are "
        "alike. Where its reliability is low, noise pulls it toward zero. Effective rank counts "
        "the directions that an image's patch tokens span.",
    ),
}


def comparing_page(result: Result, left_out: Mapping[str, str]) -> str:
    """report.html for the result of `report` on several models."""
    abouts = result.about["models"]
    facts = {f"Model {n}": f"{name}: {abouts[name]['model']}" for n, name in enumerate(abouts, 1)}
    shared = image_facts(abouts[result.models[0]])
    title = f"Position in {len(abouts)} Vision Transformers"
    return render_page(title, list(_sections(result, left_out)), facts | shared)


def _sections(result: Result, left_out: Mapping[str, str]) -> Iterator[Section]:
    yield Section(
        "Findings",
        comparing_findings(result),
        tables=[comparing_table(result)],
        note=" ".join(CONDITIONS.values())
        + " Relative depth is the share of a model's blocks that have run: 0 is the input of the "
        "first, and 1 the output, after the final norm. Ranges and bands are 95% intervals over "
        "images. A difference is clear if it is over twice the margin of its own paired interval, "
        "and large enough to matter. Each section below defines its terms, and table.csv holds "
        "every number.",
    )
    yield from omissions(result, left_out)
    for heading, (wanted, note) in _FIGURES.items():
        present = [pair for pair in wanted if not rows_of(result.table, *pair).empty]
        if present:
            yield Section(heading, figures=[panel(result, *pair) for pair in present], note=note)
    if not (differences := clear_differences(result)).empty:
        yield Section("Every clear difference", tables=[differences])


def panel(result: Result, metric: str, condition: str, ax: Axes | None = None) -> Axes:
    """A line for each model by relative depth, or a point each if `metric` has no depth."""
    table = _output_as_last_layer(result)
    rows = rows_of(table, metric, condition)
    draw = curves if has(rows[rows[DEPTH] < 1], "layer") or has(rows, "head") else intervals
    ax = draw(table, metric, by="model", condition=condition, ax=ax)
    set_title(ax, condition)
    return ax


def _output_as_last_layer(result: Result) -> pd.DataFrame:
    """The table with the output's rows at depth 1, so that they end the stream's lines."""
    table = table_of(result)
    at_output = table["variant"] == AT_OUTPUT
    return table.assign(
        layer=table["layer"].mask(at_output, table["layer"].max() + 1),
        **{DEPTH: table[DEPTH].mask(at_output, 1.0)},
    ).drop(columns=["site", "variant"])
