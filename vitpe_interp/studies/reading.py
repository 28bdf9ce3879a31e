"""`load_study`: from a TOML file and the caller's overrides to a checked `Study`."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vitpe_interp.config import HookedViTConfig, Preprocessing
from vitpe_interp.data.load import LABEL_KEYWORDS
from vitpe_interp.data.named import NAMES
from vitpe_interp.errors import require_choice, require_positive
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.metrics.base import Metric
from vitpe_interp.model.position.scheme import SCHEMES
from vitpe_interp.storage import StrPath
from vitpe_interp.studies.claims import Claim
from vitpe_interp.studies.data import Data
from vitpe_interp.studies.selection import Selection, listed
from vitpe_interp.studies.settings import Table, build, merged, public_value, typed, within
from vitpe_interp.studies.source import read_toml, study_path
from vitpe_interp.studies.study import Measurement, ModelSpec, SectionSpec, Study
from vitpe_interp.training.recipe import Recipe

_LARGE_SIDE = 100  # pixels; between CIFAR or Tiny ImageNet, and ImageNet

_Entries = list[str | Table]
_Names = Mapping[str, list[str]]  # those that the study defines, by kind


@dataclass(frozen=True, kw_only=True)
class _File:
    title: str = ""
    description: str = ""
    seeds: int | list[int] = 1
    beside: str | None = None
    data: Table
    model: Table = field(default_factory=dict)
    train: Table = field(default_factory=dict)
    runs: dict[str, Table]
    conditions: dict[str, _Entries] = field(default_factory=dict)
    measure: dict[str, Table] = field(default_factory=dict)
    claims: list[Table] = field(default_factory=list)
    sections: list[Table] = field(default_factory=list)
    large_images: Table = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class _RunTable:
    model: Table = field(default_factory=dict)
    train: Table = field(default_factory=dict)
    interventions: _Entries = field(default_factory=list)
    trained: bool = True


@dataclass(frozen=True, kw_only=True)
class _MeasureTable:
    metrics: _Entries
    runs: list[str] | None = None
    conditions: list[str] = field(default_factory=lambda: ["intact"])
    limit: int | None = None


def load_study(
    source: StrPath,
    *,
    data: StrPath | None = None,
    seeds: int | Sequence[int] | None = None,
    epochs: int | None = None,
    runs: Sequence[str] | None = None,
    limit: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Study:
    """Read a preset or a TOML file. An unknown key is an error that names the nearest.

    Example:
        ```python
        study = vi.load_study("geometry", seeds=1, settings={"train": {"batch_size": 256}})
        ```

    Args:
        source: A preset's name, or a file. Paths inside a file are relative to it.
        data: A named data set, or a folder with a training and a test split.
        seeds: How many, counted from 0, or a list of them.
        epochs: For every run.
        runs: Only these. Claims that need another read "not run".
        limit: The most test images that any measurement sees.
        settings: Tables to merge into the file's.
    """
    path = study_path(source)
    table, changes = read_toml(path), dict(settings or {})
    if data is not None:
        changes = merged(changes, {"data": {"source": str(data)}})
    if limit is not None:
        changes = merged(changes, {"data": {"test_limit": limit}})
    if seeds is not None:
        changes["seeds"] = seeds if isinstance(seeds, int) else list(seeds)
    for key in ("source", "labels"):
        if isinstance(given := typed("data", changes.get("data", {}), Table).get(key), str):
            changes = merged(changes, {"data": {key: _located(given, Path.cwd())}})

    with within(path.name):
        study = _study(path.stem, merged(table, changes), path.parent)
        if for_large := merged(table, changes).get("large_images"):
            with within("[large_images]"):
                large = _study(path.stem, merged(merged(table, for_large), changes), path.parent)
            study = large if _has_large_images(study.data) else study
    chosen = list(study.runs) if runs is None else listed(runs)
    for name in chosen:
        require_choice("run", name, study.runs)
    kept = {name: run for name, run in study.runs.items() if name in chosen}
    if epochs is not None:
        kept = {
            name: replace(run, recipe=run.recipe and replace(run.recipe, epochs=epochs))
            for name, run in kept.items()
        }
    return replace(study, runs=kept)


def _located(source: str, base: Path) -> str:
    path = base / Path(source).expanduser()
    return source if source in (*NAMES, *LABEL_KEYWORDS) and not path.exists() else str(path)


def _has_large_images(data: Data) -> bool:
    if data.source in NAMES:
        return False
    sample = replace(data, train_limit=9).train()
    return statistics.median(min(image.size) for image in sample) >= _LARGE_SIDE


def _study(name: str, table: Table, base: Path) -> Study:
    file = build(_File, table)
    with within("[data]"):
        data = build(Data, file.data)
    data = replace(data, source=_located(data.source, base))
    data = replace(data, labels=data.labels and _located(data.labels, base))
    # Checked alone first, so that a mistake is named where it stands.
    with within("[model]"):
        _config(file.model)
    with within("[train]"):
        _recipe(file.train)
    runs, measurements, claims, sections = {}, {}, [], []
    conditions: dict[str, tuple[Intervention, ...]] = {"intact": ()}
    for key, entry in file.runs.items():
        with within(f"[runs.{key}]"):
            runs[key] = _run(build(_RunTable, entry), file, base)
    for key, entries in file.conditions.items():
        with within(f"[conditions] {key}"):
            conditions[key] = _interventions(entries, base)
    for key, entry in file.measure.items():
        with within(f"[measure.{key}]"):
            measurements[key] = _measurement(build(_MeasureTable, entry), list(runs), conditions)
    names = {"run": list(runs), "condition": list(conditions), "measurement": list(measurements)}
    for number, entry in enumerate(file.claims, 1):
        with within(f"[[claims]] number {number}"):
            claims.append(_claim(entry, names))
    for number, entry in enumerate(file.sections, 1):
        with within(f"[[sections]] number {number}"):
            sections.append(_section(entry, names))
    return Study(
        name=name,
        title=file.title or name,
        description=file.description,
        data=data,
        seeds=tuple(range(file.seeds) if isinstance(file.seeds, int) else file.seeds),
        runs=runs,
        measurements=measurements,
        claims=tuple(claims),
        beside=file.beside,
        sections=tuple(sections),
    )


def _config(table: Table) -> HookedViTConfig:
    for key in {"n_classes", "class_names"} & set(table):
        raise ValueError(f"{key} comes from the data. Leave it out.")
    table, preprocessing = dict(table), None
    if "preprocessing" in table:
        with within("preprocessing"):
            preprocessing = build(Preprocessing, table.pop("preprocessing"))
    cfg = build(HookedViTConfig, table, preprocessing=preprocessing, provenance={})
    for scheme in cfg.schemes:
        require_choice("pos_encoding", scheme, ["none", *SCHEMES])
    return cfg


def _recipe(table: Table) -> Recipe:
    if "seed" in table:
        raise ValueError("The seed comes from the study's seeds. Leave it out.")
    return build(Recipe, table)


def _interventions(entries: _Entries, base: Path) -> tuple[Intervention, ...]:
    def opened(entry: str | Table) -> str | Table:
        if isinstance(entry, str) or "styles" not in entry:
            return entry
        return entry | {"styles": _located(typed("styles", entry["styles"], str), base)}

    return tuple(public_value(Intervention, opened(entry)) for entry in entries)  # type: ignore[type-abstract]


def _run(table: _RunTable, file: _File, base: Path) -> ModelSpec:
    if not table.trained and (table.train or table.interventions):
        raise ValueError("A run with trained = false takes no train or interventions.")
    recipe = _recipe(merged(file.train, table.train)) if table.trained else None
    cfg = _config(merged(file.model, table.model))
    return ModelSpec(cfg, recipe, _interventions(table.interventions, base))


def _measurement(
    table: _MeasureTable, runs: list[str], conditions: Mapping[str, tuple[Intervention, ...]]
) -> Measurement:
    for name in table.runs or ():
        require_choice("run", name, runs)
    for name in table.conditions:
        require_choice("condition", name, conditions)
    if table.limit is not None:
        require_positive(limit=table.limit)
    return Measurement(
        tuple(runs if table.runs is None else table.runs),
        tuple(public_value(Metric, entry) for entry in table.metrics),  # type: ignore[type-abstract]
        {name: conditions[name] for name in table.conditions},
        table.limit,
    )


def _selection(table: Table, names: _Names) -> Selection:
    selection = build(Selection, table)
    for kind, choices in names.items():
        for name in listed(getattr(selection, kind)):
            require_choice(kind, name, choices)
    return selection


def _claim(table: Table, names: _Names) -> Claim:
    """`minus` and `over` say only how they differ from `value`."""
    sides = {
        key: _selection(
            typed("value", table.get("value", {}), Table) | typed(key, side, Table), names
        )
        for key, side in table.items()
        if key in ("value", "minus", "over")
    }
    return build(Claim, {key: table[key] for key in table if key not in sides}, **sides)


def _section(table: Table, names: _Names) -> SectionSpec:
    rest = dict(table)
    if "show" not in rest:
        return build(SectionSpec, rest)  # which names the key that is mistyped or missing
    show = tuple(_selection(entry, names) for entry in typed("show", rest.pop("show"), list[Table]))
    return build(SectionSpec, rest, show=show)
