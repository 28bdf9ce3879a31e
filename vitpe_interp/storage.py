"""Writing files so that a crash, a full disk or a second writer never costs earlier work."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

from vitpe_interp.distributed import is_main

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
_STAGING = ".vitpe-interp.partial-"

StrPath = str | os.PathLike[str]


@contextmanager
def claim(folder: StrPath) -> Iterator[Path]:
    """Create `folder` and be its only writer until the block ends. Claims nest in one thread."""
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.resolve() / ".vitpe-interp.lock", is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(
            f"Another process is writing to {path}. Wait for it, or choose another folder."
        ) from None
    try:
        yield path
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows cannot remove an open file
                Path(lock.lock_file).unlink()
        lock.release()


def write_files(folder: StrPath, files: Mapping[str, bytes | str]) -> None:
    """Write `files` into `folder`. Nothing is replaced until all of them are whole on disk.

    They replace their namesakes one by one, in the order given, and a kill can come between any
    two: order them so that the folder can be read after each. Under `torchrun`, only rank 0 writes.
    """
    if not is_main():
        return
    with claim(folder) as path:
        for abandoned in path.glob(f"{_STAGING}*"):  # by a writer that was killed
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=path))
        try:
            for name, content in files.items():
                with (staging / name).open("wb") as file:
                    file.write(content.encode() if isinstance(content, str) else content)
                    file.flush()
                    os.fsync(file.fileno())
            for name in files:
                (staging / name).replace(path / name)
        except OSError as error:
            raise OSError(error.errno, f"Could not write to {path}: {error.strerror}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def versioned_json(content: Mapping[str, Any]) -> str:
    """`content` as JSON, stamped with the current format version."""
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, less its `format_version`, which must not be newer than ours."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a JSON {type(content).__name__}, not an object.")
    version = content.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {version!r}, and this vitpe_interp reads "
            f"{FORMAT_VERSION}. Upgrade vitpe_interp to open it."
        )
    return content


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """`tensors` in the safetensors format."""
    return safetensors.torch.save({k: t.detach().cpu().contiguous() for k, t in tensors.items()})


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors in a safetensors file. They map the file, so copy any that are kept."""
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


def csv_text(table: "pd.DataFrame") -> str:
    """`table` as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = table.select_dtypes(exclude=["number", "bool"])
    return table.assign(**{name: text[name].map(as_text) for name in text.columns}).to_csv(
        index=False
    )
