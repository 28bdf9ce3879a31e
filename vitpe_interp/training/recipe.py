"""The settings of a training run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, Self, final

import torch

from vitpe_interp.devices import fastest_float
from vitpe_interp.errors import require_choice, require_positive

_SHARES = ("warmup", "cooldown", "label_smoothing", "augment", "mixup")


@final
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. Each field is also a keyword of `train`.

    Example:
        ```python
        short = vi.Recipe(epochs=5, batch_size=256, augment=0.25)
        vi.train(model, images, **dataclasses.asdict(short))
        ```

    Attributes:
        epochs: Passes over the images.
        batch_size: Images in a step, over all processes.
        seed: Fixes the order of the images, the augmentation and dropout.
        muon_lr: Muon's peak learning rate, for the blocks' matrices.
        adamw_lr: AdamW's peak learning rate, for everything else.
        weight_decay: Decoupled decay of the linear maps. Biases, gains and tables have none.
        warmup: The share of the steps over which the learning rates rise linearly.
        cooldown: The share, at the end, over which they fall linearly to zero.
        label_smoothing: The share of each target that is spread over all classes.
        augment: The strength of all augmentation, mixup included: 0 is none and 1 is full.
        mixup: The largest share of another image that is blended in, at full strength.
        precision: Of the forward and backward pass; the weights stay in fp32. `auto` is bf16
            where the processor has it natively.
    """

    epochs: int = 100
    batch_size: int = 512
    seed: int = 0
    muon_lr: float = 0.02
    adamw_lr: float = 2e-3
    weight_decay: float = 0.05
    warmup: float = 0.03
    cooldown: float = 0.8
    label_smoothing: float = 0.1
    augment: float = 1.0
    mixup: float = 0.2
    precision: Literal["auto", "bf16", "fp32"] | str = "auto"

    def __post_init__(self) -> None:
        require_positive(epochs=self.epochs, batch_size=self.batch_size)
        require_choice("precision", self.precision, ("auto", "bf16", "fp32"))
        if not isinstance(self.seed, Integral) or not 0 <= int(self.seed) < 2**63:
            raise ValueError(f"seed must be a whole number, 0 or more, not {self.seed!r}.")
        for name in ("epochs", "batch_size", "seed"):
            object.__setattr__(self, name, int(getattr(self, name)))
        for name in ("muon_lr", "adamw_lr", "weight_decay", *_SHARES):
            given = getattr(self, name)
            value = float(given) if isinstance(given, Real) else math.nan
            if not 0 <= value < math.inf or (name in _SHARES and value > 1):
                bounds = " from 0 to 1" if name in _SHARES else ", 0 or more"
                raise ValueError(f"{name} must be a number{bounds}, not {given!r}.")
            object.__setattr__(self, name, value)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """A recipe from its fields. An unknown key is an error that names the nearest."""
        for key in values:
            require_choice("training setting", key, [spec.name for spec in fields(cls)])
        return cls(**values)

    def lr_factor(self, step: int, n_steps: int) -> float:
        """The learning rates at `step`, counted from 0, as a share of their peaks."""
        rising = (step + 1) / max(self.warmup * n_steps, 1)
        falling = (n_steps - step) / max(self.cooldown * n_steps, 1)
        return min(1.0, rising, falling)

    def dtype(self, device: torch.device) -> torch.dtype:
        """The precision of the passes on `device`."""
        if self.precision != "auto":
            return torch.bfloat16 if self.precision == "bf16" else torch.float32
        return fastest_float(device)
