"""`find_units`: two passes over the images, and a table of every unit."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from vitpe_interp.config import Size
from vitpe_interp.data.images import units_of
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.features.passes import own_shuffle, read_passes
from vitpe_interp.features.units.evidence import fewest_images, q_values
from vitpe_interp.features.units.kinds import classify
from vitpe_interp.features.units.result import Units
from vitpe_interp.features.units.source import Source
from vitpe_interp.features.units.sums import IntactSums, PermutedSums
from vitpe_interp.hooks.intervention import Intervention, Interventions
from vitpe_interp.hooks.names import Indices
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.vit import HookedViT, require_model


@torch.no_grad()
def find_units(
    model: HookedViT,
    images: Any,
    site: str | Intervention = "post",
    layers: Indices = None,
    *,
    interventions: Interventions = None,
    false_discovery_rate: float = 0.05,
    size: Size | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Units:
    """Find the neurons, or the features of an autoencoder, that encode position.

    The images are run as they are, and again with their patches shuffled. A unit is positional if
    it keeps to the same cells under the shuffle, where only the model can tell it where it is.
    Memory does not grow with the number of images.

    Args:
        model: The model. Its hooks and open scopes apply.
        images: Anything that `load_images` takes. More of them find weaker units.
        site: `"post"` for the MLPs' neurons, an `SAE` for its features, or another point with one
            vector a token, such as `"resid_pre"`, for its channels.
        layers: The layers of a named site; all by default.
        interventions: Edits that apply in both runs.
        false_discovery_rate: The largest share of the units called positional that may be so by
            chance, on average.
        size: Keep the whole picture, stretched to this size, as in `measure`.
        batch_size: By default, one that suits the model. The result does not depend on it.
        seed: Fixes the shuffles.
        progress: Show a bar on long work.

    Returns:
        `Units`, whose `table` has a row for each unit, with the most positional first.

    Example:
        ```python
        units = vi.find_units(model, images, layers=[0, 1])
        rows = units.table.query("kind == 'row'").head(10)
        conditions = {"intact": [], "ablated": units.ablate(rows), "control": units.control(rows)}
        vi.measure(model, held_out, vi.SSDC(), conditions)
        ```
    """
    require_model(model)
    if not 0 < false_discovery_rate < 1:
        raise ValueError(f"false_discovery_rate lies between 0 and 1, not {false_discovery_rate}.")
    source = Source.of(model, load_images(images), site, layers, interventions, size)
    _require_enough_images(source, false_discovery_rate)
    shuffle = own_shuffle(seed)
    groups = units_of(source.images)
    intact: dict[str, IntactSums] = {}
    permuted: dict[str, PermutedSums] = {}

    def read_intact(activation: Activation) -> None:
        if (name := activation.hook.name) not in intact:
            intact[name] = IntactSums(activation, groups)
        intact[name].add(activation)

    def read_permuted(activation: Activation) -> None:
        if (name := activation.hook.name) in source.points:
            if name not in permuted:
                permuted[name] = PermutedSums(activation)
            permuted[name].add(activation)
        if name in scales:
            permuted[scales[name]].add_gains(source.gain(activation))

    names = list(source.points)
    scales = {source.gain_point(name): name for name in names}
    readers = {
        source.passing(names, "the intact run"): read_intact,
        source.passing([*names, *scales], "the permuted run", shuffle): read_permuted,
    }
    read_passes(readers, source.images, size=size, batch_size=batch_size, progress=progress)

    maps = {
        condition: np.concatenate([sums[name].maps() for name in names])
        for condition, sums in (("intact", intact), ("permuted", permuted))
    }
    photos, peaks = zip(*(intact[name].strongest() for name in names), strict=True)
    table = _table(source, permuted, maps["permuted"], false_discovery_rate)
    ranked = table.iloc[np.lexsort((-table["pos_written"], table["kind"] == "none"))]
    arrays = (maps, np.concatenate(photos), np.concatenate(peaks))
    return Units(
        ranked.reset_index(drop=True), false_discovery_rate, shuffle, source, table, *arrays
    )


def _require_enough_images(source: Source, rate: float) -> None:
    """With fewer, "none" would say nothing about even the plainest unit."""
    n_units = sum(point.n_units for point in source.points.values())
    if len(source.images) < (needed := fewest_images(n_units, rate)):
        raise NotApplicableError(
            f"Telling a positional unit among {n_units:,} from chance takes {needed} images or "
            f"more, and there are {len(source.images)}. Use 100 or more if you can."
        )


def _table(
    source: Source, permuted: dict[str, PermutedSums], maps: np.ndarray, rate: float
) -> pd.DataFrame:
    """A row for each unit, by layer and number."""
    sums = [permuted[name] for name in source.points]
    layers = [point.block for point in source.points.values()]
    counts = [point.n_units for point in source.points.values()]
    reach = np.concatenate([source.squared_reach(n) * permuted[n].gain ** 2 for n in source.points])
    of_map, within, mean_square, firing = np.concatenate([s.statistics() for s in sums], axis=1)
    q = q_values(np.concatenate([each.bets.log_e_values() for each in sums]))
    shapes, positional = classify(torch.cat([s.on_grid(s.bets.shapes) for s in sums])), q <= rate
    with np.errstate(invalid="ignore"):  # for units that never fire
        share, sizes = of_map / within, np.abs(maps)
        by_row, by_column, by_cell = (
            sizes.mean(axes).reshape(len(maps), -1).max(1) / sizes.mean((1, 2))
            for axes in (2, 1, ())
        )
    kind = np.where(positional, shapes.kind, "none")

    def place(values: np.ndarray) -> Any:
        return pd.arrays.IntegerArray(values, mask=~positional | (values < 0))

    return pd.DataFrame(
        {
            "layer": pd.array(layers, dtype="Int64").repeat(counts),
            "unit": np.concatenate([np.arange(count) for count in counts]),
            "kind": pd.array(kind, dtype="str"),
            "row": place(shapes.row),
            "column": place(shapes.column),
            "pos_written": of_map * reach,
            "pos_share": share,
            "selectivity": np.select(
                [kind == "row", kind == "column", kind == "cell"],
                [by_row, by_column, by_cell],
                np.maximum(by_row, by_column),
            ),
            "row_selectivity": by_row,
            "column_selectivity": by_column,
            "total_written": mean_square * reach,
            "firing": firing,
            "q_value": q,
        }
    )
