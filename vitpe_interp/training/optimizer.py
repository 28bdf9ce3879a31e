"""Muon for the blocks' matrices and AdamW for the rest. No update waits for the device."""

from collections import defaultdict
from typing import final

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.training.recipe import Recipe
from vitpe_interp.vit import HookedViT

# Muon's quintic iteration and its momentum (Jordan et al., 2024).
_QUINTIC, _ITERATIONS, _MOMENTUM = (3.4445, -4.7750, 2.0315), 5, 0.95
# A bias table adds straight to the scores, so it must grow far larger than a weight.
_BIAS_TABLE_SPEEDUP = 10

_Matrices = Float[Tensor, "matrix rows columns"]


def orthogonalize(matrices: _Matrices, dtype: torch.dtype) -> _Matrices:
    """Each matrix with its singular values moved near 1, by Newton-Schulz in `dtype`."""
    a, b, c = _QUINTIC
    is_tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    x = x.mT.contiguous() if is_tall else x
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype, memory_format=torch.contiguous_format)


@final
class Optimizer:
    """Updates the parameters that require a gradient. Matrices of one shape go as one batch.

    Attributes:
        state: All that it remembers, by name. The tensors are only ever changed in place.
    """

    def __init__(self, model: HookedViT, recipe: Recipe) -> None:
        self.recipe, self.dtype = recipe, recipe.dtype(model.device)
        self.state: dict[str, Tensor] = {}
        self.matrices: dict[str, list[Tensor]] = defaultdict(list)
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        moments: dict[Tensor, dict[str, Tensor]] = {}
        for name, weight in model.named_parameters():
            if not weight.requires_grad or not weight.numel():
                continue
            if name.startswith("blocks.") and weight.ndim == 2:
                self.matrices["muon.{}x{}".format(*weight.shape)].append(weight)
                continue
            speedup = _BIAS_TABLE_SPEEDUP if ".relative_bias." in name else 1
            decay = recipe.weight_decay if name in ("patch_embed.weight", "head.weight") else 0.0
            groups[speedup * recipe.adamw_lr, decay].append(weight)
            moments[weight] = {
                "step": weight.new_zeros(()),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            self.state |= {f"adamw.{name}.{key}": value for key, value in moments[weight].items()}
        for key, weights in self.matrices.items():
            self.state[key] = weights[0].new_zeros(len(weights), *weights[0].shape)

        settings = [
            {"params": weights, "peak": peak, "weight_decay": decay}
            | {"lr": torch.zeros((), device=model.device)}
            for (peak, decay), weights in groups.items()
        ]
        self.adamw = torch.optim.AdamW(
            settings or [{"params": [], "peak": 0.0, "lr": torch.zeros((), device=model.device)}],
            betas=(0.9, 0.95),
            fused=True,
            capturable=model.device.type == "cuda",
        )
        self.adamw.state.update(moments)

    @torch.no_grad()
    def step(self, lr_factor: Float[Tensor, ""]) -> None:
        """Apply the gradients, at this share of the peak learning rates."""
        for group in self.adamw.param_groups:
            group["lr"].copy_(group["peak"] * lr_factor)
        self.adamw.step()

        lr = self.recipe.muon_lr * lr_factor
        for key, weights in self.matrices.items():
            grads = torch.stack(
                [w.new_zeros(w.shape) if w.grad is None else w.grad for w in weights]
            )
            momentum = self.state[key].lerp_(grads, 1 - _MOMENTUM)
            update = orthogonalize(grads.lerp_(momentum, _MOMENTUM), self.dtype)
            rows, columns = weights[0].shape
            update.mul_(lr * max(1, rows / columns) ** 0.5)
            torch._foreach_mul_(weights, 1 - lr * self.recipe.weight_decay)
            torch._foreach_sub_(weights, update.unbind())
