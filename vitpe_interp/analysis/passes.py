"""Several passes over one batch, each starting where it first differs from an earlier one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitpe_interp.analysis.finite import FiniteCheck
from vitpe_interp.data.images import Images
from vitpe_interp.fingerprint import fingerprint
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.hooks.point import Hook, HookFn, HookPoint
from vitpe_interp.hooks.run import Recording, Run, keep
from vitpe_interp.interventions.identity import look_again
from vitpe_interp.metrics.activation import OUTPUT, Activation, BatchInfo
from vitpe_interp.model.call import Call, CallOptions, resolve, with_points_of
from vitpe_interp.model.kernels.blocks import is_plain
from vitpe_interp.vit import HookedViT

Show = Callable[[Activation], Any]

_OUTPUT_POINT = HookPoint("batch output", output=-1)
_OUTPUT_POINT.name = OUTPUT


class Outcome(NamedTuple):
    """What a pass kept of one batch, in firing order, and its run."""

    tensors: dict[str, Tensor]
    run: Run

    def recording(self) -> Recording:
        return self.run.recording(self.tensors)


class Pass:
    """The model under some interventions, to be run on each batch.

    Args:
        model: Its open scopes and added hooks apply too.
        interventions: Those of this pass.
        shown: The points, or `OUTPUT`, that `run` shows.
        title: What an error calls this pass.

    Attributes:
        kept: The points that `run` returns. Later passes add what they need.
        parent: The earlier pass that this one starts from, if `follow` found one.
        start: The block that it then starts at.
        edited: The points at which an intervention or a hook acts.
    """

    def __init__(
        self,
        model: HookedViT,
        interventions: Sequence[Intervention],
        shown: Collection[str],
        title: str,
    ) -> None:
        self.model, self.interventions, self.title = model, interventions, title
        self.shown, self.kept = set(shown), set[str]()
        self.parent: Pass | None = None
        self.start, self._is_plain = -1, is_plain(*model.children())
        look_again(model)
        with with_points_of(model, interventions):
            self.points = model.points
            scopes = model.scopes.active()
            edits = resolve(model, [*(scope.interventions for scope in scopes), interventions])
            hooked = [n for s in scopes for key, _ in s.fwd_hooks for n in self.points.select(key)]
        self.depth = {**self.points.depth, OUTPUT: model.cfg.n_layers}
        self._edits: dict[str, list[object]] = {}
        for name, _, owner in edits:
            self._edits.setdefault(name, []).append(_identity(owner))
        self.edited = {name for name, fn, _ in edits if fn is not keep} | set(hooked)
        self._hook_depths = [self.depth[name] for name in hooked]
        # A point that an intervention adds fires inside one of its edits, wherever its name says.
        added = {id(owner): owner.points(model) for _, _, owner in edits if owner is not None}
        # And what an intervention keeps at one point, it reads at a later one.
        tied = {id(o) for _, fn, o in edits if fn is keep or added[id(o)] or not _is_ours(o)}
        whole = [name for name, _, owner in edits if id(owner) in tied]
        self._uncut = [self.depth[name] for names in (whole, *added.values()) for name in names]

    def point(self, name: str) -> HookPoint:
        return _OUTPUT_POINT if name == OUTPUT else self.points[name]

    def follow(self, earlier: Sequence["Pass"], latest: int | None = None) -> None:
        """Start from whichever of `earlier` agrees with this pass longest, up to block `latest`."""
        if not (earlier and self._is_plain):
            return  # a PyTorch hook must see every pass, and a user's module may carry state
        latest = self.model.cfg.n_layers if latest is None else latest
        parent = max(earlier, key=self._first_difference)
        # Hooks are called in every pass, since they may count, collect or draw. A user's own
        # intervention may carry something from one of its edits to the next, so it is not cut.
        start = min(self._first_difference(parent), latest, *self._hook_depths)
        if min(self._uncut, default=start) < start <= max(self._uncut, default=-1):
            start = min(self._uncut)
        if start >= 0:
            self.parent, self.start = parent, start
            self.keep(())

    def _first_difference(self, other: "Pass") -> int:
        names = self._edits.keys() | other._edits.keys()
        differing = (name for name in names if self._edits.get(name) != other._edits.get(name))
        depth = other.depth | self.depth
        return min(map(depth.__getitem__, differing), default=self.model.cfg.n_layers)

    def keep(self, names: Collection[str]) -> None:
        """Have `run` return these points too."""
        if unknown := set(names) - self.depth.keys():
            raise ValueError(
                f"Another pass needs {min(unknown)} from {self.title}, which lacks it."
            )
        self.kept.update(names)
        if self.parent is not None:
            needed = self.shown | self.kept
            entrance = [self._entrance] if self._own(needed) else []
            self.parent.keep([*(needed - self._own(needed)), *entrance])

    def _own(self, names: set[str]) -> set[str]:
        """Those that this pass computes itself."""
        return {name for name in names if self.depth[name] >= self.start}

    @property
    def _entrance(self) -> str:
        return f"blocks.{self.start - 1}.hook_resid_post" if self.start else "embedded"

    @property
    def takes_copies(self) -> bool:
        """Whether `run` can repeat the batch. An edit still to come may expect it as it is."""
        depths = [*map(self.depth.__getitem__, self._edits), *self._hook_depths]
        return self.parent is not None and max(depths, default=-1) < self.start

    def run(
        self,
        x: Tensor,
        batch: BatchInfo,
        options: CallOptions,
        shows: Sequence[Show],
        outcomes: Mapping["Pass", Outcome],
        hooks: Sequence[tuple[str, HookFn]] = (),
        differentiated: Collection[str] = (),
    ) -> Outcome:
        """Run on the pixels `x`, or on a copy of them for each of `shows`.

        Args:
            outcomes: Those of the earlier passes over this batch.
            hooks: Last edits by full name, in the blocks from `start` on. They see all the copies.
            differentiated: Points at which to keep the graph.
        """
        needed, finite = self.shown | self.kept, FiniteCheck(batch, self.title)
        own, tensors = self._own(needed), dict[str, Tensor]()
        before = None if self.parent is None else outcomes[self.parent]

        def take(name: str, copies: Sequence[Tensor], run: Run) -> None:
            if name in self.kept:
                tensors[name] = copies[0]
            for show, copy in zip(shows, copies, strict=True) if name in self.shown else ():
                show(Activation(copy.detach(), Hook(self.point(name), run), batch))

        def read(tensor: Tensor, hook: Hook) -> None:
            finite.add(hook.name, tensor)
            if not (self._is_plain or differentiated):  # others' code may go on to edit it in place
                tensor = tensor.clone()
            if len(shows) == 1:
                take(hook.name, [tensor], hook.run)
            elif before is not None:
                take(hook.name, tensor.chunk(len(shows)), before.run)

        if before is not None:
            for name, tensor in before.tensors.items():
                if name in needed - own:
                    take(name, [tensor] * len(shows), before.run)
            if not own:
                return Outcome(tensors, before.run)
        call = self._call(x, options, before, len(shows))
        for name, edit in hooks:
            call.at(name).edits.append(edit)
        for name in differentiated:
            call.at(name).needs_grad = True
        # Each stream on the way is checked too, so that a fault is reported with its layer.
        last = max(map(self.depth.__getitem__, own), default=-1)
        streams = self.points.expand("resid_pre")[max(self.start, 0) : last + 1]
        with torch.set_grad_enabled(bool(differentiated)):
            output = call.read(dict.fromkeys({*own, *streams} - {OUTPUT}, read), OUTPUT in own)
        if output is not None:
            read(output, Hook(_OUTPUT_POINT, call.run))
        finite.settle()
        return Outcome(tensors, call.run)

    def _call(self, x: Tensor, options: CallOptions, before: Outcome | None, copies: int) -> Call:
        options = options | {"interventions": self.interventions}
        if before is None:
            return Call(self.model, x, options)
        stream, resumes = before.tensors[self._entrance], before.recording()
        if copies > 1:  # no edit is left that could ask which image a row is
            stream, options = stream.repeat(copies, 1, 1), {}
            moved = resumes.positions if resumes.positions_moved else None
            if moved is not None:
                resumes = resumes._replace(positions=moved.repeat(copies, 1, 1))
        options = options | {"start_at_layer": self.start, "grid": resumes.layout.grid}
        call = Call(self.model, stream, options, resumes=resumes)
        if copies == 1:  # edits and metrics may look at the pixels
            call.run.given, call.run.stream = before.run.given, call.run.given
        return call


def _is_ours(intervention: object) -> bool:
    return type(intervention).__module__.startswith("vitpe_interp.")


def _identity(intervention: Any) -> object:
    """Equal for two interventions only if they make the same edit wherever both make one."""
    if not _is_ours(intervention):
        return id(intervention)
    settings = (getattr(intervention, s.name) for s in fields(intervention) if s.name != "layers")
    return type(intervention), *(
        id(value) if callable(value) or isinstance(value, Mapping | Images) else fingerprint(value)
        for value in settings
    )
