"""A model's hook points: collected from its modules, and found by what a user types."""

import copy
import heapq
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from numbers import Integral
from typing import Any

from torch import nn

from vitpe_interp.errors import NotApplicableError, unknown
from vitpe_interp.habits import advice
from vitpe_interp.hooks.point import TOKEN_AXES, HookPoint

# "blocks.3.attn.hook_q", "q", ("q", 3), or ("scale", 3, "ln1")
Key = str | tuple[Any, ...]
Filter = Key | Callable[[str], Any] | Iterable[Key]
Indices = int | Integral | Iterable[Any] | None

READOUT = ("ln_final", "pool", "projection", "head")  # the modules that follow the blocks

_ALIASES = {"hook_in": "hook_resid_pre", "hook_out": "hook_resid_post"}
_SHORT_ALIASES = {"attn": "pattern", "key": "k", "query": "q", "value": "v"}


def indices(kind: str, chosen: Indices, count: int) -> list[int]:
    """Sorted layers, heads or the like. Negative ones count from the end; None is all of them."""
    if chosen is None:
        return list(range(count))
    given = chosen.tolist() if hasattr(chosen, "tolist") else chosen
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed:
        raise ValueError(f"The list of {kind}s is empty. Pass None for all of them.")
    for index in listed:
        if isinstance(index, bool) or not isinstance(index, Integral):
            raise ValueError(f"A {kind} is a whole number, not {index!r}.")
        if not -count <= int(index) < count:
            raise ValueError(f"There is no {kind} {index}: {kind}s run from 0 to {count - 1}.")
    return sorted({int(index) % count for index in listed})


def declared_in(module: nn.Module, path: str = "") -> list[HookPoint]:
    """The points of `module` and of its parts in order of declaration, named by their paths."""
    own = []
    for name, point in vars(module).items():
        if isinstance(point, HookPoint):
            point.name = path + name
            own.append([point])
    parts = [declared_in(part, f"{path}{name}.") for name, part in module._modules.items() if part]
    merged = heapq.merge(own, filter(None, parts), key=lambda points: points[0].declared_at)
    return list(chain.from_iterable(merged))


def _local(name: str) -> str:
    return name.split(".", 2)[-1] if name.startswith("blocks.") else name


def _spellings(name: str) -> set[str]:
    """`blocks.3.ln1.hook_scale` answers to `ln1.hook_scale`, `ln1_scale` and `scale`."""
    local = _local(name)
    owner, _, leaf = local.rpartition(".")
    short = leaf.removeprefix("hook_")
    return {local, short, f"{owner}_{short}"} if owner else {local, short}


