"""`Study`: which models to train, what to measure on them, and which claims to judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import final

import pandas as pd

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.metrics.base import Metric
from vitpe_interp.studies.claims import Claim
from vitpe_interp.studies.data import Data
from vitpe_interp.studies.selection import Selection
from vitpe_interp.training.recipe import Recipe

RUNS_FOLDER = "runs"


@final
@dataclass(frozen=True)
class ModelSpec:
    """One kind of model. Its classes come from the data, and with no recipe it stays untrained."""

    cfg: HookedViTConfig
    recipe: Recipe | None
    interventions: tuple[Intervention, ...] = ()


@final
@dataclass(frozen=True)
class Measurement:
    """One call of `measure` for each seed of these runs, on at most `limit` test images."""

    runs: Sequence[str]
    metrics: Sequence[Metric]
    conditions: Mapping[str, tuple[Intervention, ...]]
    limit: int | None = None


@final
@dataclass(frozen=True)
class SectionSpec:
    """A section of the report: a figure or a table for each selection in `show`."""

    heading: str
    show: Sequence[Selection]
    text: str = ""


@final
@dataclass(frozen=True, kw_only=True)
class Study:
    """Runs × seeds, and what to make of them. `load_study` reads one, and `run_study` runs it.

    Attributes:
        name: Its folder among the results.
        title: The report's heading, with `description` under it.
        runs: The kinds of model by name. Each is trained once for each of `seeds`.
        measurements: By name. Runs that they list and `runs` lacks are left out.
        claims: Judged at their own site, and again at the site `beside`.
        sections: Of the report. With none, it shows every metric of every measurement.
    """

    name: str
    title: str
    description: str = ""
    data: Data
    seeds: Sequence[int]
    runs: Mapping[str, ModelSpec]
    measurements: Mapping[str, Measurement]
    claims: Sequence[Claim] = ()
    beside: str | None = None
    sections: Sequence[SectionSpec] = ()

    def __post_init__(self) -> None:
        if self.name.lower() in ("", ".", "..", RUNS_FOLDER):
            raise ValueError(f"A study cannot be called {self.name!r}. Rename its file.")
        if not self.seeds or min(self.seeds) < 0 or len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds is a count above 0, or a list of distinct numbers from 0 up.")
        if not self.runs:
            raise ValueError("A study needs a run, such as [runs.learned].")

    def with_depths(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table` with the column `n_layers`, from which a selection counts negative layers."""
        depths = {name: run.cfg.n_layers for name, run in self.runs.items()}
        return table.assign(n_layers=table["run"].map(depths))
