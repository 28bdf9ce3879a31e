"""From a call's arguments to a checked input and one table of hooks."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor

from vitpe_interp.config import Size, height_width
from vitpe_interp.hooks.intervention import Intervention, Interventions, flatten
from vitpe_interp.hooks.names import Filter, not_running
from vitpe_interp.hooks.point import Hook, HookFn
from vitpe_interp.hooks.run import ImageIds, Recording, Run
from vitpe_interp.hooks.scopes import Scope, pairs
from vitpe_interp.hooks.table import Chain, Finished, HookTable
from vitpe_interp.memory import require_memory
from vitpe_interp.model.network import Network
from vitpe_interp.model.points import values_per_image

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
        sources: Activations by condition, for interventions that name one as their source.
    """

    interventions: Interventions
    start_at_layer: int | None
    stop_at_layer: int | None
    grid: Size | None
    image_ids: ImageIds | None
    step: int | Tensor
    sources: Mapping[str, Recording]


def resolve(network: Network, interventions: Iterable[Intervention]) -> list[tuple[str, HookFn]]:
    """The edits that carry out `interventions`, by the full name of their point."""
    edits = []
    for intervention in interventions:
        pairs = list(intervention.resolve(network))
        if not pairs:
            raise ValueError(f"{intervention!r} makes no edit to this model.")
        for key, fn in pairs:
            names = [str(key)] if key in network.gain_points else network.names.expand(key)
            edits += [(name, fn) for name in names]
    return edits


def start_run(network: Network, x: Any, start: int | None = None, grid: Size | None = None) -> Run:
    """A pass over `x`, once it is known to be pixels, or a stream if there is a `start`."""
    cfg = network.cfg
    advice = "model.preprocess(images) makes them."
    if not isinstance(x, Tensor):
        raise TypeError(f"Expected a tensor of pixels, got a {type(x).__name__}. {advice}")
    if not x.is_floating_point():
        raise ValueError(f"Expected normalised pixels as floats, got {x.dtype}. {advice}")
    if start is None:
        if x.ndim != 4 or x.shape[1] != 3:
            if x.ndim == 4 and x.shape[3] == 3:
                advice = "These look channels-last: use x.permute(0, 3, 1, 2)."
            shape = tuple(x.shape)
            raise ValueError(f"Expected pixels as (batch, 3, height, width), got {shape}. {advice}")
        if grid is not None:
            raise ValueError("grid= goes with start_at_layer. Pixels tell their own grid.")
        # Checked after `hook_input`, where a resize may still mend it.
        rows, columns = x.shape[2] // cfg.patch_size, x.shape[3] // cfg.patch_size
    else:
        rows, columns = cfg.grid if grid is None else height_width(grid)
        expected = (cfg.n_prefix + rows * columns, cfg.d_model)
        if x.ndim != 3 or x.shape[1:] != expected:
            raise ValueError(
                f"With start_at_layer, expected a stream of shape (batch, {expected[0]}, "
                f"{expected[1]}) for a {rows}×{columns} grid, got {tuple(x.shape)}. "
                "Off the native size, pass grid=(rows, columns)."
            )
    if len(x) == 0:
        raise ValueError("The batch has no images.")
    return Run(x.to(network.device), cfg.n_prefix, (rows, columns))


def _boundary(name: str, layer: int | None, n_layers: int) -> int | None:
    if layer is not None and not -n_layers <= layer <= n_layers:
        raise ValueError(f"{name}={layer} is outside a model of {n_layers} layers.")
    return layer + n_layers if layer is not None and layer < 0 else layer


