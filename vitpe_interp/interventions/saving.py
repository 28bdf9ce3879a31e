"""What all fitted edits share: they know their model, and are saved and loaded."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from torch import Tensor

from vitpe_interp import storage
from vitpe_interp.hooks.intervention import RECORD, Intervention
from vitpe_interp.interventions.identity import ModelIdentity
from vitpe_interp.vit import HookedViT

AFFINE_FILE = "affine.safetensors"


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted(Intervention):
    """An edit that holds statistics of one model, and refuses every other.

    Attributes:
        fitted_to: What tells that model from others. With None, any model is taken.
    """

    fitted_to: ModelIdentity | None = field(
        default=None, repr=False, metadata={"added_later": True}
    )

    @abstractmethod
    def _parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fields that JSON cannot hold as they are, in a form that it can; and the tensors."""

    @classmethod
    @abstractmethod
    def _from_parts(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """The edit with these fields, of which `_parts` made some."""

    def _exports(self) -> dict[str, bytes]:
        """Files for other tools, by name."""
        return {}

    def save(self, folder: storage.StrPath) -> None:
        """Write the edit as JSON and safetensors, for `vi.Intervention.load`.

        Args:
            folder: Created if need be. An earlier edit there stays whole until this one is.

        Raises:
            FileExistsError: If it would replace a file that it did not write.

        Example:
            ```python
            vi.ErasePosition.fit(model, images, layers=2).save("erase/")
            model(x, interventions=vi.Intervention.load("erase/"))
            ```
        """
        converted, tensors = self._parts()
        settings = {spec.name: getattr(self, spec.name) for spec in fields(self)} | converted
        model = (identity := settings.pop("fitted_to")) and identity.as_json()
        content = {"kind": type(self).__name__, "settings": _listed(settings), "model": model}
        RECORD.write(folder, content, tensors, self._exports(), outdated=[AFFINE_FILE])

    @classmethod
    def _restored(cls, content: Mapping[str, Any], tensors: dict[str, Tensor]) -> Self:
        model = content["model"] and ModelIdentity.from_json(content["model"])
        return cls._from_parts({**content["settings"], "fitted_to": model}, tensors)

    def for_any_model(self) -> Self:
        """The same edit without its check of the model, to try it on a fine-tuned one, say.

        Example:
            ```python
            tuned.patch_features(x, interventions=vi.Debias.fit(model, images).for_any_model())
            ```
        """
        return replace(self, fitted_to=None)

    def require_fitted_to(self, model: HookedViT) -> None:
        """Raise unless `model` is the edit's own, on any device and in any precision."""
        if self.fitted_to is not None and (difference := self.fitted_to.difference(model)):
            raise ValueError(
                f"{self!r} was fitted to {self.fitted_to.source}, and this is another model: "
                f"{difference}. Fit it again, or transfer it on purpose with .for_any_model()."
            )


def _listed(value: Any) -> Any:
    """`value` with lists and plain numbers in place of arrays, tensors, tuples and sets."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _listed(each) for key, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(_listed, value))
    return value
