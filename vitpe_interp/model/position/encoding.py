"""A model's position schemes taken together: sums their signals and fires their hook points."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.run import Run
from vitpe_interp.hooks.table import NO_HOOKS, HookTable
from vitpe_interp.model.position.learned import Learned
from vitpe_interp.model.position.scheme import (
    SCHEMES,
    Heads,
    Pairs,
    Positions,
    PositionScheme,
    Stream,
    Table,
    grid_coordinates,
)

Signal = Literal["embed", "angles", "bias", "values", "stream"]

# The point at which each signal inside a block can be read and edited.
LAYER_POINTS: dict[Signal, str] = {
    "angles": "attn.hook_rot_angles",
    "bias": "attn.hook_pos_bias",
    "values": "attn.hook_pos_values",
    "stream": "hook_pos_out",
}
AXIS_GAIN = "axis_gain"


def _total(signals: Iterable[Tensor], at: Positions, n_tokens: int, *token_axes: int) -> Tensor:
    """The sum of `signals`, with zeros for the prefix tokens of those that leave them out."""
    padded = []
    for signal in signals:
        margins = [0] * (2 * signal.ndim)
        for axis in token_axes:
            if signal.ndim <= axis or signal.shape[axis] not in (n_tokens, at.coordinates.shape[1]):
                raise ValueError(
                    f"A position scheme gave shape {tuple(signal.shape)}. On this {at.grid[0]}×"
                    f"{at.grid[1]} grid, axis {axis} must count patches or all {n_tokens} tokens."
                )
            margins[2 * (signal.ndim - 1 - axis)] = n_tokens - signal.shape[axis]
        padded.append(F.pad(signal, margins) if any(margins) else signal)
    return sum(padded[1:], padded[0])


def _clear_last(n_channels: int, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return F.pad(x[..., :-n_channels], (0, n_channels)) if n_channels else x


@dataclass(frozen=True)
class LayerPosition:
    """All that one block needs to know of position. Each step is the identity where unused."""

    cfg: HookedViTConfig
    at: Positions
    providers: dict[Signal, list[PositionScheme]]
    n_held: int

    @property
    def reads_pattern(self) -> bool:
        return len(self.providers["values"]) > 0

    def rotate(self, q: Heads, k: Heads, hooks: HookTable) -> tuple[Heads, Heads]:
        if not (schemes := self.providers["angles"]):
            return q, k
        angles = _total([scheme.angles(self.at) for scheme in schemes], self.at, q.shape[1], 1)
        angles = hooks.shared("hook_rot_angles", angles.expand(-1, -1, q.shape[2], -1), len(q))
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        # Naver pairs neighbouring channels; DINOv3 pairs the first half with the second.
        split, axis = ((-1, 2), -1) if self.cfg.rope_style == "naver" else ((2, -1), -2)
        cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)

        def turn(x: Tensor) -> Tensor:
            partner = torch.stack(x.unflatten(-1, split).unbind(axis)[::-1], axis)
            return torch.addcmul(x * cos.flatten(-2), partner.flatten(-2), sin.flatten(-2))

        return hooks("hook_rot_q", turn(q)), hooks("hook_rot_k", turn(k))

    def bias(self, q: Heads, k: Heads, hooks: HookTable) -> Pairs | None:
        if not (schemes := self.providers["bias"]):
            return None
        bias = _total([scheme.bias(self.at, q, k) for scheme in schemes], self.at, q.shape[1], 2, 3)
        return hooks.shared("hook_pos_bias", bias.to(q).expand(-1, q.shape[2], -1, -1), len(q))

    def add_values(self, z: Heads, pattern: Pairs, hooks: HookTable) -> Heads:
        if not (schemes := self.providers["values"]):
            return z
        values = _total(
            [scheme.values(self.at, pattern) for scheme in schemes], self.at, z.shape[1], 1
        )
        return z + hooks.shared("hook_pos_values", values.to(z), len(z))

    def finish(self, resid_pre: Stream, resid: Stream, hooks: HookTable) -> Stream:
        """Add the stream signals, and restore held channels to what entered the block."""
        held = self.n_held
        parts = [_clear_last(held, s.stream(self.at, resid)) for s in self.providers["stream"]]
        if held:
            written = resid[..., -held:] - resid_pre[..., -held:]
            parts.append(F.pad(-written, (resid.shape[-1] - held, 0)))
        if not parts:
            return resid
        added = _total(parts, self.at, resid.shape[1], 1).to(resid)
        return resid + hooks.shared("hook_pos_out", added, len(resid))


class PositionEncoding(nn.Module):
    """The schemes that a config names, as `model.position.schemes`."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.cfg = cfg
        for name in cfg.schemes:
            require_choice("pos_encoding", name, ["none", *SCHEMES])
        schemes = [SCHEMES[name](cfg) for name in cfg.schemes]
        self.schemes = nn.ModuleDict(dict(zip(cfg.schemes, schemes, strict=True)))
        self.reads_positions = any(scheme.reads_positions for scheme in schemes)
        self.n_held = max((scheme.n_held for scheme in schemes), default=0)
        signals: list[Signal] = ["embed", *LAYER_POINTS]
        self._providers = {
            signal: [
                s for s in schemes if getattr(type(s), signal) != getattr(PositionScheme, signal)
            ]
            for signal in signals
        }
        for scheme in schemes:
            if not any(scheme in found for found in self._providers.values()):
                raise ValueError(
                    f"The scheme {scheme.name!r} defines none of: {', '.join(signals)}."
                )
        self.rereads = any(s.reads_positions for key in LAYER_POINTS for s in self._providers[key])
        # A learned table has rows for the prefix tokens. Other additive schemes share these.
        has_rows = cfg.prefix_position == "learned" and "learned" not in cfg.schemes
        self.prefix_table = None
        if has_rows and cfg.n_prefix and self.providers("embed"):
            self.prefix_table = nn.Parameter(torch.zeros(cfg.n_prefix, cfg.d_model))

    def providers(self, signal: Signal, layer: int | None = None) -> list[PositionScheme]:
        """The schemes that define `signal`, and act in `layer` if one is given."""
        return [s for s in self._providers[signal] if layer is None or s.acts_in(layer)]

    def unmoved(self, grid: tuple[int, int], device: torch.device) -> Positions:
        """Every patch in its own cell of `grid`."""
        gain = torch.ones(2, self.cfg.n_heads, max(1, self.cfg.d_head // 2), device=device)
        return Positions(grid_coordinates(grid, device)[None], grid, gain)

    def locate(self, run: Run, hooks: HookTable) -> Positions:
        """The positions of this pass, after `hook_positions`."""
        at = self.unmoved(run.grid, run.given.device)
        run.positions = hooks.shared("hook_positions", at.coordinates, len(run.given))
        if hooks.acts_at("hook_positions"):
            return replace(at, coordinates=run.positions, moved=True)
        return at

    def embed(self, at: Positions, hooks: HookTable = NO_HOOKS) -> Table:
        """The additive position of every token: zeros where there is none."""
        at = replace(at, gain=hooks(AXIS_GAIN, at.gain))
        n_patches = at.coordinates.shape[1]
        n_tokens = self.cfg.n_prefix + n_patches
        parts = [
            scheme.embed(at) if scheme.n_held else self.clear_held(scheme.embed(at))
            for scheme in self.providers("embed")
        ]
        if self.prefix_table is not None:
            parts.append(self.clear_held(F.pad(self.prefix_table, (0, 0, 0, n_patches)))[None])
        return _total(parts or [at.gain.new_zeros(1, n_tokens, self.cfg.d_model)], at, n_tokens, 1)

    def stored_table(self, device: torch.device) -> Float[Tensor, "token d_model"]:
        """`model.W_pos`."""
        match self.providers("embed"):
            case [Learned() as learned] if self.cfg.prefix_position == "learned":
                return learned.table
        return self.embed(self.unmoved(self.cfg.stored_grid, device))[0]

    def clear_held(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """`x` with zeros in the channels that a scheme holds."""
        return _clear_last(self.n_held, x)

    def in_layer(self, at: Positions, hooks: HookTable) -> LayerPosition:
        providers = {signal: self.providers(signal, at.layer) for signal in LAYER_POINTS}
        at = replace(at, gain=hooks(AXIS_GAIN, at.gain))
        return LayerPosition(self.cfg, at, providers, self.n_held)
