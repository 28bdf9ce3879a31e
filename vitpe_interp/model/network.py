"""The Vision Transformer itself: its weights, and one pass through them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.names import Names
from vitpe_interp.hooks.run import Run
from vitpe_interp.hooks.scopes import Scopes
from vitpe_interp.hooks.table import NO_HOOKS, HookTable
from vitpe_interp.memory import require_memory
from vitpe_interp.model.block import Block
from vitpe_interp.model.buffers import keep_freed_memory
from vitpe_interp.model.chunks import count_chunks
from vitpe_interp.model.layers import LayerNorm, Linear
from vitpe_interp.model.matmul import weights_packed_once
from vitpe_interp.model.points import gain_points, hook_points
from vitpe_interp.model.position.encoding import AXIS_GAIN, PositionEncoding
from vitpe_interp.model.position.scheme import Positions, Stream

Pixels = Float[Tensor, "batch 3 height width"]

_AFTER_ATTENTION = (
    "attn.hook_result",
    "hook_attn_out",
    "hook_resid_mid",
    "ln2.",
    "mlp.",
    "hook_mlp_out",
    "hook_pos_out",
    "hook_resid_post",
)


@cache
def _compiled_block() -> Callable[..., Tensor]:
    # Each model, scheme and shape compiles anew, and torch's own limit is 8 for all of them.
    roomy = torch._dynamo.config.patch(recompile_limit=256)
    compiled: Callable[..., Tensor] = roomy(torch.compile(Block.forward))
    return compiled


class Network(nn.Module):
    """The base of `HookedViT`: all that it computes, and none of how a call is spelled.

    Attributes:
        cfg: The architecture.
        hook_dict: This model's hook points by name, in firing order.
        compile_blocks: Whether blocks with no hook inside them run compiled.
    """

    def __init__(self, cfg: HookedViTConfig, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        n_bytes = 4 * cfg.n_layers * cfg.d_model * (4 * cfg.d_model + 2 * cfg.d_mlp)
        require_memory(n_bytes, torch.get_default_device(), "This model", "Make it smaller.")
        self.cfg = cfg
        self.patch_embed = Linear(3 * cfg.patch_size**2, cfg.d_model)
        self.prefix_tokens = nn.Parameter(torch.empty(cfg.n_prefix, cfg.d_model))
        # Schemes draw their tables, and loading must not move the caller's generator.
        with torch.random.fork_rng(devices=[], enabled=weights is not None):
            self.position = PositionEncoding(cfg)
        self.ln_pre = LayerNorm(cfg) if cfg.ln_pre else None
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.n_layers))
        self.ln_final = LayerNorm(cfg) if cfg.ln_final else None
        d_pooled = cfg.d_model * (2 if cfg.pooling in ("class_and_mean", "distilled") else 1)
        self.head = Linear(d_pooled, cfg.n_classes) if cfg.n_classes else None
        self.projection = Linear(d_pooled, cfg.d_projection) if cfg.d_projection else None

        self.hook_dict = hook_points(cfg, self.position)
        self.gain_points = gain_points(cfg)
        self.names = Names(self.hook_dict, cfg.n_layers)
        self.scopes = Scopes()
        self.compile_blocks = False
        keep_freed_memory()

        if weights is not None:
            self._load(weights)
            return
        nn.init.trunc_normal_(self.prefix_tokens, std=0.02)
        for module in self.modules():
            if isinstance(module, Linear):
                # The patch projection keeps its input's scale, so that content is not drowned out.
                std = module.weight.shape[1] ** -0.5 if module is self.patch_embed else 0.02
                nn.init.trunc_normal_(module.weight, std=std)

    def _load(self, weights: Mapping[str, Tensor]) -> None:
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"The weights do not fit the config. {error}") from error

    @property
    def device(self) -> torch.device:
        return self.prefix_tokens.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the residual stream."""
        return self.prefix_tokens.dtype

    def propagate(
        self,
        run: Run,
        hooks: HookTable = NO_HOOKS,
        start: int | None = None,
        stop: int | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """From pixels, or the stream entering block `start`, to the output or to block `stop`."""
        x = run.given.to(self.dtype)
        if start is None:
            x = hooks("hook_input", x)
            run.grid = self.cfg.grid_of(x.shape[2], x.shape[3])
        at = self.position.locate(run, hooks)
        if start is None:
            x = self._embed(x, at, hooks)
            x = F.dropout(x, dropout) if dropout else x
        for layer in range(start or 0, self.cfg.n_layers if stop is None else stop):
            local = hooks.within(f"blocks.{layer}")
            prefix_only = stop is None and self._patches_end_at(layer, hooks)
            x = self._block(layer, local("hook_resid_pre", x), at, local, dropout, prefix_only)
            x = local("hook_resid_post", x)
        return x if stop is not None else self.unembed(x, hooks.within("ln_final"))

    def _embed(self, pixels: Pixels, at: Positions, hooks: HookTable) -> Stream:
        size = self.cfg.patch_size
        patches = einops.rearrange(
            pixels, "b c (row h) (col w) -> b (row col) (c h w)", h=size, w=size
        )
        content = self.position.clear_held(self.patch_embed(patches).to(self.dtype))
        prefix = self.position.clear_held(self.prefix_tokens).expand(len(pixels), -1, -1)
        content = hooks("hook_embed", torch.cat([prefix, hooks("hook_patch_embed", content)], 1))
        table = self.position.embed(at, hooks).to(content)
        stream = content + hooks.shared("hook_pos_embed", table, len(pixels))
        return stream if self.ln_pre is None else self.ln_pre(stream, hooks.within("ln_pre"))

    def _block(
        self,
        layer: int,
        stream: Stream,
        at: Positions,
        hooks: HookTable,
        dropout: float,
        prefix_only: bool,
    ) -> Tensor:
        block = self.blocks[layer]
        position = self.position.in_layer(replace(at, layer=layer), hooks)
        inside = hooks.without("hook_resid_pre", "hook_resid_post", AXIS_GAIN)
        arguments = (position, inside, dropout, prefix_only)
        run_block: Callable[..., Tensor] = Block.forward
        if at.moved or torch.compiler.is_compiling():
            return run_block(block, stream, *arguments)
        if self.compile_blocks and not inside.chains:
            run_block = _compiled_block()
        n_chunks = count_chunks(self.cfg, stream, position, inside)
        if n_chunks == 1:
            return run_block(block, stream, *arguments)
        with weights_packed_once():
            parts = [run_block(block, x, *arguments) for x in stream.tensor_split(n_chunks)]
        return torch.cat(parts)

    def _patches_end_at(self, layer: int, hooks: HookTable) -> bool:
        """Whether nothing reads the patch tokens after this layer's attention."""
        if layer < self.cfg.n_layers - 1 or self.cfg.pooling not in ("class", "distilled"):
            return False
        readers = ("ln_final.", *(f"blocks.{layer}.{name}" for name in _AFTER_ATTENTION))
        return not self.position.providers("stream", layer) and not any(
            name.startswith(readers) for name in hooks.chains
        )

    def pool(self, stream: Float[Tensor, "*batch token d_model"]) -> Float[Tensor, "*batch _"]:
        """What the head reads from the tokens."""
        pooling = self.cfg.pooling
        if pooling in ("class", "distilled"):
            return stream[..., : 1 if pooling == "class" else 2, :].flatten(-2)
        mean = stream[..., self.cfg.n_prefix :, :].mean(-2)
        return mean if pooling == "mean" else torch.cat([stream[..., 0, :], mean], -1)

    def unembed(self, stream: Stream, hooks: HookTable = NO_HOOKS) -> Float[Tensor, "batch _"]:
        """The final LayerNorm, pooling and head, applied to any stream."""
        if self.ln_final is None:
            features = self.pool(stream)
        elif self.cfg.pool_before_norm:
            features = self.ln_final(self.pool(stream)[:, None], hooks)[:, 0]
        else:
            features = self.pool(self.ln_final(stream, hooks))
        readout = self.head or self.projection
        return features.clone() if readout is None else readout(features)

    def _stacked(self, path: str) -> Tensor:
        owner, name = path.split(".")
        return torch.stack([getattr(getattr(block, owner), name) for block in self.blocks])

    @property
    def W_Q(self) -> Float[Tensor, "layer head d_model d_head"]:
        """A stacked copy, like the other `W_` stacks. `blocks[i].attn.W_Q` is a view."""
        return self._stacked("attn.W_Q")

    @property
    def W_K(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn.W_K")

    @property
    def W_V(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn.W_V")

    @property
    def W_O(self) -> Float[Tensor, "layer head d_head d_model"]:
        """As stored: LayerScale (`blocks[i].attn_gain`) is not folded in."""
        return self._stacked("attn.W_O")

    @property
    def W_in(self) -> Float[Tensor, "layer d_model d_mlp"]:
        return self._stacked("mlp.W_in")

    @property
    def W_out(self) -> Float[Tensor, "layer d_mlp d_model"]:
        """As stored: LayerScale (`blocks[i].mlp_gain`) is not folded in."""
        return self._stacked("mlp.W_out")

    @property
    def W_pos(self) -> Float[Tensor, "token d_model"]:
        """The additive position at `cfg.stored_grid`, prefix rows first.

        It is the parameter itself where one learned table holds all of it, and computed otherwise.
        """
        return self.position.stored_table(self.device)
