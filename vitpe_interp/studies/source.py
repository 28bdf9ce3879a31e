"""Where a study's text comes from: a preset or a file. Nothing here needs torch."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from vitpe_interp.errors import unknown

_PRESETS = Path(__file__).parent / "presets"


def study_path(source: str | os.PathLike[str]) -> Path:
    """The file of a preset, or the file `source` itself."""
    presets = {path.stem: path for path in sorted(_PRESETS.glob("*.toml"))}
    path = Path(source).expanduser()
    if source in presets:
        return presets[str(source)]
    if path.is_file():
        return path.absolute()
    if path.suffix or len(path.parts) > 1:
        raise FileNotFoundError(f"There is no study file {path}.")
    raise ValueError(unknown("preset", str(source), presets))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line's repr shows what an editor hides, such as a no-break space.
        at = re.search(r"at line (\d+)", str(error))
        line = " in " + repr(text.split("\n")[int(at[1]) - 1]) if at else ""
        raise ValueError(f"{path} is not valid TOML: {error}{line}.") from None


def parse_setting(text: str) -> dict[str, Any]:
    """The table that `a.b=value` stands for. A word needs no quotes."""
    key, equals, value = text.partition("=")
    for line in (text, f"{key}='{value}'") if equals else ():
        try:
            return tomllib.loads(line)
        except tomllib.TOMLDecodeError:
            continue
    raise ValueError(f"Cannot read the setting {text!r}. Write it as in train.batch_size=256.")
