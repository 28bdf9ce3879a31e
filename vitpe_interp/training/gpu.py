"""The step on a GPU: compiled if it can be, and replayed with its optimiser as one CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import final

import torch
from torch import Tensor

from vitpe_interp.devices import can_compile
from vitpe_interp.distributed import world
from vitpe_interp.interventions.tokens import PermuteTokens
from vitpe_interp.training.resume import scheme_code
from vitpe_interp.training.step import Step

# Real steps that run before the capture, while kernels are compiled and workspaces allocated.
_EAGER_STEPS = 3
# A study compiles the same functions for every scheme, and torch's own limit is 8.
_MOST_COMPILATIONS = 256


@final
class _Replayed:
    """Runs a function of tensors whose shapes never change as a CUDA graph."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.n_calls = function, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self.inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        self.inputs = self.inputs or [torch.empty_like(tensor) for tensor in inputs]
        for fixed, tensor in zip(self.inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self.n_calls += 1
        if self.n_calls <= _EAGER_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.n_calls == _EAGER_STEPS + 1:
            # Relaxed, because a hooked call asks the driver how much memory is free.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="relaxed"):
                self.function(*self.inputs)
        self.graph.replay()  # a capture records the step and does not run it


def is_replayable(step: Step) -> bool:
    """A replay runs no Python, so only code that is known to stay on the device can be captured."""
    only_draws = all(
        isinstance(edit, PermuteTokens) and edit.permutation is None for edit in step.interventions
    )
    return only_draws and not step.model.scopes.active() and not scheme_code(step.model.cfg)


@contextmanager
def accelerated(step: Step) -> Iterator[Callable[..., None]]:
    """`step`, as fast as its device and hooks allow."""
    model = step.model
    if model.device.type != "cuda":
        yield step
        return
    alone = world()[1] == 1
    was_compiled = model.compile_blocks
    if can_compile(model.device):
        step.augment = torch.compile(step.augment, dynamic=False)
        model.compile_blocks = bool(step.interventions or model.scopes.active()) or not alone
        if not model.compile_blocks:
            step.forward = torch.compile(step.forward, dynamic=False)
    try:
        with (
            torch.cuda.device(model.device),
            torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS),
        ):
            yield _Replayed(step) if alone and is_replayable(step) else step
    finally:
        model.compile_blocks = was_compiled
