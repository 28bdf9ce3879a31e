"""From a call's arguments to a checked input and the hooks at each point."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from vitpe_interp.config import Size
from vitpe_interp.habits import advice
from vitpe_interp.hooks.firing import PointHooks
from vitpe_interp.hooks.intervention import Composed, Intervention, Interventions, flatten
from vitpe_interp.hooks.names import Filter, not_running
from vitpe_interp.hooks.point import Hook, HookFn
from vitpe_interp.hooks.run import BatchRows, Recording, Run, keep
from vitpe_interp.hooks.scopes import Scope, pairs
from vitpe_interp.matmul import fixed_weights
from vitpe_interp.memory import require_memory
from vitpe_interp.model.footprint import pass_bytes
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.inputs import start_run
from vitpe_interp.model.streams import MarkedStream, UsersHook, handed_out

HookList = Iterable[tuple[Filter, HookFn]]


class CallOptions(TypedDict, total=False):
    """Keywords that every way of running a model takes.

    Attributes:
        interventions: An intervention, or a list of them.
        start_at_layer: The input is the stream that enters this block.
        stop_at_layer: Return the stream that enters this block.
        grid: (rows, columns) of a stream given with `start_at_layer`, if not the native grid.
        image_ids: An integer for each image, on which its random draws depend. By default it comes
            from the row's number and pixels.
        step: The training step, on which random draws depend too.
        rows: For one batch of many, (its images' indices, the number of all the images). An
            intervention that holds a value for each image then takes this batch's.
        sources: Activations by condition, for interventions that name one as their source.
    """

    interventions: Interventions
    start_at_layer: int | None
    stop_at_layer: int | None
    grid: Size | None
    image_ids: Any
    step: int | Tensor
    rows: BatchRows | None
    sources: Mapping[str, Recording]


class Edit(NamedTuple):
    """A function at the point `name`, and the intervention that put it there, unless a hook did."""

    name: str
    fn: HookFn
    owner: Intervention | None


def with_points_of(model: Hookable, interventions: Interventions) -> AbstractContextManager[None]:
    """Inside the block, the model has the points that `interventions` add."""
    added = Composed(flatten(interventions)).points(model)
    return model.scopes.enter(Scope(points=added)) if added else nullcontext()


def resolve(model: Hookable, interventions: Interventions) -> list[Edit]:
    """The edits that carry out `interventions`."""
    edits = []
    with with_points_of(model, interventions):
        for part in flatten(interventions):
            points, resolved = model.points, list(part.resolve(model))
            if not resolved:
                raise ValueError(f"{part!r} makes no edit to this model.")
            for key, fn in resolved:
                names = [str(key)] if key in points.all else points.expand(key)
                edits += [Edit(name, fn, part) for name in names]
    return edits


class _AllRead(Exception):
    """Unwinds a pass that has fired the last point that anyone reads."""


class Call:
    """One call, resolved. At each point: open scopes, its interventions, its hooks, its readers.

    Args:
        resumes: A pass whose stream `x` is. Edits before `start_at_layer` are then no error: the
            stream holds them, and this pass takes over that one's positions and permutation.
    """

    def __init__(
        self,
        model: Hookable,
        x: Any,
        options: CallOptions,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        resumes: Recording | None = None,
    ) -> None:
        if stray := options.keys() - CallOptions.__annotations__.keys():
            known = ", ".join(CallOptions.__annotations__)
            way = advice("keyword", min(stray)) or f" Every call takes: {known}."
            raise TypeError(f"Unknown keyword {min(stray)!r}.{way}")
        self.model, self.run = model, start_run(model, x, options, resumes)
        own = Scope(flatten(options.get("interventions")), pairs(fwd_hooks), pairs(bwd_hooks))
        with with_points_of(model, own.interventions):
            self.points = model.points
            self.running = self._running(resumes is not None)
            edits = [e for scope in (*model.scopes.active(), own) for e in self._added(scope)]
        self.edits = [edit for edit in edits if edit.fn is not keep]
        for name, fn, _ in edits:
            if resumes is None or name in self.running:
                (self.at(name).readers if fn is keep else self.at(name).edits).append(fn)
            if name == "hook_input" and resumes is None:
                self.at(name).edits.append(partial(_follow_size, model))
        was_moved = isinstance(x, MarkedStream) and x.positions_moved and resumes is None
        if was_moved and not any(edit.name == "hook_positions" for edit in self.edits):
            raise ValueError(
                "This stream comes from a pass with moved positions, and this model's blocks read "
                "positions. Pass the same MovePositions again, or MovePositions(shift=(0, 0)) to "
                "go on from the grid's own."
            )

    def _running(self, is_resumed: bool) -> set[str]:
        start, stop, n_layers = self.run.start, self.run.stop, self.points.n_layers
        depths = range(-1 if start is None else start, n_layers + 1 if stop is None else stop)
        running = {name for name, depth in self.points.depth.items() if depth in depths}
        # A stored stream has no coordinates, so rotary and relative schemes recompute them.
        if self.model.position.is_read_in_blocks and not is_resumed:
            running.add("hook_positions")
        self._selectable = self.points.all.keys() if is_resumed else running
        return running

    def _added(self, scope: Scope) -> list[Edit]:
        for names_filter, fn in scope.bwd_hooks:
            for name in self.running.intersection(self.select(names_filter)):
                self.at(name).grad_edits.append(fn)
        hooks = [
            Edit(name, UsersHook(fn, self.model), None)
            for names_filter, fn in scope.fwd_hooks
            for name in self.select(names_filter)
        ]
        return resolve(self.model, scope.interventions) + hooks

    def select(self, names_filter: Filter) -> list[str]:
        """The points of this call that a filter names."""
        return self.points.select(names_filter, self._selectable)

    def at(self, name: str) -> PointHooks:
        """What happens at the point `name`, to add to."""
        if name not in self.running:
            raise ValueError(not_running(name))
        return self.run.hooks.setdefault(name, PointHooks(self.points[name]))

    def execute(self, is_analysis: bool = True) -> Tensor:
        """Run the pass and return its output."""
        if is_analysis:
            self.model.require_analysable()
        _require_memory(self.model, self.run)
        is_studied = any(hooks.needs_grad for hooks in self.run.hooks.values())  # and not trained
        with fixed_weights() if is_studied else nullcontext():
            out = self.model.propagate(self.run)
        self._require_fired(self.run.hooks)
        return handed_out(out, self.model, self.run)

    def read(self, readers: Mapping[str, HookFn], output: bool = False) -> Tensor | None:
        """Show activations to `readers` uncopied, and stop after the last unless `output`."""
        unread = set(readers)

        def stop_when_done(_: Tensor, hook: Hook) -> None:
            unread.remove(hook.name)
            if not (unread or output):
                raise _AllRead

        for name, reader in readers.items():
            self.at(name).readers += [reader, stop_when_done]
        with suppress(_AllRead):
            return self.execute() if readers or output else None
        depth = self.model.own_points.depth  # an intervention's points fire wherever it says
        last = max(depth.get(name, -1) for name in readers)
        self._require_fired(name for name in self.run.hooks if depth.get(name, last) < last)
        return None

    def _require_fired(self, names: Iterable[str]) -> None:
        if silent := [name for name in names if not self.run.hooks[name].has_fired]:
            raise ValueError(
                f"{silent[0]} is hooked and never fired. The module that declares it must call it, "
                "and each module above that one must hand on `run`."
            )


def _follow_size(model: Hookable, pixels: Tensor, hook: Hook) -> None:
    """An edit may have resized the pixels. All that comes after must know the new grid."""
    size, run = model.cfg.patch_size, hook.run
    run.layout = run.layout.on((pixels.shape[2] // size, pixels.shape[3] // size))
    _require_memory(model, run)


def _require_memory(model: Hookable, run: Run) -> None:
    """Refuse a batch or grid whose temporaries cannot fit, before computing any of them."""
    hooks = run.hooks.values()
    differentiates = model.prefix_tokens.requires_grad or any(each.needs_grad for each in hooks)
    gradients = differentiates and torch.is_grad_enabled()
    require_memory(
        len(run.given) * pass_bytes(model, run.layout, (each.point for each in hooks), gradients),
        model.device,
        f"A pass over {len(run.given)} images on a {run.grid[0]}×{run.grid[1]} grid",
        "Use a smaller batch_size or smaller images, torch.no_grad(), or vi.measure.",
    )
