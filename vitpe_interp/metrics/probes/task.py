"""What a probe is asked: the classes of a grid, and the true and shuffled label of each token."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.run import Run

AXES = {"cell": (0, 1), "row": (0,), "column": (1,)}  # of the grid, for each target
SUBJECTS = ("slot", "origin")


@dataclass(frozen=True)
class Task:
    """A target on a grid. Its classes are the cells in raster order, the rows, or the columns."""

    target: str
    of: str
    grid: tuple[int, int]

    def __post_init__(self) -> None:
        if self.n_classes < 2:
            raise NotApplicableError(
                f"A {self.grid[0]}×{self.grid[1]} grid has one {self.target}: nothing to probe."
            )

    @property
    def axes(self) -> tuple[int, ...]:
        return AXES[self.target]

    @property
    def sides(self) -> list[int]:
        return [self.grid[axis] for axis in self.axes]

    @property
    def n_classes(self) -> int:
        return int(np.prod(self.sides))

    @property
    def chance_distance(self) -> float:
        """The mean Manhattan distance of a uniform guess."""
        return sum((side**2 - 1) / (3 * side) for side in self.sides)

    @property
    def variance(self) -> float:
        """Of the coordinates, summed over the axes."""
        return sum((side**2 - 1) / 12 for side in self.sides)

    def coordinates(self, device: torch.device) -> Int[Tensor, "classes axis"]:
        """Where each class lies."""
        return torch.as_tensor(np.indices(self.sides).reshape(len(self.axes), -1).T, device=device)

    def cells(self, run: Run) -> Int[Tensor, "batch patch"]:
        """The true cell of each token."""
        origins = run.origins
        if self.of == "origin":
            return origins
        return torch.arange(origins.shape[1], device=origins.device).expand_as(origins)

    def labels(self, run: Run, seed: int) -> Int[Tensor, "2 batch patch"]:
        """Each token's class; then, for the control, the same shuffled within each image."""
        true = self.cells(run)
        order = run.draws.integers(seed, "probe control", true.shape[1]).argsort(stable=True)
        cells = torch.stack([true, true.gather(1, order)])
        columns = self.grid[1]
        return {"cell": cells, "row": cells // columns, "column": cells % columns}[self.target]

    def to_array(self) -> np.ndarray:
        return np.array([list(AXES).index(self.target), SUBJECTS.index(self.of), *self.grid])

    @classmethod
    def from_array(cls, values: np.ndarray) -> "Task":
        target, of, rows, columns = map(int, values)
        return cls(list(AXES)[target], SUBJECTS[of], (rows, columns))


def inverse_deviation(
    mean: Float[Tensor, " width"], variance: Float[Tensor, " width"]
) -> Float[Tensor, " width"]:
    """What standardises each channel: zero where it varies by no more than fp32 rounds."""
    return variance.rsqrt().where(variance > 1e-12 * mean.square(), 0)
