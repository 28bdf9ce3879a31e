"""The weights of one fitted probe, in the stream's own coordinates."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.matmul import linear
from vitpe_interp.metrics.probes.task import Task


@dataclass(frozen=True, eq=False)
class Readout:
    """Centre, an optional ReLU layer, then an affine map. All are fp32.

    The outputs are a logit for each class and, with no hidden layer, then each coordinate.
    """

    mean: Float[Tensor, " width"]
    weight: Float[Tensor, "output feature"]
    bias: Float[Tensor, " output"]
    hidden_weight: Float[Tensor, "feature width"] | None = None
    hidden_bias: Float[Tensor, " feature"] | None = None

    def __call__(
        self, tokens: Float[Tensor, "*rows width"], task: Task
    ) -> tuple[Int[Tensor, "*rows"], Float[Tensor, "*rows axis"]]:
        """The likeliest class of each token, and the least-squares estimate of its coordinates."""
        features = tokens.float() - self.mean
        if self.hidden_weight is None:
            out = linear(features, self.weight, self.bias)
            return out[..., : task.n_classes].argmax(-1), out[..., task.n_classes :]
        features = linear(features, self.hidden_weight, self.hidden_bias).relu()
        logits = linear(features, self.weight, self.bias)
        return logits.argmax(-1), logits.softmax(-1) @ task.coordinates(logits.device).float()

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def to(self, device: torch.device) -> "Readout":
        return Readout(**{name: tensor.to(device) for name, tensor in self.tensors().items()})
