"""Copying activations out of a pass."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vitpe_interp.hooks.point import TOKEN_AXES, Hook, HookPoint
from vitpe_interp.memory import require_memory
from vitpe_interp.model import buffers
from vitpe_interp.model.call import Call
from vitpe_interp.model.points import values_per_image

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
        self._live: dict[str, Tensor] = {}
        self._n_rows: Counter[str] = Counter()
        # Not the call itself, which holds this: a cycle would keep a deleted cache in memory.
        self._network, self._run = call.network, call.run
        self._names, self._pos_slice, self._n_images = names, pos_slice, len(call.run.given)
        self._device = call.network.device if device is None else torch.device(device)
        self._gradients = gradients
        self._require_memory()
        for name in names:
            chain = call.chain(name)
            chain.readers.append(self._record)
            chain.needs_grad, chain.only_copied = gradients, not chain.edits

    def _require_memory(self) -> None:
        network, run = self._network, self._run
        n_tokens = run.n_prefix + run.grid[0] * run.grid[1]
        n_kept = (
            len(kept_tokens(self._pos_slice, n_tokens)) if self._pos_slice is not None else None
        )
        points = (network.hook_dict[name] for name in self._names)
        n_values = sum(values_per_image(points, network.cfg, run.grid, n_kept))
        require_memory(
            self._n_images * n_values * network.dtype.itemsize * (3 if self._gradients else 1),
            self._device,
            f"A cache of {len(self._names)} points for {self._n_images} images",
            "Pass a names_filter or pos_slice, use a smaller batch, or let vi.measure stream.",
        )

    def _record(self, tensor: Tensor, hook: Hook) -> None:
        if not self.tensors and self._run.given.ndim == 4:
            self._require_memory()  # again, since an edit may have enlarged the images
        self._store(hook.name, tensor, hook)
        if self._gradients:
            self._live[hook.name] = tensor

    def record_gradients(self, score: Tensor) -> None:
        """Differentiate `score`, and leave the weights' own gradients alone."""
        grads = torch.autograd.grad(score, list(self._live.values()), materialize_grads=True)
        for name, grad in zip(self._live, grads, strict=True):
            self._store(f"{name}_grad", grad, self._network.hook_dict[name])
        self._live.clear()

    def _store(self, name: str, tensor: Tensor, hook: HookPoint) -> None:
        """Copy in the next rows of the batch, so that an entry shares memory with nothing."""
        tensor = tensor.detach()
        if self._pos_slice is not None and (axis := hook.axis(*TOKEN_AXES)) is not None:
            skipped = self._run.n_prefix if hook.axes[axis] == "patch" else 0
            kept = kept_tokens(self._pos_slice, skipped + tensor.shape[axis]) - skipped
            tensor = tensor.index_select(axis, kept[kept >= 0].to(tensor.device))
        (n_rows, *shape), start = tensor.shape, self._n_rows[name]
        if name not in self.tensors:
            self.tensors[name] = buffers.empty((self._n_images, *shape), tensor.dtype, self._device)
        entry = self.tensors[name]
        (entry if n_rows == self._n_images else entry.narrow(0, start, n_rows)).copy_(tensor)
        self._n_rows[name] = start + n_rows
