"""A model's position schemes taken together: the sum of each signal over them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.model.masks import visible_keys
from vitpe_interp.model.position.rope import STYLES
from vitpe_interp.model.position.scheme import (
    SCHEMES,
    SIGNALS,
    Angles,
    Heads,
    Pairs,
    Positions,
    PositionScheme,
    Stream,
    Table,
    grid_coordinates,
)


def axis_gain_point(cfg: HookedViTConfig) -> HookPoint:
    """Where `ScalePE` reaches one axis of the schemes, before their signals are summed."""
    pair = max(1, cfg.d_head // 2)
    return HookPoint("axis head pair", private=True, axis=2, head=cfg.n_heads, pair=pair)


def _total(signals: list[Tensor], at: Positions, n_prefix: int, *token_axes: int) -> Tensor:
    """The sum of `signals`, with zeros for the prefix tokens of those that leave them out."""
    n_patches, padded = at.coordinates.shape[1], []
    for signal in signals:
        margins = [0] * (2 * signal.ndim)
        for axis in token_axes:
            if signal.ndim <= axis or signal.shape[axis] - n_patches not in (0, n_prefix):
                raise ValueError(
                    f"A position scheme gave shape {tuple(signal.shape)}. On this {at.grid[0]}×"
                    f"{at.grid[1]} grid, axis {axis} must count patches or all "
                    f"{n_prefix + n_patches} tokens."
                )
            margins[2 * (signal.ndim - 1 - axis)] = n_prefix + n_patches - signal.shape[axis]
        padded.append(F.pad(signal, margins) if any(margins) else signal)
    return sum(padded[1:], padded[0])


@dataclass(frozen=True)
class LayerPosition:
    """All that one block needs to know of position. `at.layer` is the block's number."""

    encoding: "PositionEncoding"
    at: Positions
    schemes: dict[str, list[PositionScheme]]  # of each signal that this layer has
    visible: Bool[Tensor, "query key"] | None = None  # its mask, if it has one

    def has(self, signal: str) -> bool:
        return signal in self.schemes

    def _signals(self, signal: str, *inputs: Tensor) -> list[Tensor]:
        return [scheme(signal, self.at, *inputs) for scheme in self.schemes[signal]]

    def angles(self) -> Angles:
        return _total(self._signals("angles"), self.at, self.encoding.n_prefix, 1)

    def rotate(self, q: Heads, k: Heads, angles: Angles) -> tuple[Heads, Heads]:
        angles = angles.expand(-1, -1, q.shape[2], -1)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        halves = STYLES[self.encoding.cfg.rope_style].pairs_halves
        split, axis = ((2, -1), -2) if halves else ((-1, 2), -1)
        cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)

        def turn(x: Tensor) -> Tensor:
            partner = torch.stack(x.unflatten(-1, split).unbind(axis)[::-1], axis)
            return torch.addcmul(x * cos.flatten(-2), partner.flatten(-2), sin.flatten(-2))

        return turn(q), turn(k)

    def bias(self, q: Heads, k: Heads) -> Pairs:
        bias = _total(self._signals("bias", q, k), self.at, self.encoding.n_prefix, 2, 3)
        return bias.to(q).expand(-1, q.shape[2], -1, -1)

    def masked(self, bias: Pairs | None, q: Heads) -> Pairs | None:
        """`bias`, with -inf for the keys that this layer's mask hides."""
        if self.visible is None:
            return bias
        bias = q.new_zeros(1, 1, 1, 1) if bias is None else bias
        return bias.where(self.visible, -torch.inf)

    def values(self, pattern: Pairs) -> Tensor:
        return _total(self._signals("values", pattern), self.at, self.encoding.n_prefix, 1)

    def stream(self, resid_pre: Stream, resid: Stream) -> Table:
        """The stream signals, and what restores the held channels to what entered the block."""
        parts = [self.encoding.clear_held(part) for part in self._signals("stream", resid)]
        if held := self.encoding.n_held_channels:
            written = resid[..., -held:] - resid_pre[..., -held:]
            parts.append(F.pad(-written, (resid.shape[-1] - held, 0)))
        return _total(parts, self.at, self.encoding.n_prefix, 1).to(resid)


