"""Hooks that outlive a call: those of an open `with` block, and those added to a model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any

from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.hooks.names import Filter
from vitpe_interp.hooks.point import HookFn, HookPoint


class _HookByKeyword(partial[Any]):
    """TransformerLens passes the hook by keyword, and `partial(fn, head=0)` may rely on that."""

    def __call__(self, tensor: Any, hook: Any) -> Any:
        return super().__call__(tensor, hook=hook)


def pairs(hooks: Iterable[Any]) -> tuple[tuple[Filter, HookFn], ...]:
    """A user's list of hooks, checked."""
    checked = []
    for pair in hooks:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[1])):
            raise TypeError(f"Hooks are a list of (name, function) pairs, and one is {pair!r}.")
        name, fn = pair
        if isinstance(fn, partial) and fn.keywords and "hook" in signature(fn.func).parameters:
            fn = _HookByKeyword(fn.func, *fn.args, **fn.keywords)
        checked.append((name, fn))
    return tuple(checked)


@dataclass(frozen=True, eq=False)
class Scope:
    """Edits that apply together, in this order, and the points that they add to the model."""

    interventions: tuple[Intervention, ...] = ()
    fwd_hooks: tuple[tuple[Filter, HookFn], ...] = ()
    bwd_hooks: tuple[tuple[Filter, HookFn], ...] = ()
    is_permanent: bool = False
    points: Mapping[str, HookPoint] = field(default_factory=dict)

    def __repr__(self) -> str:
        hooks = [f"a hook at {names_filter}" for names_filter, _ in self.fwd_hooks + self.bwd_hooks]
        return " + ".join([*map(repr, self.interventions), *hooks])


_visible: ContextVar[tuple[Scope, ...]] = ContextVar("vitpe_interp_scopes", default=())


class Scopes:
    """The scopes of one model. Added ones hold in every thread; open ones only in their own."""

    def __init__(self) -> None:
        self.added: list[Scope] = []
        # Every thread's. A plain list, because compiled code can guard on it being empty.
        self.open: list[Scope] = []

    @contextmanager
    def enter(self, scope: Scope) -> Iterator[None]:
        self.open.append(scope)
        _visible.set((*_visible.get(), scope))
        try:
            yield
        finally:
            _visible.set(tuple(other for other in _visible.get() if other is not scope))
            self.open.remove(scope)

    def active(self) -> list[Scope]:
        """The scopes that a call made here and now is subject to, outermost first."""
        return [*self.added, *(scope for scope in _visible.get() if scope in self.open)]

    def __getstate__(self) -> dict[str, Any]:
        # A copy made inside a `with` block is not inside it.
        return {"added": self.added, "open": []}
