"""The base of all interventions, and their composition."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import vitpe_interp
from vitpe_interp import storage
from vitpe_interp.hooks.names import Key
from vitpe_interp.hooks.point import HookFn, HookPoint
from vitpe_interp.hooks.value import Value

Edits = Iterable[tuple[Key, HookFn]]

RECORD = storage.Record("edit.json", key="tensors_file")


class Intervention(Value, ABC):
    """A change to the forward pass, as a value. `+` or a list composes several.

    Example:
        ```python
        @dataclass(frozen=True)
        class DoubleMLP(vi.Intervention):
            layer: int

            def resolve(self, model):
                return [(("mlp_out", self.layer), lambda out, hook: 2 * out)]

        model(x, interventions=DoubleMLP(3) + vi.PermuteTokens())
        ```
    """

    @abstractmethod
    def resolve(self, model: Any) -> Edits:
        """The (point, `fn(tensor, hook)`) pairs that carry this out on `model`.

        Raises:
            NotApplicableError: If it cannot act on this model.
        """

    def points(self, model: Any) -> Mapping[str, HookPoint]:
        """The hook points that it adds to `model`, by full name, such as `blocks.2.hook_codes`.

        An edit fires one with `hook.run.fire(name, tensor)`. Wherever the intervention applies, its
        points can be cached, edited and measured like the model's own.
        """
        return {}

    def sources(self, model: Any) -> Mapping[str, Sequence[str]]:
        """The points, by condition, that `measure` must record first, for `hook.run.sources`."""
        return {}

    @classmethod
    def load(cls, folder: storage.StrPath) -> "Intervention":
        """Open an edit that was made by `fit`, and written by its `save`.

        Args:
            folder: The one that `save` was given.

        Returns:
            An edit of the saved kind, for the model that it was fitted to, on any device.

        Example:
            ```python
            model.patch_features(x, interventions=vi.Intervention.load("fix/"))
            ```
        """
        path = Path(folder).expanduser() / RECORD.name
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no {path}. Name the folder that a fitted edit's `save` wrote. "
                "An autoencoder's is opened by vi.SAE.load."
            )
        content = storage.read_json(path)
        try:
            kind = getattr(vitpe_interp, content["kind"])
            edit: Intervention = kind._restored(content, RECORD.tensors(path.parent, content))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a whole edit: {error}") from error
        if not isinstance(edit, cls):
            raise ValueError(
                f"{path} holds {edit!r}, which is no {cls.__name__}. Use vi.Intervention.load."
            )
        return edit

    def __add__(self, other: Any) -> "Intervention":
        return Composed(flatten([self, other]))

    def __radd__(self, other: Any) -> "Intervention":
        return self if other == 0 else Composed(flatten([other, self]))  # `sum` starts from 0


Interventions = Intervention | Sequence[Any] | None


@final
@dataclass(frozen=True)
class Composed(Intervention):
    """Several interventions. Edits run in forward order; those at one point, in this order."""

    parts: tuple[Intervention, ...]

    def resolve(self, model: Any) -> Edits:
        return [edit for part in self.parts for edit in part.resolve(model)]

    def points(self, model: Any) -> Mapping[str, HookPoint]:
        return {name: point for part in self.parts for name, point in part.points(model).items()}

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts)) or "[]"


def flatten(interventions: object) -> tuple[Intervention, ...]:
    """The single interventions in any nesting of lists and sums."""
    if interventions is None:
        return ()
    if isinstance(interventions, Composed):
        return interventions.parts
    if isinstance(interventions, Intervention):
        return (interventions,)
    if isinstance(interventions, list | tuple):
        return tuple(part for item in interventions for part in flatten(item))
    hint = f" Call it: {interventions.__name__}()." if isinstance(interventions, type) else ""
    raise TypeError(f"Expected an intervention or a list of them, got {interventions!r}.{hint}")
