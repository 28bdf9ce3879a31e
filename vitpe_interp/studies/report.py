"""A study's report: what was run, the verdicts, and the measurements over seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from vitpe_interp.studies.figures import in_table, shown, spread_text
from vitpe_interp.studies.result import StudyResult
from vitpe_interp.studies.selection import Selection, listed
from vitpe_interp.studies.settings import within
from vitpe_interp.studies.study import SectionSpec, Study
from vitpe_interp.viz.page import Section, render_page


def render_report(study: Study, result: StudyResult) -> str:
    """The whole page."""
    table, about = study.with_depths(result.table), result.about
    recipes = [model["recipe"] for model in about["models"] if model["recipe"]]
    spread = "Values are the mean ± the sample deviation over seeds, and so are bands and bars."
    facts = {
        "Trained on": about["train_images"],
        "Tested on": about["test_images"],
        "Epochs": _distinct(recipe["epochs"] for recipe in recipes) or "none",
        "Seeds": f"{len(study.seeds)} ({_distinct(study.seeds)}). "
        + (spread if study.seeds[1:] else "One seed gives no deviation."),
        "Hardware": _distinct([*(m["hardware"] for m in about["models"]), *about["measured_on"]]),
    }
    sections = [Section("The question", [study.description])] if study.description else []
    sections += [_verdicts(result.claims, study.beside)] if study.claims else []
    sections += [_section(study, spec, table, result) for spec in _section_specs(study, table)]
    return render_page(study.title, [*sections, _what_was_run(study, result)], facts)


def check_sections(study: Study, table: pd.DataFrame) -> None:
    """Raise if a section selects what `table` lacks."""
    for spec in study.sections:
        with within(f"The section {spec.heading!r}"):
            for selection in _available(study, spec, table):
                in_table(selection).values(table)


def _distinct(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def _section_specs(study: Study, table: pd.DataFrame) -> Sequence[SectionSpec]:
    if study.sections:
        return study.sections
    keys = ["measurement", "metric", "site", "variant"]
    distinct = table[keys].drop_duplicates().astype(object)
    entries: list[Any] = distinct.where(distinct.notna(), None).to_dict("records")
    return [
        SectionSpec(name, [Selection(**entry) for entry in entries if entry["measurement"] == name])
        for name in table["measurement"].unique()
    ]


def _available(study: Study, spec: SectionSpec, table: pd.DataFrame) -> Sequence[Selection]:
    """The section's selections. Where runs were left out, only what the others give of them."""
    if all(run in study.runs for block in study.measurements.values() for run in block.runs):
        return spec.show
    narrowed = []
    for selection in spec.show:
        rows = table
        for column in ("metric", "run", "condition", "measurement", "site", "variant"):
            names = listed(getattr(in_table(selection), column))
            rows = rows[rows[column].isin(names)] if names else rows
        if len(rows):
            runs, conditions = (list(rows[column].unique()) for column in ("run", "condition"))
            narrowed.append(replace(selection, run=runs, condition=conditions))
    return narrowed


def _section(study: Study, spec: SectionSpec, table: pd.DataFrame, result: StudyResult) -> Section:
    with within(f"The section {spec.heading!r}"):
        selections = _available(study, spec, table)
        items = [item for selection in selections for item in shown(selection, table, result)]
    n_missing = len(spec.show) - len(selections)
    return Section(
        spec.heading,
        [spec.text] if spec.text else [],
        [item for item in items if not isinstance(item, pd.DataFrame)],
        [item for item in items if isinstance(item, pd.DataFrame)],
        f"Not run: {n_missing} of this section's {len(spec.show)} parts." if n_missing else "",
    )


def _measured(claims: pd.DataFrame, suffix: str = "") -> list[str]:
    cells = claims[[name + suffix for name in ("value", "deviation", "layer")]]
    return [
        spread_text(value, deviation).replace(" ", "\N{NO-BREAK SPACE}")
        + ("" if pd.isna(layer) else f" in layer\N{NO-BREAK SPACE}{layer}")
        for value, deviation, layer in cells.itertuples(index=False)
    ]


def _verdicts(claims: pd.DataFrame, beside: str | None) -> Section:
    words = claims[["claim", "published"]]
    is_first = (words != words.shift()).any(axis=1)
    table = pd.DataFrame(
        {
            "Claim": claims["claim"].where(is_first, ""),
            "Published": claims["published"].where(is_first, ""),
            "Rule": claims["rule"].str.replace(r"([<>≤≥]) ", "\\1\N{NO-BREAK SPACE}", regex=True),
            "Measured": _measured(claims),
            "Verdict": claims["verdict"],
        }
    )
    if claims["verdict_beside"].notna().any():
        table[f"At {beside}"] = claims["verdict_beside"] + ": " + _measured(claims, "_beside")
    counts = claims["verdict"].value_counts()
    return Section(
        "Claims",
        [f"Of {len(claims)} checks: {', '.join(f'{n} {word}' for word, n in counts.items())}."],
        tables=[table],
        note="A rule is applied to the mean over seeds; it is not a test of significance. Where it "
        "covers several layers it must hold in each, and the least favourable is shown.",
    )


def _what_was_run(study: Study, result: StudyResult) -> Section:
    models = []
    for name, run in study.runs.items():
        records = [model for model in result.about["models"] if model["run"] == name]
        recipes = [record["recipe"] for record in records if record["recipe"]]
        settings = (f"{r['epochs']}, batch {r['batch_size']}, {r['precision']}" for r in recipes)
        models.append(
            {
                "Run": name,
                "Layers × width": f"{run.cfg.n_layers} × {run.cfg.d_model}",
                "Grid": "×".join(map(str, run.cfg.grid)),
                "Parameters": f"{records[0]['parameters']:,}",
                "For position": f"{records[0]['position_parameters']:,}",
                "Epochs": _distinct(settings) or "untrained",
                "While training": _distinct(run.interventions) or None,
                "Seconds a seed": f"{sum(r['seconds'] for r in records) / len(records):,.0f}",
            }
        )
    measurements = [
        {
            "Measurement": name,
            "Images": f"{result.about['n_images'][name]:,}",
            "Runs": _distinct(run for run in block.runs if run in study.runs) or "not run",
            "Metrics": _distinct(block.metrics),
            "Conditions": "; ".join(
                f"{condition}: {' + '.join(map(repr, edits))}" if edits else condition
                for condition, edits in block.conditions.items()
            ),
        }
        for name, block in study.measurements.items()
    ]
    tables = [pd.DataFrame(rows) for rows in (models, measurements) if rows]
    return Section("What was run", tables=tables, note="Every number is in table.csv.")
