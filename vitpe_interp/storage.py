"""Writing files so that a crash, a full disk or a second writer never costs earlier work."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

from vitpe_interp.distributed import is_main

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
_STAGING = ".vitpe-interp.partial-"
_CHECKSUMS = "export_checksums"

StrPath = str | os.PathLike[str]


@contextmanager
def claim(folder: StrPath) -> Iterator[Path]:
    """Create `folder` and be its only writer until the block ends. Claims nest in one thread.

    Folders that it created are removed if they stay empty. Under `torchrun`, only rank 0 claims.
    """
    path = Path(folder).expanduser()
    if not is_main():
        yield path
        return
    created = [each for each in (path, *path.parents) if not each.exists()]
    lock = filelock.FileLock(path.resolve() / ".vitpe-interp.lock", is_singleton=True)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(
            f"Another process is writing to {path}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise _write_error(path, error) from error
    try:
        yield path
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows cannot remove an open file
                Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):  # one that is not empty
            for each in created:
                each.rmdir()


@final
@dataclass(frozen=True)
class Record:
    """The JSON file of a stored piece of work. It tells our files beside it from the user's.

    It lists the checksums of its exports, which are files for other tools, such as table.csv. One
    that lists none counts every export as ours.

    Attributes:
        name: The file's name.
        key: One that it always has, and another program's file of that name has not. For `write`
            it ends in `_file`: `arrays_file` names the file `arrays-CHECKSUM.safetensors`.
    """

    name: str
    key: str

    @contextmanager
    def reserve(self, folder: StrPath, exports: Iterable[str]) -> Iterator[Path]:
        """`claim` the folder, and raise now if writing these files would replace a user's."""
        with claim(folder) as path:
            if is_main():
                self._checksums(path, exports)
            yield path

    def write(
        self,
        folder: StrPath,
        content: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        exports: Mapping[str, bytes | str],
        outdated: Iterable[str] = (),
    ) -> None:
        """Store `content` and `tensors`, with `exports`. Under `torchrun`, only rank 0 does.

        Args:
            outdated: Exports of earlier work to remove, unless they are written anew or not ours.
        """
        if not is_main():
            return
        packed, stem = tensor_bytes(tensors), self.key.removesuffix("_file")
        # Named by content, so that the record alone decides which work the folder holds.
        own = f"{stem}-{checksum(packed)}.safetensors"
        with claim(folder) as path:
            listed = self._checksums(path, ())
            stale = [
                path / name
                for name in set(outdated) - exports.keys()
                if (path / name).is_file()
                and checksum((path / name).read_bytes()) in listed.get(name, ())
            ]
            files = self.files(path, {**content, self.key: own}, exports)
            write_files(path, {own: packed, **files})
            for earlier in [*stale, *path.glob(f"{stem}-{'[0-9a-f]' * 16}.safetensors")]:
                if earlier.name != own:
                    earlier.unlink()

    def tensors(self, folder: Path, content: Mapping[str, Any]) -> dict[str, Tensor]:
        """Those that `write` stored with this `content` of the record."""
        path = (folder / self.name).with_name(content[self.key])
        if checksum(path.read_bytes()) not in path.name:
            raise ValueError(
                f"{path.name} is truncated or belongs to another {Path(self.name).stem}"
            )
        return {name: tensor.clone() for name, tensor in read_tensors(path).items()}

    def files(
        self, folder: Path, content: Mapping[str, Any], exports: Mapping[str, bytes | str]
    ) -> dict[str, bytes | str]:
        """The record of `content`, and then `exports`, to write into a claimed `folder`."""
        checksums = self._checksums(folder, exports)
        for name, export in exports.items():
            # The earlier file stays ours, since a kill can come before it is replaced.
            earlier = (
                {checksum((folder / name).read_bytes())} if (folder / name).exists() else set()
            )
            checksums[name] = sorted({checksum(_encoded(export)), *earlier})
        return {self.name: versioned_json({**content, _CHECKSUMS: checksums}), **exports}

    def _checksums(self, folder: Path, exports: Iterable[str]) -> dict[str, list[str]]:
        """Those that the record in `folder` lists. Raises if it or an export is not ours."""
        record: dict[str, Any] = {_CHECKSUMS: {}}
        if (folder / self.name).exists():
            record = {}
            with suppress(ValueError, IsADirectoryError):
                record = read_json(folder / self.name)
            if self.key not in record:
                raise foreign_file_error(folder / self.name)
        listed = record.get(_CHECKSUMS)
        for name in exports:
            file = folder / name
            is_ours = file.is_file() and (
                listed is None or checksum(file.read_bytes()) in listed.get(name, ())
            )
            if os.path.lexists(file) and not is_ours:
                raise foreign_file_error(file)
        return listed or {}


def foreign_file_error(file: Path) -> FileExistsError:
    """The refusal to replace a file that may be the user's own."""
    return FileExistsError(
        f"{file} is in the way: this would replace it, and it was made by something else or "
        "changed since. Move it, or choose another folder."
    )


def checksum(content: bytes) -> str:
    """A short hash of a file's content."""
    return hashlib.sha256(content).hexdigest()[:16]


def _encoded(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _write_error(path: Path, error: OSError) -> OSError:
    return OSError(error.errno, f"Could not write to {path}: {error.strerror}")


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
                    file.write(_encoded(content))
                    file.flush()
                    os.fsync(file.fileno())
            for name in files:
                (staging / name).replace(path / name)
        except OSError as error:
            raise _write_error(path, error) from error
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
