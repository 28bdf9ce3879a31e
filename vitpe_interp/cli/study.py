"""`vitpe-interp study`."""

import sys
from functools import reduce
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from vitpe_interp.studies.source import parse_setting, read_text, study_path


def study(
    source: str,
    /,
    *,
    data: str | None = None,
    out: Path = Path("studies"),
    seeds: int | None = None,
    epochs: int | None = None,
    runs: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    limit: int | None = None,
    device: str = "cpu",
    settings: Annotated[list[str] | None, Parameter(name="--set", negative=())] = None,
    show: Annotated[bool, Parameter(name="--print", negative=())] = False,
) -> None:
    """Train a family of models, measure them, and report on each claim. Finished work is kept.

    Args:
        source: A TOML file, or a preset: quick, geometry, anchoring, encodings, nopos, manifold.
        data: A named data set, or a folder with a training and a test split.
        out: Models go in OUT/runs, shared by all studies, and the report in OUT/NAME.
        seeds: How many seeds, counted from 0.
        epochs: Epochs for every run.
        runs: Only these runs. Claims that need another read "not run".
        limit: Measure at most this many test images.
        device: Such as cpu or cuda.
        settings: Any key of the study, as in train.batch_size=256. May be repeated.
        show: Print the study's file, to copy and edit, and run nothing.
    """
    path = study_path(source)
    if show:
        if any(given is not None for given in (data, seeds, epochs, runs, limit, settings)):
            raise ValueError("--print shows the file as it is, and takes no overrides.")
        sys.stdout.buffer.write(read_text(path).encode())  # TOML is UTF-8, whatever the console
        return

    from vitpe_interp.distributed import is_main
    from vitpe_interp.studies.reading import load_study
    from vitpe_interp.studies.runner import run_study
    from vitpe_interp.studies.settings import Table, merged
    from vitpe_interp.viz.console import ascii_symbols

    changes = reduce(merged, map(parse_setting, settings or ()), Table())
    loaded = load_study(
        path, data=data, seeds=seeds, epochs=epochs, runs=runs, limit=limit, settings=changes
    )
    result = run_study(loaded, out, device=device)
    if is_main():
        lines = [f"{row.verdict:10} {row.claim} [{row.rule}]" for row in result.claims.itertuples()]
        print(*map(ascii_symbols, lines), result.folder / "report.html", sep="\n")
