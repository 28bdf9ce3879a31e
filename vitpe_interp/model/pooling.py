"""From the tokens to the one vector that the head reads."""

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.model.kernels.attention import mix, score, softmax
from vitpe_interp.model.linear import Linear
from vitpe_interp.model.mlp import ACTIVATIONS
from vitpe_interp.model.norm import NORMS
from vitpe_interp.model.position.scheme import Stream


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


class LearnedPool(nn.Module):
    """A pooling with weights, which is not linear. It has hook points, so it takes the run."""

    reads_patches = True
    width: int


class AttentionPool(LearnedPool):
    """One learned query reads every token. Then an MLP, if there is one, adds to the result."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.width, self.n_heads = cfg.d_model, cfg.n_pool_heads or cfg.n_heads
        self.activation, hidden = cfg.activation, cfg.d_pool_mlp
        self.query = nn.Parameter(torch.zeros(cfg.d_model))
        self.kv, self.out = Linear(cfg.d_model, 2 * cfg.d_model), Linear(cfg.d_model, cfg.d_model)
        # Not `hook_pattern`, which filters for the blocks' patterns would catch.
        self.hook_weights = HookPoint("batch head token", head=self.n_heads)
        if hidden:
            self.ln = NORMS[cfg.norm](cfg, "pooled")
            self.up, self.down = Linear(cfg.d_model, hidden), Linear(hidden, cfg.d_model)

    def forward(self, stream: Stream, run: Run = UNHOOKED) -> Float[Tensor, "batch d_model"]:
        k, v = self.kv(stream).unflatten(-1, (2, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        q = self.query.to(k).view(self.n_heads, 1, -1).expand(len(k), -1, -1, -1)
        weights = self.hook_weights(softmax(score(q, k, None), v.dtype)[:, :, 0], run)
        x: Tensor = self.out(mix(weights[:, :, None], v).flatten(1)[:, None]).to(stream.dtype)
        if hasattr(self, "ln"):
            x = x + self.down(ACTIVATIONS[self.activation](self.up(self.ln(x, run))))
        return x[:, 0]


class Merger(LearnedPool):
    """An MLP makes one token of each square of patches, for a language model. Then their mean."""

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__()
        self.cfg, self.width, n_merged = cfg, cfg.d_merged or cfg.d_model, cfg.merge_size**2
        self.up = Linear(n_merged * cfg.d_model, n_merged * cfg.d_model)
        self.down = Linear(n_merged * cfg.d_model, self.width)
        self.hook_merged = HookPoint(
            "batch merged d_merged", patches_per_merged=n_merged, d_merged=self.width
        )

    def forward(self, stream: Stream, run: Run = UNHOOKED) -> Float[Tensor, "batch d_merged"]:
        patches, side = stream[:, self.cfg.n_prefix :], self.cfg.merge_size
        # A stream that was handed out knows its grid, if it could be taken for the native one.
        rows, columns = getattr(stream, "grid", self.cfg.grid) if run is UNHOOKED else run.grid
        if rows * columns != patches.shape[1] or rows % side or columns % side:
            raise ValueError(
                f"Cannot merge {patches.shape[1]} patches on a {rows}×{columns} grid in squares of "
                f"{side}×{side}. Off the native size, read a stream out with "
                f"model(stream, start_at_layer={self.cfg.n_layers}, grid=(rows, columns))."
            )
        pattern = "batch (y h x w) d -> batch (y x) (h w d)"
        squares = einops.rearrange(patches, pattern, y=rows // side, h=side, w=side)
        return self.hook_merged(self.down(F.gelu(self.up(squares))), run).mean(1)


def new_pool(cfg: HookedViTConfig) -> Pool | LearnedPool:
    if cfg.pooling == "merger":
        return Merger(cfg)
    return AttentionPool(cfg) if cfg.pooling == "attention" else Pool(cfg)
