"""Copying activations out of a pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vitpe_interp.hooks.point import Hook
from vitpe_interp.memory import require_memory
from vitpe_interp.model.call import Call
from vitpe_interp.model.points import values_per_image

PosSlice = int | slice | Sequence[int | None] | Tensor | np.ndarray | None
Device = str | torch.device | None

_HUGE_PAGES_FROM = 2**22  # bytes; NumPy's threshold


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


def _own_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that shares nothing with the weights, the input or any other cached tensor."""
    if device.type == "cpu" and tensor.nbytes >= _HUGE_PAGES_FROM:
        # NumPy asks the system for huge pages, which fill several times faster than torch's.
        memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


class Recorder:
    """Records `names` during `call`, and their gradients too if asked."""

    def __init__(
        self, call: Call, names: list[str], pos_slice: PosSlice, device: Device, gradients: bool
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._live: dict[str, Tensor] = {}
        self._call, self._names, self._pos_slice = call, names, pos_slice
        self._device = call.network.device if device is None else torch.device(device)
        self._gradients = gradients
        self._require_memory()
        for name in names:
            call.chain(name).readers.append(self._record)
            call.chain(name).needs_grad = gradients

    def _require_memory(self) -> None:
        network, run = self._call.network, self._call.run
        n_tokens = run.n_prefix + run.grid[0] * run.grid[1]
        n_kept = (
            len(kept_tokens(self._pos_slice, n_tokens)) if self._pos_slice is not None else None
        )
        points = (network.hook_dict[name] for name in self._names)
        n_values = sum(values_per_image(point, network.cfg, run.grid, n_kept) for point in points)
        require_memory(
            len(run.given) * n_values * network.dtype.itemsize * (3 if self._gradients else 1),
            self._device,
            f"A cache of {len(self._names)} points for {len(run.given)} images",
            "Pass a names_filter or pos_slice, use a smaller batch, or let vi.measure stream.",
        )

    def _record(self, tensor: Tensor, hook: Hook) -> None:
        if not self.tensors and self._call.run.given.ndim == 4:
            self._require_memory()  # again, since an edit may have enlarged the images
        self.tensors[hook.name] = self._sliced(tensor, hook)
        if self._gradients:
            self._live[hook.name] = tensor

    def record_gradients(self, score: Tensor) -> None:
        """Differentiate `score`, and leave the weights' own gradients alone."""
        grads = torch.autograd.grad(score, list(self._live.values()), materialize_grads=True)
        for name, grad in zip(self._live, grads, strict=True):
            self.tensors[f"{name}_grad"] = self._sliced(grad, self._call.chain(name).hook)
        self._live.clear()

    def _sliced(self, tensor: Tensor, hook: Hook) -> Tensor:
        tensor, axis = tensor.detach(), hook.axis("token", "query", "patch")
        if self._pos_slice is not None and axis is not None:
            skipped = hook.run.n_prefix if hook.axes[axis] == "patch" else 0
            kept = kept_tokens(self._pos_slice, skipped + tensor.shape[axis]) - skipped
            tensor = tensor.index_select(axis, kept[kept >= 0].to(tensor.device))
        return _own_copy(tensor, self._device)
