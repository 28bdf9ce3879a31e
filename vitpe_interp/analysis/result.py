"""What `measure` returns: a tidy table, some arrays, and how they were made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, final

import numpy as np
import pandas as pd

from vitpe_interp import storage
from vitpe_interp.analysis.comparison import compare
from vitpe_interp.analysis.result_files import read_result, write_result
from vitpe_interp.analysis.tables import GROUPS, ArrayKey, beside_keys, tidy_table
from vitpe_interp.distributed import is_main
from vitpe_interp.errors import require_choice
from vitpe_interp.metrics.base import Array, Row
from vitpe_interp.metrics.probes.fitted import FittedProbe

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@final
@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The numbers of one measurement.

    Attributes:
        table: One row a number: condition, metric, variant, site, layer, head, value, the 95%
            interval (low, high), chance, control and n_images. What does not apply is empty.
            With several models, a `model` column comes first.
        arrays: Results that are more than one number; see `array`.
        about: The model, images, conditions, metrics and seed, in words. With several models,
            `about["models"]` has that of each.
        replicates: Each row's value without each tenth of the images, which `compare` pairs.
    """

    table: pd.DataFrame
    arrays: Mapping[ArrayKey, np.ndarray]
    about: Mapping[str, Any]
    replicates: pd.DataFrame | None = None
    image_values: pd.DataFrame | None = None

    @classmethod
    def from_findings(
        cls,
        findings: Iterable[tuple[str, str | None, str | None, Row | Array]],
        about: Mapping[str, Any],
    ) -> Self:
        """A result from (condition, variant, site, what an accumulator found)."""
        rows, replicates, arrays = [], [], {}
        for condition, variant, site, found in findings:
            if isinstance(found, Array):
                key = ArrayKey(condition, found.name, variant, site, found.layer)
                arrays[key] = np.asarray(found.values, dtype=np.float32)
            else:
                where = (condition, found.metric, variant, site, found.layer, found.head)
                numbers = map(float, (*found.estimate[:3], found.chance, found.control))
                rows.append((*where, *numbers, found.n_images))
                replicates.append(np.broadcast_to(found.estimate.replicates, len(GROUPS)))
        table = tidy_table(rows)
        return cls(table, arrays, about, beside_keys(table, replicates))

    @classmethod
    def from_models(cls, results: Mapping[str, "Result"]) -> Self:
        """One result from those of single models, by name, which were measured on the same images.

        They may differ in their metrics and conditions.
        """
        abouts = {name: dict(result.about) for name, result in results.items()}
        shared = ("images", "n_images", "seed", "skipped")
        about = {key: next(iter(abouts.values()))[key] for key in shared}
        for name, own in abouts.items():
            if differing := [key for key in shared if own[key] != about[key]]:
                raise ValueError(f"The result of {name!r} differs in its {differing[0]}.")

        def joined(part: str) -> Any:
            tables = {name: getattr(result, part) for name, result in results.items()}
            if any(table is None for table in tables.values()):
                return None
            whole = pd.concat(tables, names=["model"]).reset_index("model")
            return whole.reset_index(drop=True).astype({"model": "str"})

        arrays = {
            key._replace(model=name): array
            for name, result in results.items()
            for key, array in result.arrays.items()
        }
        about["models"] = abouts
        return cls(joined("table"), arrays, about, joined("replicates"), joined("image_values"))

    @property
    def models(self) -> list[str]:
        """The names of its models, if it is of several."""
        return list(self.about.get("models", ()))

    def of_model(self, name: str) -> "Result":
        """The result of the model `name` alone, for its arrays, probes and figures."""
        require_choice("model", name, self.models)

        def own(table: Any) -> Any:
            rows = None if table is None else table[table["model"] == name]
            return None if rows is None else rows.drop(columns="model").reset_index(drop=True)

        arrays = {k._replace(model=None): a for k, a in self.arrays.items() if k.model == name}
        about = self.about["models"][name]
        return Result(own(self.table), arrays, about, own(self.replicates), own(self.image_values))

    def compare(
        self, first: str, second: str, *, by: Literal["condition", "model"] | None = None
    ) -> pd.DataFrame:
        """`first` less `second`, with the 95% interval of that difference.

        Both saw the same images, so this interval is often far narrower than their own two, and
        is the one that says whether they differ.

        Args:
            first: A condition, or a model.
            second: Another of the same kind.
            by: Which kind, if the names are both.

        Returns:
            A row for each that both have in `table`, with `value`, `low`, `high` and `n_images`.
            Two models are paired at equal shares of their depth, under the first's `layer`, and
            without the rows of single heads.

        Example:
            ```python
            result.compare("permuted", "intact").query("metric == 'ssdc' and high < 0")
            ```
        """
        return compare(self, first, second, by)

    @property
    def per_image(self) -> pd.DataFrame:
        """A row for each image and row of `table` that is a mean over images.

        It has the table's keys, the index of the `image`, its `name` and its `value`.
        """
        if self.image_values is None:
            raise ValueError("The images' own values were not kept. Measure with per_image=True.")
        return self.image_values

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
        if self.models:
            raise ValueError(f"Choose a model first, as in result.of_model({self.models[0]!r}).")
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
        if is_main():
            write_result(self, folder, extra or {})

    @classmethod
    def load(cls, folder: storage.StrPath) -> Self:
        """Open what `save` wrote."""
        return cls(*read_result(folder))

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
        images = f"on {self.about['n_images']} images{skipped}"
        models = f"of {', '.join(self.models)}; " if self.models else ""
        return f"Result({metrics}; {models}under {conditions}; {images})"
