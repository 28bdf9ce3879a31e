"""The Vision Transformer itself: its parts, and one pass through them."""

from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import UNHOOKED, Run
from vitpe_interp.model.block import Block
from vitpe_interp.model.linear import CosineHead, Linear
from vitpe_interp.model.norm import NORMS
from vitpe_interp.model.pooling import LearnedPool, new_pool
from vitpe_interp.model.position.encoding import LayerPosition, PositionEncoding
from vitpe_interp.model.position.scheme import Positions, Stream

Pixels = Float[Tensor, "batch 3 height width"]


class Network(nn.Module):
    """All that `HookedViT` computes. Any of its modules can be replaced by assignment."""

    def __init__(self, cfg: HookedViTConfig, block: type[Block] = Block) -> None:
        super().__init__()
        self.cfg, norm = cfg, NORMS[cfg.norm]
        stream = partial(HookPoint, "batch token d_model", d_model=cfg.d_model)
        self.hook_input = HookPoint("batch channel height width", channel=3)
        self.hook_positions = HookPoint("batch patch coordinate", signal="positions", coordinate=2)
        self.patch_embed = Linear(3 * cfg.patch_size**2, cfg.d_model)
        self.ln_patch = norm(cfg, "patch", private=True) if cfg.ln_patch else None
        self.hook_patch_embed = HookPoint("batch patch d_model", d_model=cfg.d_model)
        self.prefix_tokens = nn.Parameter(torch.zeros(cfg.n_prefix, cfg.d_model))
        self.position = PositionEncoding(cfg)
        self.hook_embed, self.hook_pos_embed = stream(), stream()
        self.ln_pre = norm(cfg) if cfg.ln_pre else None
        self.embedded = stream(private=True)  # where passes that differ in block 0 part ways

        self.blocks: Any = nn.ModuleList(block(cfg) for _ in range(cfg.n_layers))

        token_axis = "pooled" if cfg.pool_before_norm else "token"
        self.ln_final = norm(cfg, token_axis) if cfg.ln_final else None
        self.pool = new_pool(cfg)
        self.projection = Linear(self.pool.width, cfg.d_projection) if cfg.d_projection else None
        d_features = cfg.d_projection or self.pool.width
        head = CosineHead if cfg.cosine_head else Linear
        self.head = head(d_features, cfg.n_classes) if cfg.n_classes else None

    def propagate(self, run: Run) -> Tensor:
        """From pixels or block `run.start`, to the output or block `run.stop`."""
        x = (run.given if run.stream is None else run.stream).to(self.prefix_tokens.dtype)
        if run.start is None:
            x = self.hook_input(x, run)
            run.layout = run.layout.on(self.cfg.grid_of(x.shape[2], x.shape[3]))
        at = self.position.locate(run, self.hook_positions)
        x = self._embed(x, at, run) if run.start is None else x
        for layer, block in list(enumerate(self.blocks))[run.start : run.stop]:
            position = self.position.in_layer(layer, at, block.axis_gain(at.gain, run))
            x = self._run_block(block, block.hook_resid_pre(x, run), position, run)
            x = block.hook_resid_post(x, run)
        return self.unembed(x, run) if run.stop is None else x

    def _embed(self, pixels: Pixels, at: Positions, run: Run) -> Stream:
        size = self.cfg.patch_size
        patches = einops.rearrange(pixels, "b c (y h) (x w) -> b (y x) (c h w)", h=size, w=size)
        content = self.patch_embed(patches).to(pixels.dtype)
        content = self.position.clear_held(self.ln_patch(content) if self.ln_patch else content)
        prefix = self.position.clear_held(self.prefix_tokens).expand(len(pixels), -1, -1)
        content = self.hook_embed(torch.cat([prefix, self.hook_patch_embed(content, run)], 1), run)
        x = content + self.hook_pos_embed(self.position(at, run).to(content), run)
        x = x if self.ln_pre is None else self.ln_pre(x, run)
        return self.embedded(F.dropout(x, run.dropout), run)

    def _run_block(self, block: Block, x: Stream, position: LayerPosition, run: Run) -> Tensor:
        out: Tensor = block(x, position, run)
        return out

    def unembed(self, stream: Stream, run: Run = UNHOOKED) -> Float[Tensor, "batch _"]:
        """The readout of any (batch, token, d_model) stream: norm, pool, projection and head."""
        features = self.embedding(stream, run)
        return features if self.head is None else self.head(features)

    def embedding(self, stream: Stream, run: Run = UNHOOKED) -> Float[Tensor, "batch _"]:
        """What the head reads of a (batch, token, d_model) stream, as (batch, width)."""
        pool = partial(self.pool, run=run) if isinstance(self.pool, LearnedPool) else self.pool
        if self.ln_final is None:
            features: Tensor = pool(stream)
        elif self.cfg.pool_before_norm:
            features = self.ln_final(pool(stream)[:, None], run)[:, 0]
        else:
            features = pool(self.ln_final(stream, run))
        return features if self.projection is None else self.projection(features)
