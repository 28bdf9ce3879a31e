"""Every edge that can reach a score: who writes to the stream, and who reads it later."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from torch import Tensor

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.interventions.writes import Activations, points_behind, write_difference
from vitpe_interp.model.kernels.blocks import is_plain
from vitpe_interp.vit import HookedViT

Chosen = Bool[np.ndarray, " edge"]  # a set of edges

_STREAMS = ("resid_pre", "resid_mid", "resid_post")
_HEAD_INPUTS = {"q_input": "q", "k_input": "k", "v_input": "v"}
# Position that enters a head by no stream, and the part of the head that it enters.
_SIGNALS = {"rot_angles": "scores", "pos_bias": "scores", "pos_values": "z"}


def kind_of(name: str) -> str:
    """`blocks.2.attn.hook_z` is of the kind `z`."""
    return name.rpartition("hook_")[2]


class Outlet(NamedTuple):
    """A point that writes to the stream, with a label for each sender in it.

    Where an intervention edits the stream itself, the edit is a sender: what the point holds,
    `less` all that was written to it.
    """

    point: str
    labels: list[str]
    less: tuple[str, ...] = ()


class Inlet(NamedTuple):
    """A point that reads, with a label for each receiver in it.

    Attributes:
        reads: The point whose value it gets, where none of its edges is cut.
        senders: The labels of those that it hears: the first senders of all, or else one signal.
        edges: Where its edges lie among all, by receiver and then by sender.
    """

    point: str
    labels: list[str]
    reads: str
    senders: list[str]
    edges: slice

    @property
    def is_signal(self) -> bool:
        return kind_of(self.point) in _SIGNALS

    def among(self, chosen: Chosen) -> Bool[np.ndarray, "receiver sender"]:
        return chosen[self.edges].reshape(len(self.labels), -1)


class Edge(NamedTuple):
    """One sender into one receiver, each as a point and an index there. A signal has no outlet."""

    outlet: Outlet | None
    sender: int
    inlet: Inlet
    receiver: int


class Wiring:
    """The edges that come before the points that a score reads.

    Args:
        model: The model.
        scored: The points that the score reads.
        edited: The points that are edited in the source or in the target.
    """

    def __init__(self, model: HookedViT, scored: Sequence[str], edited: Collection[str]) -> None:
        self.model, self.points, self._edited = model, model.own_points, edited
        self.outlets: list[Outlet] = []
        self.inlets: list[Inlet] = []
        self.n_edges = 0
        names = list(self.points.all)
        ends = {self._entry_to(name) for name in scored}
        if len(streams := {name for name in ends if kind_of(name) in _STREAMS}) > 1:
            raise ValueError("A circuit leads to one stream. Give the score a single layer.")
        for name in names[: 1 + max(map(names.index, ends))]:
            self.outlets += self._outlets_at(name)
            self._add_inlet(name, name in streams)
        if not self.inlets:
            raise NotApplicableError(f"No edge leads to {scored[-1]}, which the score reads.")
        heard = max(len(inlet.senders) for inlet in self.inlets if not inlet.is_signal)
        self._senders = [(o, i) for o in self.outlets for i in range(len(o.labels))][:heard]
        self.outlets = [outlet for outlet, index in self._senders if index == 0]

    def _entry_to(self, name: str) -> str:
        """The last of the model's own points at which an edge can still reach `name`."""
        points, n_layers = self.points, self.model.cfg.n_layers
        if name not in points.all and name.startswith("blocks."):
            raise NotApplicableError(f"A circuit leads to a point of the model itself, not {name}.")
        if (layer := points.depth.get(name, n_layers)) == n_layers:
            return points.one(("resid_post", -1))
        return points.one(("resid_pre", layer)) if ".ln1." in name else name

    def _outlets_at(self, name: str) -> list[Outlet]:
        point, kind = self.points[name], kind_of(name)
        if kind == "embed" or (kind == "pos_embed" and self.model.position.providers("embed")):
            return [Outlet(name, [kind])]
        if (layer := point.block) is None or name.count(".") != 2 + (kind in ("z", "result")):
            return []
        if name == self._heads_of(layer):
            return [Outlet(name, [f"L{layer}H{head}" for head in range(point.sizes["head"])])]
        if kind in ("mlp_out", "pos_out"):
            return [Outlet(name, [f"{layer}_{kind}"])]
        if kind in (*_STREAMS, "attn_out") and self._is_more_than_its_parts(name, layer):
            return [Outlet(name, [f"{layer}_{kind} edit"], self._parts_of(kind, layer))]
        return []

    def _heads_of(self, layer: int) -> str:
        result = f"blocks.{layer}.attn.hook_result"
        return result if result in self._edited else f"blocks.{layer}.attn.hook_z"

    def _is_more_than_its_parts(self, name: str, layer: int) -> bool:
        if name == "blocks.0.hook_resid_pre" and any("ln_pre." in n for n in self._edited):
            return True
        is_own_code = not (name.endswith("resid_pre") or is_plain(self.model.blocks[layer]))
        return name in self._edited or is_own_code

    def _parts_of(self, kind: str, layer: int) -> tuple[str, ...]:
        if kind == "attn_out":
            return (self._heads_of(layer),)
        if kind == "resid_pre":
            before = (f"blocks.{layer - 1}.hook_resid_post",)
            return before if layer else ("hook_embed", "hook_pos_embed")
        is_mid = kind == "resid_mid"
        parts = ("resid_pre", "attn_out") if is_mid else ("resid_mid", "mlp_out", "pos_out")
        names = (f"blocks.{layer}.hook_{part}" for part in parts)
        return tuple(name for name in names if name in self.points.all)

    def _add_inlet(self, name: str, is_scored_stream: bool) -> None:
        kind, layer, cfg = kind_of(name), self.points[name].block, self.model.cfg
        senders = [label for outlet in self.outlets for label in outlet.labels]
        if part := _HEAD_INPUTS.get(kind) or _SIGNALS.get(kind):
            labels = [f"L{layer}H{head}.{part}" for head in range(cfg.n_heads)]
            reads = f"blocks.{layer}.hook_resid_pre"
            reads, senders = (name, [kind]) if kind in _SIGNALS else (reads, senders)
        elif kind == "mlp_in":
            labels, reads = [f"{layer}_mlp_in"], f"blocks.{layer}.hook_resid_mid"
        elif is_scored_stream:
            is_last = (kind, layer) == ("resid_post", cfg.n_layers - 1)
            labels, reads = ["readout" if is_last else f"{layer}_{kind}"], name
        else:
            return
        start, self.n_edges = self.n_edges, self.n_edges + len(labels) * len(senders)
        self.inlets.append(Inlet(name, labels, reads, senders, slice(start, self.n_edges)))

    @property
    def n_senders(self) -> int:
        return len(self._senders)

    @property
    def signals(self) -> list[str]:
        """The points at which position enters heads directly."""
        return [inlet.point for inlet in self.inlets if inlet.is_signal]

    def points_of(self, outlet: Outlet) -> list[str]:
        """Those that `difference` reads."""
        return [p for name in (outlet.point, *outlet.less) for p in points_behind(self.model, name)]

    def difference(
        self, outlet: Outlet, one: Activations, other: Activations, senders: Any = slice(None)
    ) -> Float[Tensor, "sender batch token d_model"]:
        """What the `senders` of `outlet` write in `one` run, less the same in the `other`."""
        written = write_difference(self.model, outlet.point, one, other, senders)
        for name in outlet.less:
            written = written - write_difference(self.model, name, one, other).sum(0)
        return written

    def spans(self) -> Iterator[tuple[Outlet, slice]]:
        """Each outlet, and where its senders lie among all."""
        start = 0
        for outlet in self.outlets:
            yield outlet, slice(start, start := start + len(outlet.labels))

    def edge(self, index: int) -> Edge:
        inlet = next(inlet for inlet in self.inlets if index < inlet.edges.stop)
        receiver, sender = divmod(int(index) - inlet.edges.start, len(inlet.senders))
        outlet, sender = (None, 0) if inlet.is_signal else self._senders[sender]
        return Edge(outlet, sender, inlet, receiver)

    def table(self) -> pd.DataFrame:
        """The `sender` and `receiver` of every edge, and the receiver's `layer`."""
        rows = [
            (sender, receiver, self.points[inlet.point].block)
            for inlet in self.inlets
            for receiver in inlet.labels
            for sender in inlet.senders
        ]
        return pd.DataFrame(rows, columns=["sender", "receiver", "layer"])


def node_of(receiver: str) -> str:
    """The label under which the owner of an input sends: `L2H1.q` belongs to `L2H1`."""
    return receiver.partition(".")[0].replace("_mlp_in", "_mlp_out")
