"""The edits that cut edges in the source run. A cut edge carries what the target's sender wrote."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from vitpe_interp.hooks.point import Hook, HookFn
from vitpe_interp.interventions.writes import Activations
from vitpe_interp.patching.circuits.wiring import Chosen, Edge, Inlet, Wiring, kind_of
from vitpe_interp.region import along

Hooks = list[tuple[str, HookFn]]


def cut_one(wiring: Wiring, edge: Edge, source: Activations, target: Activations) -> Hooks:
    """Cut one edge. All that comes before its receiver is as in the source."""

    def cut(x: Tensor, hook: Hook) -> None:
        axis = hook.axis("head")
        own = x if axis is None else x.select(axis, edge.receiver)
        if edge.outlet is not None:
            own += wiring.difference(edge.outlet, target, source, [edge.sender])[0].to(x)
        elif axis is not None:
            own.copy_(target[hook.name].select(axis, edge.receiver))

    return [(edge.inlet.point, cut)]


class CutAllBut:
    """Cut every edge but the `chosen`.

    Each receiver starts from what it read in the target. Then only the chosen edges cost anything:
    each adds what its sender writes in this run, less what it wrote in the target.
    """

    def __init__(
        self, wiring: Wiring, chosen: Chosen, source: Activations, target: Activations
    ) -> None:
        self.wiring, self.chosen, self.target = wiring, chosen, target
        self.here = dict(source)  # what precedes the blocks stays as in the source
        self.sends = np.zeros(wiring.n_senders, bool)
        for inlet in wiring.inlets:
            if not inlet.is_signal:
                self.sends[: len(inlet.senders)] |= inlet.among(chosen).any(0)
        self._waiting = [(o, span) for o, span in wiring.spans() if self.sends[span].any()]
        stream = target[wiring.inlets[0].reads]
        wide = torch.promote_types(stream.dtype, torch.float32)
        self._sent = stream.new_empty(int(self.sends.sum()), *stream.shape, dtype=wide)

    def hooks(self) -> Hooks:
        read = {name for outlet, _ in self._waiting for name in self.wiring.points_of(outlet)}
        hooks: Hooks = [(name, self._note) for name in read if name.startswith("blocks.")]
        for inlet in self.wiring.inlets:
            kind = kind_of(inlet.point)
            if kind == "q_input":
                shared = inlet.point.replace("hook_q_input", "attention_input")
                hooks.append((shared, partial(self._as_in_target, inlet)))
            if inlet.is_signal:
                hooks.append((inlet.point, partial(self._signal, inlet)))
            elif not kind.endswith("_input"):
                hooks.append((inlet.point, partial(self._as_in_target, inlet)))
            if not inlet.is_signal and inlet.among(self.chosen).any():
                hooks.append((inlet.point, partial(self._hear, inlet)))
        return hooks

    def _note(self, x: Tensor, hook: Hook) -> None:
        self.here[hook.name] = x

    def _as_in_target(self, inlet: Inlet, x: Tensor, hook: Hook) -> Tensor:
        return self.target[inlet.reads]

    def _signal(self, inlet: Inlet, x: Tensor, hook: Hook) -> Tensor:
        kept = along(hook.axes.index("head"), torch.tensor(inlet.among(self.chosen)[:, 0]), x)
        return x.where(kept, self.target[inlet.point])

    def _hear(self, inlet: Inlet, x: Tensor, hook: Hook) -> None:
        n_upstream = len(inlet.senders)
        while self._waiting and self._waiting[0][1].stop <= n_upstream:
            outlet, span = self._waiting.pop(0)
            first, senders = int(self.sends[: span.start].sum()), np.flatnonzero(self.sends[span])
            written = self.wiring.difference(outlet, self.here, self.target, senders.tolist())
            self._sent[first : first + len(senders)] = written
        edges = inlet.among(self.chosen)[:, self.sends[:n_upstream]]
        receivers = np.flatnonzero(edges.any(1))
        weights = torch.tensor(edges[receivers]).to(self._sent)
        heard = torch.tensordot(weights, self._sent[: edges.shape[1]], 1)
        for receiver, change in zip(receivers, heard, strict=True):
            own = x if x.ndim == 3 else x[:, :, receiver]
            own += change.to(x)
