"""A result on disk: result.json, one file of arrays, and table.csv for other tools."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from vitpe_interp import storage
from vitpe_interp.analysis.tables import COLUMNS, GROUPS, ArrayKey, beside_keys, keys_of, tidy_table

if TYPE_CHECKING:
    from vitpe_interp.analysis.result import Result

RECORD = storage.Record("result.json", key="arrays_file")
_OF_IMAGES = ("row", "image", "value")  # the arrays that hold `per_image`


def write_result(result: "Result", folder: storage.StrPath, extra: Mapping[str, str]) -> None:
    keys, table = keys_of(result.table), result.table.reset_index(drop=True)
    tensors = {str(i): torch.tensor(array) for i, array in enumerate(result.arrays.values())}
    if result.replicates is not None:
        paired = table[keys].merge(result.replicates, "left", keys)[GROUPS]
        tensors["replicates"] = torch.tensor(paired.to_numpy(float))
    names: dict[str, str] = {}
    if result.image_values is not None:
        own = result.image_values.merge(table[keys].reset_index(names="row"), on=keys)
        tensors |= {column: torch.tensor(own[column].to_numpy()) for column in _OF_IMAGES}
        names = dict(zip(own["image"].astype(str), own["name"], strict=True))
    cells = table[list(dict.fromkeys([*keys, *COLUMNS]))].astype(object)
    content = {
        "about": result.about,
        "arrays": list(result.arrays),
        "image_names": names,
        "table": cells.where(cells.notna(), None).to_numpy().tolist(),
    }
    RECORD.write(folder, content, tensors, {"table.csv": storage.csv_text(table), **extra})


def read_result(folder: storage.StrPath) -> tuple[Any, ...]:
    """The fields of the `Result` that `write_result` stored."""
    path = Path(folder).expanduser() / RECORD.name
    content = storage.read_json(path)
    try:
        stored = {key: t.numpy() for key, t in RECORD.tensors(path.parent, content).items()}
        arrays = {ArrayKey(*key): stored[str(i)] for i, key in enumerate(content["arrays"])}
        table = tidy_table(content["table"], "models" in content["about"])
        replicates = beside_keys(table, stored["replicates"]) if "replicates" in stored else None
        own = None
        if "row" in stored:
            rows, ids, values = (stored[column] for column in _OF_IMAGES)
            names = pd.Series([content["image_names"][str(i)] for i in ids], dtype="str")
            own = table[keys_of(table)].iloc[rows].reset_index(drop=True)
            own = own.assign(image=ids, name=names, value=values)
        return table, arrays, content["about"], replicates, own
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a whole result: {error}") from error