class Call:
    """One call, resolved. At each point: open scopes, its interventions, its hooks, its readers."""

    def __init__(
        self,
        network: Network,
        x: Any,
        options: CallOptions,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
    ) -> None:
        if stray := options.keys() - CallOptions.__annotations__.keys():
            known = ", ".join(CallOptions.__annotations__)
            raise TypeError(f"Unknown keyword {min(stray)!r}. Every call takes: {known}.")
        self.network = network
        n_layers = network.cfg.n_layers
        self.start = _boundary("start_at_layer", options.get("start_at_layer"), n_layers)
        self.stop = _boundary("stop_at_layer", options.get("stop_at_layer"), n_layers)
        if self.stop is not None and self.stop < (self.start or 0):
            raise ValueError(f"stop_at_layer={self.stop} is before start_at_layer={self.start}.")
        self.run = replace(
            start_run(network, x, self.start, options.get("grid")),
            image_ids=options.get("image_ids"),
            step=options.get("step", 0),
            sources=options.get("sources", {}),
        )
        self._points = network.hook_dict | network.gain_points
        whole = self.start is None and self.stop is None
        self.running = self._points.keys() if whole else set(filter(self._runs, self._points))
        self.chains: dict[str, Chain] = {}
        self._hooked: set[str] = set()  # its keys, which an edit can hold without making a cycle
        own = Scope(flatten(options.get("interventions")), pairs(fwd_hooks), pairs(bwd_hooks))
        for scope in (*network.scopes.active(), own):
            self._add(scope)

    def _runs(self, name: str) -> bool:
        if (layer := self._points[name].block) is not None:
            return (self.start or 0) <= layer and (self.stop is None or layer < self.stop)
        if name.startswith("ln_final"):
            return self.stop is None
        # A stream does not carry positions, so schemes that read them in blocks are told again.
        return self.start is None or (name == "hook_positions" and self.network.position.rereads)

    def _add(self, scope: Scope) -> None:
        edits = resolve(self.network, scope.interventions)
        edits += [(name, fn) for chosen, fn in scope.fwd_hooks for name in self.select(chosen)]
        for name, fn in edits:
            self.chain(name).edits.append(fn)
            if name == "hook_input":
                self.chain(name).edits.append(partial(_follow_size, self.network, self._hooked))
        for names_filter, fn in scope.bwd_hooks:
            for name in self.select(names_filter):
                self.chain(name).grad_edits.append(fn)

    def select(self, names_filter: Filter) -> list[str]:
        """The points of this call that a filter names."""
        return self.network.names.select(names_filter, self.running)

    def chain(self, name: str) -> Chain:
        """What happens at the point `name`, to add to."""
        if name not in self.running:
            raise ValueError(not_running(name))
        if name not in self.chains:
            point = self._points[name]
            self._hooked.add(name)
            self.chains[name] = Chain(Hook(name, point.axes, point.ctx, run=self.run))
        return self.chains[name]

    def resumed(self, layer: int, stream: Tensor, copies: int = 1) -> "Call":
        """This call again, from the `stream` that it had at `layer`'s `resid_pre`, edits included.

        Unlike with `start_at_layer`, edits before that point are no error: the stream holds them.
        The batch is repeated `copies` times, each with the same draws, positions and permutation.
        """

        def repeated(tensor: Tensor) -> Tensor:
            return torch.cat([tensor] * copies)

        run, again = self.run, copy.copy(self)
        again.start, again.chains = layer, {}
        again.running = set(filter(again._runs, self._points))
        again.run = replace(
            run,
            given=repeated(stream),
            image_ids=repeated(run.draws.image_ids),
            permutation=None if run.permutation is None else repeated(run.permutation),
        )
        for name, chain in self.chains.items():
            if name == "hook_positions" and chain.edits and run.positions is not None:
                again.running.add(name)
                again.chain(name).edits.append(lambda *_, told=run.positions: repeated(told))
            elif name in again.running and chain.edits and name != f"blocks.{layer}.hook_resid_pre":
                again.chain(name).edits.extend(chain.edits)
        return again

    def execute(self, dropout: float = 0.0) -> Tensor:
        """Run the pass and return its output."""
        _require_memory(self.network, self.run, self.chains)
        table = HookTable(self.chains)
        return self.network.propagate(self.run, table, self.start, self.stop, dropout)

    def read(self, readers: Mapping[str, HookFn], output: bool = False) -> Tensor | None:
        """Show activations to `readers` uncopied, and stop after the last unless `output`."""
        for name, reader in readers.items():
            self.chain(name).readers.append(reader)
        if output:
            return self.execute()
        if readers:
            self.chain(max(readers, key=self.network.names.order.__getitem__)).is_last = True
            with suppress(Finished):
                self.execute()
        return None


def _follow_size(network: Network, hooked: Iterable[str], pixels: Tensor, hook: Hook) -> None:
    """An edit may have resized the pixels. All that comes after must know the new grid."""
    size = network.cfg.patch_size
    hook.run.grid = (pixels.shape[2] // size, pixels.shape[3] // size)
    _require_memory(network, hook.run, hooked)


def _require_memory(network: Network, run: Run, hooked: Iterable[str]) -> None:
    """Refuse a batch or grid whose temporaries cannot fit, before computing any of them."""
    cfg, position = network.cfg, network.position
    n_tokens = cfg.n_prefix + run.grid[0] * run.grid[1]
    per_image = 4 * n_tokens * cfg.d_model
    if cfg.causal or position.providers("bias") or position.providers("values"):
        per_image += 3 * cfg.n_heads * n_tokens**2
    points = [network.hook_dict[name] for name in hooked if name in network.hook_dict]
    per_image += 3 * max(values_per_image(points, cfg, run.grid), default=0)
    if torch.is_grad_enabled() and network.prefix_tokens.requires_grad:
        per_image += cfg.n_layers * n_tokens * (8 * cfg.d_model + 2 * cfg.d_mlp)
    require_memory(
        len(run.given) * per_image * network.dtype.itemsize,
        network.device,
        f"A pass over {len(run.given)} images on a {run.grid[0]}×{run.grid[1]} grid",
        "Use a smaller batch_size or smaller images, torch.no_grad(), or vi.measure.",
    )
