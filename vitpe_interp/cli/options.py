"""Options that several subcommands take."""

import re
from typing import Annotated

from cyclopts import Parameter

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]


def sides(size: str) -> tuple[int, int]:
    """The (height, width) of `--size`."""
    if not (found := re.fullmatch(r"(\d+)(?:[x×](\d+))?", size)):
        raise ValueError(f"--size is one number or HEIGHTxWIDTH, such as 224x336, not {size!r}.")
    return int(found[1]), int(found[2] or found[1])


def require_seed(seed: int) -> None:
    if seed < 0:
        raise ValueError(f"--seed must be 0 or more, not {seed}.")