class PositionEncoding(nn.Module):
    """The schemes that a config names, as `model.position.schemes`.

    Attributes:
        n_held_channels: How many of the stream's last channels a scheme keeps for itself.
        is_read_in_blocks: Whether blocks read the patches' coordinates, as rotary ones do.
    """

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.cfg, self.n_prefix, self.axis_gain = cfg, cfg.n_prefix, axis_gain_point(cfg)
        for name in cfg.schemes:
            require_choice("pos_encoding", name, ["none", *SCHEMES])
        schemes = [SCHEMES[name](cfg) for name in cfg.schemes]
        self.schemes = nn.ModuleDict(dict(zip(cfg.schemes, schemes, strict=True)))
        self.n_held_channels = max((scheme.n_held for scheme in schemes), default=0)
        for scheme in schemes:
            if not scheme.defined:
                raise ValueError(f"{scheme.name!r} defines none of: {', '.join(SIGNALS)}.")
        self.is_read_in_blocks = any(s.reads_positions and s.defined != ("embed",) for s in schemes)
        # A learned table has rows for the prefix tokens. Other additive schemes share these.
        has_rows = cfg.prefix_position == "learned" and "learned" not in cfg.schemes
        self.prefix_table = None
        if has_rows and cfg.n_prefix and self.providers("embed"):
            self.prefix_table = nn.Parameter(torch.zeros(cfg.n_prefix, cfg.d_model))

    def providers(self, signal: str, layer: int | None = None) -> list[PositionScheme]:
        """The schemes that define `signal`, and act in `layer` if one is given."""
        schemes: Any = self.schemes.values()
        return [s for s in schemes if signal in s.defined and (layer is None or s.acts_in(layer))]

    def has(self, signal: str, layer: int | None = None) -> bool:
        """Whether there is such a signal in `layer`; or, for `"positions"`, a scheme reads them."""
        if signal == "positions":
            return any(scheme.reads_positions for scheme in self.schemes.values())
        restores_held = signal == "stream" and self.n_held_channels > 0
        return restores_held or len(self.providers(signal, layer)) > 0

    def unmoved(self, grid: tuple[int, int], device: torch.device) -> Positions:
        """Every patch in its own cell of `grid`."""
        gain = torch.ones(2, self.cfg.n_heads, max(1, self.cfg.d_head // 2), device=device)
        return Positions(grid_coordinates(grid, device)[None], grid, gain)

    def locate(self, run: Run, point: HookPoint) -> Positions:
        """The positions of `run` after edits at `point`, unless it took them from another pass."""
        at = self.unmoved(run.grid, run.given.device)
        if run.positions is None:
            run.positions, run.positions_moved = point(at.coordinates, run), point.is_edited(run)
        return replace(at, coordinates=run.positions, moved=True) if run.positions_moved else at

    def forward(self, at: Positions, run: Run = UNHOOKED) -> Table:
        """The additive position of every token: zeros where there is none."""
        at, n_patches = replace(at, gain=self.axis_gain(at.gain, run)), at.coordinates.shape[1]
        parts = [
            scheme("embed", at) if scheme.n_held else self.clear_held(scheme("embed", at))
            for scheme in self.providers("embed")
        ]
        if self.prefix_table is not None:
            parts.append(self.clear_held(F.pad(self.prefix_table, (0, 0, 0, n_patches)))[None])
        parts = parts or [at.gain.new_zeros(1, n_patches, self.cfg.d_model)]
        return _total(parts, at, self.n_prefix, 1)

    def clear_held(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """`x` with zeros in the channels that a scheme holds."""
        held = self.n_held_channels
        return F.pad(x[..., :-held], (0, held)) if held else x

    def in_layer(self, layer: int, at: Positions, gain: Tensor) -> LayerPosition:
        schemes = {name: self.providers(name, layer) for name in SIGNALS if self.has(name, layer)}
        visible = visible_keys(self.cfg, layer, at.grid, gain.device)
        return LayerPosition(self, replace(at, layer=layer, gain=gain), schemes, visible)
