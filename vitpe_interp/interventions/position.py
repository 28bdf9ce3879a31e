"""Weakening or removing the position signal, whatever the scheme."""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal, final

import torch
from torch import Tensor

from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Edits, Intervention
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.hooks.point import Hook
from vitpe_interp.model.position.scheme import PositionScheme, Stream
from vitpe_interp.region import along, index_mask, selection
from vitpe_interp.vit import HookedViT

_AXES = ("row", "column")
# The point at which each signal inside a block can be edited.
_LAYER_POINTS = {
    "angles": "attn.hook_rot_angles",
    "bias": "attn.hook_pos_bias",
    "values": "attn.hook_pos_values",
    "stream": "hook_pos_out",
}

_Target = tuple[str, int | None]  # a signal, and its layer unless it is the embedding
_Schemes = dict[_Target, list[PositionScheme]]


@dataclass(frozen=True, kw_only=True)
class _PositionEdit(Intervention):
    """What `ScalePE` and `AblatePE` share: finding the signals that a restriction leaves."""

    layers: Indices = None
    heads: Indices = None
    axis: Literal["row", "column"] | str | None = None
    band: Indices = None
    prefix: bool = True
    scheme: str | None = field(default=None, metadata={"added_later": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.axis is not None:
            require_choice("axis", self.axis, _AXES)

    def _refuse(self, model: HookedViT, reason: str) -> NotApplicableError:
        schemes = "+".join(model.cfg.schemes) or "none"
        return NotApplicableError(f"{self!r} cannot act on pos_encoding {schemes!r}: {reason}.")

    def _targets(self, model: HookedViT) -> _Schemes:
        position = model.position
        if not model.cfg.schemes:
            raise self._refuse(model, "the model has no position encoding")
        layers = indices("layer", self.layers, model.cfg.n_layers)
        targets: list[_Target] = [(signal, layer) for layer in layers for signal in _LAYER_POINTS]
        reason = "it has no signal in those layers (an additive table enters before them all)"
        if self.layers is None:
            targets.append(("embed", None))
        if self.heads is not None:
            indices("head", self.heads, model.cfg.n_heads)
            targets = [target for target in targets if target[0] in ("angles", "bias", "values")]
            reason = "it has no signal inside attention heads"
        if self.band is not None:
            indices("band", self.band, max(1, model.cfg.d_head // 4))
            targets = [target for target in targets if target[0] == "angles"]
            reason = "only rotary schemes have frequency bands"
        found = {target: schemes for target in targets if (schemes := position.providers(*target))}
        if found and self.scheme is not None:
            found, reason = self._of_scheme(found, model), f"that leaves nothing of {self.scheme}"
        if not found:
            raise self._refuse(model, reason)
        if not self.prefix and position.providers("bias") and ("embed", None) not in found:
            raise self._refuse(model, "prefix=False spares rows of an additive table, not a bias")
        return found

    def _of_scheme(self, found: _Schemes, model: HookedViT) -> _Schemes:
        if self.scheme not in model.cfg.schemes:
            raise self._refuse(model, f"the model has no scheme {self.scheme!r}")
        own = {t: each for t, each in found.items() if any(s.name == self.scheme for s in each)}
        for signal, layer in own:
            # One gain scales an axis of every signal in a block.
            signals = [signal] if self.axis is None or layer is None else list(_LAYER_POINTS)
            names = {s.name for each in signals for s in model.position.providers(each, layer)}
            if others := names - {self.scheme}:
                raise self._refuse(
                    model, f"{self.scheme} cannot be edited apart from {min(others)}"
                )
        return own

    def _scaled_by(self, alpha: float, model: HookedViT) -> Edits:
        targets = self._targets(model)
        if self.axis is None:
            scale = partial(self._scale_signal, alpha, model.position.n_held_channels)
            return [(_point(*target), scale) for target in targets]
        for (_, layer), schemes in targets.items():
            if joint := [scheme.name for scheme in schemes if not scheme.has_axes]:
                raise self._refuse(model, f"{joint[0]} has no separate row and column parts")
            if self.band is not None and model.position.providers("bias", layer):
                raise self._refuse(model, "axis and band together need a purely rotary attention")
        owners = dict.fromkeys("position" if at is None else f"blocks.{at}" for _, at in targets)
        return [(f"{owner}.axis_gain", partial(self._scale_axis, alpha)) for owner in owners]

    def _chosen(self, x: Tensor, hook: Hook) -> Tensor:
        chosen = selection(x, hook, self.heads, None)
        if self.band is None:
            return chosen
        # Each half of the pairs runs through the same frequencies, from the highest down.
        return chosen & index_mask("band", self.band, x.shape[-1] // 2).repeat(2).to(x.device)

    def _scale_axis(self, alpha: float, gain: Tensor, hook: Hook) -> Tensor:
        on_axis = along(0, torch.tensor([axis == self.axis for axis in _AXES]), gain)
        return torch.where(self._chosen(gain, hook) & on_axis, alpha * gain, gain)

    def _scale_signal(self, alpha: float, n_held: int, signal: Tensor, hook: Hook) -> Tensor:
        scaled = torch.where(self._chosen(signal, hook), alpha * signal, signal)
        if hook.name == "hook_pos_embed" and not self.prefix:
            scaled[:, : hook.run.n_prefix] = signal[:, : hook.run.n_prefix]
        if hook.name.endswith("hook_pos_out") and n_held:
            scaled[..., -n_held:] = signal[..., -n_held:]  # this part only undoes the block's write
        return scaled


def _point(signal: str, layer: int | None) -> str:
    return "hook_pos_embed" if layer is None else f"blocks.{layer}.{_LAYER_POINTS[signal]}"


@final
@dataclass(frozen=True)
class ScalePE(_PositionEdit):
    """Multiply the position signal by `alpha`: the table, bias, vectors or rotary angles.

    A restriction leaves out the signals that lack what it names. So in a model with a table and
    rotations, `layers=` acts on the rotations alone. If no signal is left, it is an error.

    Args:
        alpha: The factor.
        layers: Only the signals inside these blocks.
        heads: Only the signals inside these heads.
        axis: Only the `"row"` or the `"column"` part.
        band: Only these rotary frequencies, from 0 (the highest) to d_head / 4 - 1.
        prefix: With False, the prefix tokens' rows of an additive table stay as they are.
        scheme: Only this one of `cfg.schemes`, such as `"learned"` or `"rope"` in Qwen3-VL.
    """

    alpha: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not abs(self.alpha) < torch.inf:
            raise ValueError(f"alpha must be finite, not {self.alpha}.")

    def resolve(self, model: HookedViT) -> Edits:
        return self._scaled_by(self.alpha, model)


@final
@dataclass(frozen=True)
class AblatePE(_PositionEdit):
    """Remove the position signal. It takes the restrictions of `ScalePE`. Masks stay.

    Args:
        to: `"zero"` scales by 0. `"mean"` gives every patch the additive table's mean over the
            patches, or with `axis` its mean along that axis, and leaves prefix tokens alone.
    """

    to: Literal["zero", "mean"] | str = "zero"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("ablation", self.to, ("zero", "mean"))

    def resolve(self, model: HookedViT) -> Edits:
        if self.to == "zero":
            return self._scaled_by(0.0, model)
        if list(self._targets(model)) != [("embed", None)]:
            raise self._refuse(model, "only an additive table can be ablated to its mean")
        return [("hook_pos_embed", self._average)]

    def _average(self, table: Stream, hook: Hook) -> Stream:
        patches, positions = table[:, hook.run.n_prefix :], hook.run.positions
        if self.axis is None or positions is None:
            patches[:] = patches.float().mean(1, keepdim=True)
        else:
            other = positions[..., 1 - _AXES.index(self.axis)]
            same_line = (other[:, :, None] == other[:, None]).float()
            patches[:] = same_line / same_line.sum(-1, keepdim=True) @ patches.float()
        return table
