"""Copying activations out of a pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vitpe_interp.cache import buffers
from vitpe_interp.hooks.point import TOKEN_AXES, Hook, HookPoint
from vitpe_interp.hooks.run import Run
from vitpe_interp.memory import require_memory
from vitpe_interp.model.call import Call
from vitpe_interp.model.footprint import point_bytes
from vitpe_interp.model.streams import handed_out

PosSlice = int | slice | Sequence[int | None] | Tensor | np.ndarray | None
Device = str | torch.device | None


def kept_tokens(pos_slice: PosSlice, n_tokens: int) -> Int[Tensor, " kept"]:
    """The tokens that `pos_slice` keeps. A tuple is (start, stop), as in TransformerLens."""
    index: Any = slice(*pos_slice) if isinstance(pos_slice, tuple) else pos_slice
    index = index.cpu() if isinstance(index, Tensor) else index
    try:
        kept = torch.arange(n_tokens)[index].flatten()
    except IndexError as error:
        raise ValueError(f"pos_slice={pos_slice!r} does not fit {n_tokens} tokens.") from error
    if not len(kept):
        raise ValueError(f"pos_slice={pos_slice!r} keeps none of the {n_tokens} tokens.")
    return kept


class Recorder:
    """Records `names` during `call`, and their gradients too if asked."""

    def __init__(
        self, call: Call, names: list[str], pos_slice: PosSlice, device: Device, gradients: bool
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._live: dict[HookPoint, Tensor] = {}
        # Not the call or its run, which hold this: a cycle would keep a deleted cache in memory.
        self._model, self._points = call.model, {name: call.points[name] for name in names}
        self._pos_slice, self._gradients = pos_slice, gradients
        self._device = call.model.device if device is None else torch.device(device)
        self._require_memory(call.run)
        for name in names:
            call.at(name).readers.append(self._record)
            call.at(name).needs_grad = gradients

    def _require_memory(self, run: Run) -> None:
        self._layout = layout = run.layout
        n_kept = len(kept_tokens(self._pos_slice, layout.n_tokens))
        sizes = (point_bytes(self._model, p, layout, n_kept) for p in self._points.values())
        require_memory(
            len(run.given) * sum(sizes) * (3 if self._gradients else 1),
            self._device,
            f"A cache of {len(self._points)} points for {len(run.given)} images",
            "Pass a names_filter or pos_slice, use a smaller batch, or let vi.measure stream.",
        )

    def _record(self, tensor: Tensor, hook: Hook) -> None:
        if hook.run.layout != self._layout:  # an edit has resized the images
            self._require_memory(hook.run)
        self.tensors[hook.name] = handed_out(self._copy(tensor, hook), self._model, hook.run)
        if self._gradients:
            self._live[self._points[hook.name]] = tensor

    def record_gradients(self, score: Tensor) -> None:
        """Differentiate `score`, and leave the weights' own gradients alone."""
        grads = torch.autograd.grad(score, list(self._live.values()), materialize_grads=True)
        for point, grad in zip(self._live, grads, strict=True):
            self.tensors[f"{point.name}_grad"] = self._copy(grad, point)
        self._live.clear()

    def _copy(self, tensor: Tensor, point: HookPoint) -> Tensor:
        """An entry, which shares memory with nothing."""
        tensor, layout = tensor.detach(), self._layout
        if self._pos_slice is not None and (axis := point.axis(*TOKEN_AXES)) is not None:
            skipped = layout.n_tokens - tensor.shape[axis]  # prefix tokens, on an axis of patches
            kept = kept_tokens(self._pos_slice, layout.n_tokens) - skipped
            tensor = tensor.index_select(axis, kept[kept >= 0].to(tensor.device))
        entry = buffers.empty(tensor.shape, tensor.dtype, self._device)
        entry.copy_(tensor)
        return entry
