"""Refusing activations that are NaN or infinite, so that none is averaged into a number."""

import torch
from jaxtyping import Bool
from torch import Tensor

from vitpe_interp.metrics.activation import BatchInfo


class FiniteCheck:
    """The activations of one batch. A GPU is asked only in `settle`, so that it need not wait."""

    def __init__(self, batch: BatchInfo, run: str) -> None:
        self.batch, self.run = batch, run
        self.verdicts: list[tuple[str, Bool[Tensor, ""]]] = []

    def add(self, name: str, tensor: Tensor) -> None:
        is_scores = name.endswith("hook_attn_scores")  # masked ones are -inf by design
        summary = tensor.amax() if is_scores else tensor.sum(dtype=torch.float32)
        self.verdicts.append((name, summary.isfinite()))
        if tensor.is_cpu:
            self.settle()

    def settle(self) -> None:
        """Raise for the first activation that was not finite."""
        verdicts, self.verdicts = self.verdicts, []
        finite = torch.stack([verdict for _, verdict in verdicts]).tolist() if verdicts else []
        if not all(finite):
            raise ValueError(
                f"Activations are not finite at {verdicts[finite.index(False)][0]} in {self.run}, "
                f"among images {self.batch.ids.tolist()[:8]}. Check the weights and interventions, "
                "and use fp32 if the model is in half precision."
            )