class Points:
    """The hook points of one model.

    Attributes:
        all: Every point by full name.
        public: Those that a user can name: `model.hook_dict`.
        depth: For each name, its block: -1 before the blocks, and `n_layers` after them.
    """

    def __init__(self, points: Iterable[HookPoint], n_layers: int) -> None:
        def depth(point: HookPoint) -> int:
            outside = n_layers if point.name.partition(".")[0] in READOUT else -1
            return outside if point.block is None else point.block

        self.n_layers = n_layers
        self.all: dict[str, HookPoint] = {}
        for point in sorted(points, key=depth):
            if point.name in self.all:
                raise ValueError(
                    f"Two hook points are called {point.name}. A module can have only one place "
                    "in a model: use copy.deepcopy for another."
                )
            self.all[point.name] = point
        self.depth = {name: depth(point) for name, point in self.all.items()}
        self.public = {name: point for name, point in self.all.items() if not point.private}
        self._aliases = {
            f"blocks.{layer}.{alias}": f"blocks.{layer}.{name}"
            for layer in range(n_layers)
            for alias, name in _ALIASES.items()
            if f"blocks.{layer}.{alias}" not in self.all  # a module's own name comes first
        }
        self._short: dict[str, list[str]] = {}
        for name in self.public:
            for spelling in _spellings(name):
                self._short.setdefault(spelling, []).append(name)
        for alias, name in _SHORT_ALIASES.items():
            if name in self._short:
                for spelling in (alias, f"attn_{alias}"):
                    self._short.setdefault(spelling, self._short[name])

    def __getitem__(self, name: str) -> HookPoint:
        return self.all[name]

    def including(self, added: Mapping[str, HookPoint]) -> "Points":
        """These points and some more."""
        copies = [copy.copy(point) for point in added.values()]
        for point, name in zip(copies, added, strict=True):
            point.name = name
        return Points([*self.all.values(), *copies], self.n_layers)

    def expand(self, key: Key, layers: Indices = None) -> list[str]:
        """The points that `key` names. A short name with no layer means every one of `layers`."""
        name, layer, owner = (*key, None, None)[:3] if isinstance(key, tuple) else (key, None, None)
        if not isinstance(name, str):
            raise ValueError(f"A hook point is named by a string or (name, layer), not {key!r}.")
        name = self._aliases.get(name, name)
        if name in self.public:
            found = [name]
        else:
            short = f"{owner}_{name}" if owner else name
            if short not in self._short:
                choices = self.public if "." in name or "hook_" in name else self._short
                raise ValueError(
                    unknown("hook point", short, choices) + advice("point", _local(short))
                )
            found = self._short[short]
        if layer is not None and layers is not None:
            raise ValueError(f"{key!r} names its layer, so layers= has no place beside it.")
        layers = layers if layer is None else layer
        if layers is not None:
            found = self._in_layers(name, found, layers)
        if len(kinds := {_local(point) for point in found}) > 1:
            options = " or ".join(sorted(repr(kind.replace(".hook_", "_")) for kind in kinds))
            raise ValueError(f"{name!r} is ambiguous. Say {options}.")
        return list(found)

    def _in_layers(self, name: str, found: list[str], layers: Indices) -> list[str]:
        kept = []
        for layer in indices("layer", layers, self.n_layers):
            here = [point for point in found if point.startswith(f"blocks.{layer}.")]
            if not here:
                raise NotApplicableError(f"Layer {layer} has no point {name!r}; see {found[0]}.")
            kept += here
        return kept

    def one(self, key: Key) -> str:
        """The single point that `key` names."""
        is_final = key in ("scale", "normalized")  # ln_final's, as in TransformerLens
        found = self.expand(f"ln_final_{key}" if is_final else key)
        if len(found) > 1:
            raise ValueError(f"{key!r} is in several layers. Name one, as in ({key!r}, 0).")
        return found[0]

    def sites(self, site: str, layers: Indices = None) -> list[str]:
        """`expand`, for points that hold a vector for each patch."""
        names = self.expand(site, layers)
        if self[names[0]].axis(*TOKEN_AXES) is None:
            axes = self[names[0]].axes
            raise ValueError(f"A site needs a token axis, and the axes of {names[0]} are {axes}.")
        return names

    def select(self, names_filter: Filter, running: Collection[str] | None = None) -> list[str]:
        """The points that a filter names, in firing order.

        A filter that spans layers (a function, a short name) is narrowed to the points that are
        `running`. A point that is named outright and does not run is an error.
        """
        running = self.public if running is None else running
        if callable(names_filter):
            matched = self._matching(names_filter)
            if not matched:
                raise ValueError(
                    "The filter function matches no hook point. Names look like 'hook_embed', "
                    "'blocks.0.hook_resid_pre' and 'blocks.0.attn.hook_q'; see model.hook_dict."
                )
            groups = [matched]
        else:
            keys: Any = [names_filter] if _is_key(names_filter) else names_filter
            groups = [self.expand(key) for key in keys]
            if not groups:
                raise ValueError("The list of hook points is empty, so it matches nothing.")
        for group in groups:
            if not any(name in running for name in group):
                raise ValueError(not_running(group[0]))
        chosen = {name for group in groups for name in group if name in running}
        return [name for name in self.public if name in chosen]

    def _matching(self, passes: Callable[[str], Any]) -> list[str]:
        """Aliases and points on request count only if the filter cares for their last word."""

        def is_asked_for(name: str) -> bool:
            return not passes(name.rpartition("_")[0] + "_")

        matched = [name for name in self.public if passes(name)]
        if len(matched) == len(self.public):
            return matched
        matched = [name for name in matched if not self[name].on_request or is_asked_for(name)]
        return matched + [n for a, n in self._aliases.items() if passes(a) and is_asked_for(a)]


def _is_key(names_filter: object) -> bool:
    if isinstance(names_filter, tuple):
        return len(names_filter) > 1 and isinstance(names_filter[1], Integral)
    return isinstance(names_filter, str)


def not_running(name: str) -> str:
    """The message for a hook that could never fire."""
    return f"{name} is outside the layers that run between start_at_layer and stop_at_layer."
