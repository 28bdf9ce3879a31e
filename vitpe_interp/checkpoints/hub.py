"""A checkpoint on the Hugging Face hub: one commit, whose files are downloaded when asked for."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, final

from tqdm.auto import tqdm

from vitpe_interp.checkpoints.files import ADAPTER, CONFIG, Files
from vitpe_interp.storage import StrPath


@dataclass(frozen=True, kw_only=True)
class Access:
    """How to reach the hub and its cache. `HookedViT.from_pretrained` describes the fields."""

    cache_dir: StrPath | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False

    def __post_init__(self) -> None:
        # The HTTP client would refuse it too, but would quote it.
        if isinstance(self.token, str) and re.search(r"[^!-~]", self.token):
            raise ValueError("The token holds a space, a line break or a character beyond ASCII.")


@final
class Hub(Files):
    """Which files exist is read from the commit's own list, so it does not depend on the cache."""

    def __init__(self, repo: str, revision: str | None, subfolder: str, access: Access) -> None:
        import huggingface_hub as hub
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        self.repo, self.subfolder, self.access = repo, subfolder, access
        self.cache_dir = None if access.cache_dir is None else Path(access.cache_dir).expanduser()
        small_files = [glob.escape(self._in_repo(name)) for name in (CONFIG, ADAPTER)]
        with self._downloading(CONFIG if revision is None else f"{CONFIG} at {revision!r}"):
            snapshot = hub.snapshot_download(
                repo,
                revision=revision,
                allow_patterns=small_files,
                tqdm_class=_NoProgressBar,
                **self._options(),
            )
        self.snapshot = Path(snapshot)
        self.commit = self.snapshot.name
        try:
            tree = hub.get_cached_repo_tree(repo, revision=self.commit, cache_dir=self.cache_dir)
            self.listed: set[str] | None = {file.path for file in tree}
        except CachedRepoTreeNotFoundError:  # offline, in a cache that timm or transformers filled
            self.listed = None

    def find(self, *names: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        paths = [self._in_repo(name) for name in names]
        if self.listed is None:
            return self._find_in_cache(paths)
        path = next((path for path in paths if path in self.listed), None)
        if path is None:
            return None
        with self._downloading(path):
            return Path(hf_hub_download(self.repo, path, revision=self.commit, **self._options()))

    def origin(self) -> dict[str, str]:
        return {"commit": self.commit}

    def _find_in_cache(self, paths: list[str]) -> Path | None:
        """With no list of files, a second choice counts only if the first is known not to exist."""
        from huggingface_hub import try_to_load_from_cache

        # Each answer is a path, None for "not known", or a marker for "known not to exist".
        answers = [try_to_load_from_cache(self.repo, p, self.cache_dir, self.commit) for p in paths]
        for index, answer in enumerate(answers):
            if isinstance(answer, str):
                if None in answers[:index]:
                    raise OSError(
                        f"The cache has {paths[index]} of {self.repo}, and cannot tell whether the "
                        f"hub has {paths[answers.index(None)]}, which would come first. Load it "
                        f"once online, or give the cached folder as the name: {self.snapshot}"
                    )
                return Path(answer)
        return None

    def _in_repo(self, name: str) -> str:
        return str(PurePosixPath(self.subfolder, name))

    def _options(self) -> dict[str, Any]:
        return vars(self.access) | {"cache_dir": self.cache_dir}

    @contextmanager
    def _downloading(self, what: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.repo} is gated. Accept its terms on the hub, then run `hf auth login` or "
                "pass token=."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.repo!r} is neither a folder nor a model on the Hugging Face hub. "
                "If it is private, run `hf auth login` or pass token=."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.repo} has no {what}: no such revision.") from error
        except Exception as error:  # a broken transfer raises the HTTP client's own types
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            outcome = (
                "local_files_only=True rules out a download."
                if self.access.local_files_only
                else f"the download failed. Check the name, revision and network. ({reason})"
            )
            raise OSError(
                f"{self.repo!r} is not a folder, its {what} is not in the hub cache, and {outcome}"
            ) from error

    def __str__(self) -> str:
        name = str(PurePosixPath(self.repo, self.subfolder))
        return name if self.listed is not None else f"The offline copy of {name}"


class _NoProgressBar(tqdm):  # type: ignore[type-arg]
    """`snapshot_download` would draw its bars at every load, even with nothing to download."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)
