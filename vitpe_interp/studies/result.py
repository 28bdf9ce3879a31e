"""What `run_study` returns: the tidy table, the verdicts, and the way to each model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, final

import pandas as pd

from vitpe_interp import storage
from vitpe_interp.analysis import tables as measured
from vitpe_interp.analysis.result import Result
from vitpe_interp.errors import require_choice
from vitpe_interp.studies.claims import verdict_table
from vitpe_interp.vit import HookedViT

COLUMNS = {"run": "str", "seed": "int64", "measurement": "str", **measured.COLUMNS}
_RECORD = storage.Record("study.json", key="claims")
_KEYS = ["run", "measurement", "condition", "metric", "variant", "site", "layer", "head"]


def study_table(rows: Any) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(COLUMNS), dtype=object)
    return table.astype(COLUMNS).where(table.notna())


def over_seeds(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """`keys`, and the mean, deviation and n_seeds of the values that share them."""
    seeds = table.groupby(keys, sort=False, dropna=False)["value"]
    summary = seeds.agg(mean="mean", deviation="std", n_seeds="size")
    summary.loc[seeds.count().to_numpy() < summary["n_seeds"], ["mean", "deviation"]] = None
    return summary.reset_index()


@final
@dataclass(frozen=True, eq=False, repr=False)
class StudyResult:
    """The numbers of a study.

    Attributes:
        table: `Result.table` for every model, after the columns run, seed and measurement.
        claims: One row a comparison: claim, published, rule, value, deviation, layer and verdict,
            and the last four again for the study's `beside` site.
        about: What was really run: the data, and each model's recipe, hardware and folder.
        folder: Where report.html and table.csv are.
    """

    table: pd.DataFrame
    claims: pd.DataFrame
    about: Mapping[str, Any]
    folder: Path

    @property
    def summary(self) -> pd.DataFrame:
        """The table's `mean` and sample `deviation` over seeds, missing where any seed's is."""
        return over_seeds(self.table, _KEYS)

    def model(self, run: str, seed: int | None = None) -> HookedViT:
        """One of the study's models: by default, that of its first seed."""
        return HookedViT.from_pretrained(self.folder.parent / self._record(run, seed)["folder"])

    def measurement(self, name: str, run: str, seed: int | None = None) -> Result:
        """One measurement of one model, with its arrays and probes."""
        folders = self._record(run, seed)["measured"]
        require_choice(f"measurement of {run!r}", name, folders)
        return Result.load(self.folder.parent / folders[name])

    def _record(self, run: str, seed: int | None) -> Mapping[str, Any]:
        records = {(record["run"], record["seed"]): record for record in self.about["models"]}
        seed = self.about["seeds"][0] if seed is None else seed
        require_choice("run", run, dict.fromkeys(name for name, _ in records))
        require_choice("seed", seed, self.about["seeds"])
        record: Mapping[str, Any] = records[run, seed]
        return record

    @staticmethod
    def reserve(folder: Path) -> AbstractContextManager[Path]:
        """Hold `folder` for a study. One where `write` would replace a user's file is refused."""
        return _RECORD.reserve(folder, ["table.csv", "claims.csv", "report.html"])

    def write(self, page: str) -> None:
        """Write study.json, which `load` reads, the tables, and `page` as report.html."""
        tables = {"table": self.table, "claims": self.claims}
        cells = {
            name: table.astype(object).where(table.notna(), None).to_numpy().tolist()
            for name, table in tables.items()
        }
        exports = {f"{name}.csv": storage.csv_text(table) for name, table in tables.items()}
        content = {"about": self.about, **cells}
        files = _RECORD.files(self.folder, content, {**exports, "report.html": page})
        storage.write_files(self.folder, files)

    @classmethod
    def load(cls, folder: storage.StrPath) -> Self:
        """Open the folder that holds a study's report, such as `"studies/quick"`."""
        path = Path(folder).expanduser().resolve() / _RECORD.name
        content = storage.read_json(path)
        try:
            tables = study_table(content["table"]), verdict_table(content["claims"])
            return cls(*tables, content["about"], path.parent)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a whole study: {error}") from error

    def __repr__(self) -> str:
        counts = self.claims["verdict"].value_counts()
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"StudyResult({len(self.about['models'])} models; claims: {verdicts or 'none'})"
