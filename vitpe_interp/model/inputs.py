"""Checking what a call was given: pixels, or a stream to start from."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vitpe_interp.config import Size, height_width
from vitpe_interp.hooks.run import BatchRows, Recording, Run
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.streams import MarkedStream, unmarked

_ADVICE = "model.preprocess(images) makes them."


def start_run(
    model: Hookable, x: Any, options: Mapping[str, Any], resumes: Recording | None = None
) -> Run:
    """A pass over `x` with these `CallOptions`, which has no hooks yet."""
    if not isinstance(x, Tensor):
        raise TypeError(f"Expected a tensor of pixels, got a {type(x).__name__}. {_ADVICE}")
    if not x.is_floating_point():
        raise ValueError(f"Expected normalised pixels as floats, got {x.dtype}. {_ADVICE}")
    start, stop = (_boundary(model, name, options) for name in ("start_at_layer", "stop_at_layer"))
    if stop is not None and stop < (start or 0):
        raise ValueError(f"stop_at_layer={stop} is before start_at_layer={start}.")
    grid = (_grid_of_pixels if start is None else _grid_of_stream)(model, x, options.get("grid"))
    if len(x) == 0:
        raise ValueError("The batch has no images.")
    x = unmarked(x)
    x = x.float() if x.dtype == torch.float64 != model.dtype else x  # not every device takes it
    run = Run(x.to(model.device), model.cfg.layout.on(grid), start, stop)
    run.step, run.sources = options.get("step", 0), options.get("sources", {})
    if (rows := options.get("rows")) is not None:
        run.rows = BatchRows(_one_each("rows", rows[0], run), rows[1])
    if (ids := options.get("image_ids")) is not None:
        run.image_ids = _one_each("image_ids", ids, run)
    if resumes is not None:
        run.permutation, run.positions, run.positions_moved = resumes[-3:]
    return run


def _boundary(model: Hookable, name: str, options: Mapping[str, Any]) -> int | None:
    layer, n_layers = options.get(name), model.cfg.n_layers
    if layer is not None and not -n_layers <= layer <= n_layers:
        raise ValueError(f"{name}={layer} is outside a model of {n_layers} layers.")
    return layer + n_layers if layer is not None and layer < 0 else layer


def _grid_of_pixels(model: Hookable, x: Tensor, grid: Size | None) -> tuple[int, int]:
    if x.ndim != 4 or x.shape[1] != 3:
        is_last = x.ndim == 4 and x.shape[3] == 3
        advice = "These look channels-last: use x.permute(0, 3, 1, 2)." if is_last else _ADVICE
        shape = tuple(x.shape)
        raise ValueError(f"Expected pixels as (batch, 3, height, width), got {shape}. {advice}")
    if grid is not None:
        raise ValueError("grid= goes with start_at_layer. Pixels tell their own grid.")
    # Checked after `hook_input`, where a resize may still mend it.
    return x.shape[2] // model.cfg.patch_size, x.shape[3] // model.cfg.patch_size


def _grid_of_stream(model: Hookable, x: Tensor, given: Size | None) -> tuple[int, int]:
    grid = model.cfg.grid if given is None else height_width(given)
    if given is None and isinstance(x, MarkedStream) and x.grid != grid:
        raise ValueError(f"This stream comes from a pass on another grid. Pass grid={x.grid}.")
    expected = (model.cfg.layout.on(grid).n_tokens, model.cfg.d_model)
    if x.ndim != 3 or x.shape[1:] != expected:
        raise ValueError(
            f"With start_at_layer, expected a stream of shape (batch, {expected[0]}, "
            f"{expected[1]}) for a {grid[0]}×{grid[1]} grid, got {tuple(x.shape)}. "
            "Off the native size, pass grid=(rows, columns)."
        )
    return grid


def _one_each(name: str, given: Any, run: Run) -> Tensor:
    numbers = torch.as_tensor(given, device=run.given.device)
    if numbers.shape != (len(run.given),) or numbers.is_floating_point():
        raise ValueError(
            f"{name} needs one integer for each of the {len(run.given)} images; "
            f"got {numbers.dtype} of shape {tuple(numbers.shape)}."
        )
    return numbers
