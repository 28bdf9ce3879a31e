"""Which token is which."""

from dataclasses import dataclass, replace
from typing import Self, final


@final
@dataclass(frozen=True)
class TokenLayout:
    """The tokens of a pass: class, distillation and registers, then the patches row by row.

    Attributes:
        grid: (rows, columns) of patches.
        class_token: Whether there is a class token.
        distillation_token: Whether there is a distillation token.
        n_registers: The number of register tokens.

    Example:
        ```python
        layout = cache.layout  # or model.cfg.layout, or hook.run.layout
        cache["resid_pre", 3][:, layout.registers]  # batch, register, d_model
        ```
    """

    grid: tuple[int, int]
    class_token: bool = False
    distillation_token: bool = False
    n_registers: int = 0

    @property
    def n_prefix(self) -> int:
        """The number of tokens before the patches."""
        return self.class_token + self.distillation_token + self.n_registers

    @property
    def n_patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def n_tokens(self) -> int:
        return self.n_prefix + self.n_patches

    @property
    def registers(self) -> slice:
        """Where the registers lie along a token axis."""
        return slice(self.n_prefix - self.n_registers, self.n_prefix)

    @property
    def patches(self) -> slice:
        """Where the patches lie along a token axis."""
        return slice(self.n_prefix, self.n_tokens)

    @property
    def prefix_names(self) -> list[str]:
        """A name for each token before the patches."""
        registers = [f"register {number}" for number in range(self.n_registers)]
        return ["class"] * self.class_token + ["distillation"] * self.distillation_token + registers

    def on(self, grid: tuple[int, int]) -> Self:
        """The same prefix tokens before another `grid` of (rows, columns)."""
        return replace(self, grid=grid)
