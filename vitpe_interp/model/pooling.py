"""From the tokens to the one vector that the head reads."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.config import HookedViTConfig


class Pool(nn.Module):
    """The class token, the mean patch, both, or the class and distillation tokens, side by side."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.kind, self.n_prefix = cfg.pooling, cfg.n_prefix
        self.reads_patches = cfg.pooling in ("mean", "class_and_mean")
        self.width = cfg.d_model * (2 if cfg.pooling in ("class_and_mean", "distilled") else 1)

    def forward(self, stream: Float[Tensor, "*batch token d_model"]) -> Float[Tensor, "*batch _"]:
        parts = [] if self.kind == "mean" else [stream[..., 0, :]]
        if self.kind == "distilled":
            parts.append(stream[..., 1, :])
        if self.reads_patches:
            parts.append(stream[..., self.n_prefix :, :].mean(-2))
        return torch.cat(parts, -1)
