"""What `measure` returns: a tidy table, some arrays, and how they were made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, final

import numpy as np
import pandas as pd
import torch

from vitpe_interp import storage
from vitpe_interp.distributed import is_main
from vitpe_interp.errors import require_choice
from vitpe_interp.metrics.base import Array, Row
from vitpe_interp.metrics.probes.fitted import FittedProbe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECORD = storage.Record("result.json", key="arrays_file")
COLUMNS = {
    **dict.fromkeys(("condition", "metric", "variant", "site"), "str"),
    **dict.fromkeys(("layer", "head"), "Int64"),
    **dict.fromkeys(("value", "low", "high", "chance", "control"), "float64"),
    "n_images": "int64",
}


class ArrayKey(NamedTuple):
    """What an array is and where it was measured, in the table's terms."""

    condition: str
    name: str
    variant: str | None
    site: str | None
    layer: int | None


def _table(rows: Iterable[Any]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), columns=list(COLUMNS), dtype=object)
    return table.astype(COLUMNS).where(table.notna())


@final
@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The numbers of one measurement.

    Attributes:
        table: One row a number: condition, metric, variant, site, layer, head, value, the 95%
            interval (low, high), chance, control and n_images. What does not apply is empty.
        arrays: Results that are more than one number; see `array`.
        about: The model, images, conditions, metrics and seed, in words.
    """

    table: pd.DataFrame
    arrays: Mapping[ArrayKey, np.ndarray]
    about: Mapping[str, Any]

    @classmethod
    def from_findings(
        cls,
        findings: Iterable[tuple[str, str | None, str | None, Row | Array]],
        about: Mapping[str, Any],
    ) -> Self:
        """A result from (condition, variant, site, what an accumulator found)."""
        rows, arrays = [], {}
        for condition, variant, site, found in findings:
            if isinstance(found, Array):
                key = ArrayKey(condition, found.name, variant, site, found.layer)
                arrays[key] = np.asarray(found.values, dtype=np.float32)
            else:
                where = (condition, found.metric, variant, site, found.layer, found.head)
                numbers = map(float, (*found.estimate, found.chance, found.control))
                rows.append((*where, *numbers, found.n_images))
        return cls(_table(rows), arrays, about)

    @property
    def skipped(self) -> list[str]:
        """The files that `skip_unreadable` left out."""
        return list(self.about["skipped"])

    def array(
        self,
        name: str,
        condition: str | None = None,
        layer: int | None = None,
        *,
        site: str | None = None,
        variant: str | None = None,
    ) -> np.ndarray:
        """One array. An argument may be left out where only one value of it was measured."""
        wanted = ArrayKey(condition, name, variant, site, layer)  # type: ignore[arg-type]
        keys = list(self.arrays)
        for part in ("name", "condition", "site", "variant", "layer"):
            present = list(dict.fromkeys(getattr(key, part) for key in keys))
            value = getattr(wanted, part)
            if value is None and len(present) == 1:
                continue
            if value is None and None not in present:
                raise ValueError(f"Say which {part} of {name!r}: {', '.join(map(str, present))}.")
            if part == "layer" and value is not None and value < 0:
                value += self.about["n_layers"]
            require_choice("array" if part == "name" else f"{part} of {name!r}", value, present)
            keys = [key for key in keys if getattr(key, part) == value]
        return self.arrays[keys[0]]

    def similarity(
        self, condition: str | None = None, layer: int | None = None, *, site: str | None = None
    ) -> np.ndarray:
        """The (patch, patch) mean cosines behind `SSDC`.

        `array("similarity", ...)` has them as (rows, columns, rows, columns).
        """
        on_grid = self.array("similarity", condition, layer, site=site)
        return on_grid.reshape(on_grid.shape[0] * on_grid.shape[1], -1)

    def probe(
        self,
        condition: str | None = None,
        layer: int | None = None,
        *,
        site: str | None = None,
        variant: str | None = None,
    ) -> FittedProbe:
        """The probe that `PositionProbe` fitted at one layer, or with no `layer`, at each."""
        name = "probe_images" if layer is None else "probe_task"
        found = self.array(name, condition, layer, site=site, variant=variant)
        at = next(key for key, array in self.arrays.items() if array is found)
        arrays = {
            (key.layer, key.name): array
            for key, array in self.arrays.items()
            if key._replace(name=name, layer=at.layer) == at
            and (layer is None or key.layer in (None, at.layer))
        }
        return FittedProbe.from_arrays(arrays, str(at.site), f"{at.variant} from {at.condition}")

    def save(self, folder: storage.StrPath, extra: Mapping[str, str] | None = None) -> None:
        """Write result.json and the arrays, which `load` reads, and table.csv for other tools.

        Args:
            folder: Created if need be. An earlier result there stays whole until this one is.
            extra: More text files by name, written together with these.

        Raises:
            FileExistsError: If it would replace a file that it did not write, or one that was
                changed since.
        """
        if not is_main():
            return
        tensors = {str(i): torch.tensor(array) for i, array in enumerate(self.arrays.values())}
        packed = storage.tensor_bytes(tensors)
        # Named by content, so that result.json alone decides which result the folder holds.
        arrays_file = f"arrays-{storage.checksum(packed)}.safetensors"
        cells = self.table[list(COLUMNS)].astype(object)
        content = {
            "about": self.about,
            "arrays_file": arrays_file,
            "arrays": list(self.arrays),
            "table": cells.where(cells.notna(), None).to_numpy().tolist(),
        }
        exports = {"table.csv": storage.csv_text(self.table), **(extra or {})}
        with storage.claim(folder) as path:
            storage.write_files(path, {arrays_file: packed, **RECORD.files(path, content, exports)})
            for stale in set(path.glob(f"arrays-{'[0-9a-f]' * 16}.safetensors")) - {
                path / arrays_file
            }:
                stale.unlink()

    @classmethod
    def load(cls, folder: storage.StrPath) -> Self:
        """Open what `save` wrote."""
        path = Path(folder).expanduser() / RECORD.name
        content = storage.read_json(path)
        try:
            arrays_path = path.with_name(content["arrays_file"])
            if storage.checksum(arrays_path.read_bytes()) not in arrays_path.name:
                raise ValueError(f"{arrays_path.name} is truncated or belongs to another result")
            tensors = storage.read_tensors(arrays_path)
            keys = [ArrayKey(*key) for key in content["arrays"]]
            arrays = {key: tensors[str(i)].numpy().copy() for i, key in enumerate(keys)}
            return cls(_table(content["table"]), arrays, content["about"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a whole result: {error}") from error

    def plot(self) -> "Figure":
        """One figure of everything measured. `vi.plot` has each kind of panel by itself."""
        from vitpe_interp.viz.overview import overview

        return overview(self)

    def _repr_html_(self) -> str:
        from vitpe_interp.viz.overview import summary
        from vitpe_interp.viz.page import render_table

        return render_table(summary(self.table), f"{self!r}. See .table and .plot() for all of it.")

    def __repr__(self) -> str:
        conditions, metrics = (", ".join(self.table[c].unique()) for c in ("condition", "metric"))
        skipped = f" ({len(self.skipped)} unreadable files skipped)" if self.skipped else ""
        return f"Result({metrics}; under {conditions}; on {self.about['n_images']} images{skipped})"
