"""What the name of a model means: a folder, a shipped model, a hub id or one of timm's names."""

import re
from pathlib import Path
from typing import Any

from vitpe_interp.checkpoints.files import CONFIG, FOR_BARE_WEIGHTS, Files, Folder
from vitpe_interp.checkpoints.hub import Access, Hub
from vitpe_interp.errors import unknown
from vitpe_interp.storage import StrPath

SHIPPED = Path(__file__).parent / "shipped"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_BARE_NAME = re.compile(r"[\w.-]*")
_SOURCE_PREFIX = re.compile(r"[\w-]{2,}:")  # one letter would be a drive


def shipped_models() -> list[str]:
    """The names of the models that come with the package."""
    return sorted(path.parent.name for path in SHIPPED.glob(f"*/{CONFIG}"))


def registered_config(name: StrPath) -> dict[str, Any] | None:
    """What timm's registry says of a bare name, in the form of a `config.json`.

    The repository's own file will not do: a QuickGELU model shares it with its GELU twin.
    """
    if not (isinstance(name, str) and _BARE_NAME.fullmatch(name)) or _on_disk(name):
        return None
    from timm.models import get_deprecated_models, get_pretrained_cfg, split_model_name_tag

    current = get_deprecated_models().get(name) or name
    try:
        pretrained = get_pretrained_cfg(current)
    except RuntimeError as error:  # an architecture with a tag that it does not have
        raise _unknown(name) from error
    if pretrained is None:
        return None
    return {"architecture": split_model_name_tag(current)[0], "pretrained_cfg": vars(pretrained)}


def locate_registered(
    config: dict[str, Any], revision: str | None, subfolder: str, access: Access
) -> Files:
    """Where timm keeps the weights for a `registered_config`."""
    pretrained = config["pretrained_cfg"]
    if not pretrained["hf_hub_id"] or pretrained["hf_hub_filename"]:
        raise ValueError(
            "timm has no weights for it on the hub in its own format. Build it with "
            "timm.create_model, and call HookedViT.from_model(module)."
        )
    return _on_hub(pretrained["hf_hub_id"], revision, subfolder, access)


def locate(name: StrPath, revision: str | None, subfolder: str, access: Access) -> Files:
    """The files of a folder, else of a shipped model, else of a hub id."""
    if path := _on_disk(name):
        return _in_folder(path, revision, subfolder)
    if isinstance(name, str):
        if _SOURCE_PREFIX.match(name):
            source, rest = _parsed_by_timm(name)
            if source == "local-dir":
                return _in_folder(Path(rest).expanduser(), revision, subfolder)
            return _on_hub(rest, revision, subfolder, access)
        if _HUB_ID.fullmatch(name):
            return _on_hub(name, revision, subfolder, access)
        if _BARE_NAME.fullmatch(name):
            raise _unknown(name)
    raise FileNotFoundError(f"There is no folder {Path(name).expanduser()}.")


def _on_disk(name: StrPath) -> Path | None:
    path = Path(name).expanduser()
    if name in shipped_models() and not (path / CONFIG).exists():
        return SHIPPED / path
    return path if name and path.exists() else None


def _in_folder(path: Path, revision: str | None, subfolder: str) -> Folder:
    if path.is_file():
        raise NotADirectoryError(
            f"{path} is a file. If it has a {CONFIG} beside it, give their folder. "
            + FOR_BARE_WEIGHTS
        )
    if revision not in (None, "main"):
        raise ValueError(f"{path} is a folder, so revision={revision!r} cannot be honoured.")
    if not (path / subfolder).is_dir():
        raise FileNotFoundError(f"There is no folder {path / subfolder}.")
    return Folder(path / subfolder)


def _on_hub(name: str, revision: str | None, subfolder: str, access: Access) -> Hub:
    repo, _, in_name = name.partition("@")
    if in_name and revision not in (None, in_name):
        raise ValueError(f"The name asks for revision {in_name!r}, and revision= for {revision!r}.")
    return Hub(repo, in_name or revision, subfolder, access)


def _parsed_by_timm(name: str) -> tuple[str | None, str]:
    from timm.models import parse_model_name

    try:
        return parse_model_name(name)
    except (AssertionError, ValueError) as error:
        raise ValueError(
            f"timm does not take the name {name!r}. Write 'hf-hub:owner/model' or 'local-dir:path'."
        ) from error


def _unknown(name: str) -> FileNotFoundError:
    from timm.models import list_pretrained

    shipped = shipped_models()
    return FileNotFoundError(
        "A model is a folder, a hub id such as 'facebook/dinov2-small', a name in timm, or a "
        f"shipped model. {unknown('model', name, shipped + list_pretrained())} "
        f"The shipped ones are {', '.join(shipped)}."
    )
