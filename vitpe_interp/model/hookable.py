"""The network with what calls need of it: its weights set, its points collected, its scopes."""

import contextvars
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.habits import no_attribute
from vitpe_interp.hooks.names import Points, declared_in, indices
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.hooks.run import Run
from vitpe_interp.hooks.scopes import Scopes
from vitpe_interp.memory import keep_freed_memory, require_memory
from vitpe_interp.model.algebra import WeightAlgebra
from vitpe_interp.model.block import Block
from vitpe_interp.model.kernels.blocks import run_block
from vitpe_interp.model.linear import Linear, draws_weights
from vitpe_interp.model.masks import visible_keys
from vitpe_interp.model.position.encoding import LayerPosition
from vitpe_interp.model.position.scheme import Stream
from vitpe_interp.token_layout import TokenLayout

_UNSTEADY = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)  # while training


class Hookable(WeightAlgebra):
    """The base of `HookedViT` that calls and caches know.

    Attributes:
        cfg: The architecture.
        compile_blocks: Whether blocks with no hook inside them run compiled.
    """

    _also_cached: frozenset[str] = frozenset()

    def __init__(
        self,
        cfg: HookedViTConfig,
        weights: Mapping[str, Tensor] | None = None,
        *,
        block: type[Block] = Block,
    ) -> None:
        n_bytes = 4 * cfg.n_layers * cfg.d_model * (4 * cfg.d_model + 2 * cfg.d_mlp)
        require_memory(n_bytes, torch.get_default_device(), "This model", "Make it smaller.")
        undrawn = contextvars.copy_context()
        undrawn.run(draws_weights.set, False)
        # Schemes draw their tables, and loading must not move the caller's generator.
        with torch.random.fork_rng(devices=[], enabled=weights is not None):
            undrawn.run(super().__init__, cfg, block)
        self.scopes, self.compile_blocks = Scopes(), False
        self._collected: tuple[list[Any], Points] | None = None
        keep_freed_memory()
        if weights is None:
            self._draw_weights()
            return
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"The weights do not fit the config. {error}") from error

    def _draw_weights(self) -> None:
        nn.init.trunc_normal_(self.prefix_tokens, std=0.02)
        # The patch projection keeps its input's scale, so that content is not drowned out.
        self.patch_embed.draw(self.patch_embed.weight.shape[1] ** -0.5)
        for module in self.modules():
            if isinstance(module, Linear) and module is not self.patch_embed:
                module.draw()

    @property
    def device(self) -> torch.device:
        return self.prefix_tokens.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the residual stream."""
        return self.prefix_tokens.dtype

    @property
    def hook_dict(self) -> dict[str, HookPoint]:
        """The hook points by name, in the order of declaration: for built-in modules, of firing."""
        return self.points.public

    def hook_points(self) -> list[HookPoint]:
        """The values of `hook_dict`."""
        return list(self.hook_dict.values())

    def clear_contexts(self) -> None:
        """Empty every `hook.ctx`."""
        for point in self.hook_points():
            point.ctx.clear()

    def set_use_attn_result(self, use: bool) -> None:
        """Whether a cache with no filter holds `hook_result`. Named, it works either way."""
        self._cache_too(use, "hook_result")

    def set_use_split_qkv_input(self, use: bool) -> None:
        """Likewise for `hook_q_input`, `hook_k_input` and `hook_v_input`."""
        self._cache_too(use, "hook_q_input", "hook_k_input", "hook_v_input")

    def set_use_hook_mlp_in(self, use: bool) -> None:
        """Likewise for `hook_mlp_in`."""
        self._cache_too(use, "hook_mlp_in")

    def _cache_too(self, use: bool, *points: str) -> None:
        self._also_cached = self._also_cached | {*points} if use else self._also_cached - {*points}

    def _default_filter(self, points: Points) -> Callable[[str], bool]:
        left_out = {
            n for n, p in points.public.items() if p.on_request or n.endswith("hook_result")
        }
        left_out = {name for name in left_out if name.rpartition(".")[2] not in self._also_cached}
        return (points.public.keys() - left_out).__contains__

    @property
    def points(self) -> Points:
        """The points that the modules declare now, and those that open interventions add."""
        added = {name: p for scope in self.scopes.active() for name, p in scope.points.items()}
        return self.own_points.including(added) if added else self.own_points

    @property
    def own_points(self) -> Points:
        """Those that the modules declare, collected again if one was replaced or lent out."""
        modules, earlier = self._parts(), self._collected
        if (
            earlier
            and earlier[0] == modules
            and all(p.name == n for n, p in earlier[1].all.items())
        ):
            return earlier[1]
        if len(self.blocks) != self.cfg.n_layers:
            raise ValueError(f"cfg has {self.cfg.n_layers} layers, not {len(self.blocks)}.")
        has = self.position.has
        own = [p for p in declared_in(self) if p.signal is None or has(p.signal, p.block)]
        self._collected = modules, Points(own, self.cfg.n_layers)
        return self._collected[1]

    def _parts(self) -> list[Any]:
        modules: list[Any] = [*self._modules.values()]
        for module in modules:  # which grows, and is several times faster than `self.modules()`
            modules += () if module is None else module._modules.values()
        return modules

    def require_analysable(self) -> None:
        """Raise if an analysis would not see what `model.eval()(x)` computes."""
        if self._forward_hooks or self._forward_pre_hooks:
            raise ValueError(
                "A PyTorch hook on the model itself fires only in model(x). Hook one of its "
                "modules, such as model.head, or the point 'hook_input'."
            )
        if unsteady := [m for m in self._parts() if isinstance(m, _UNSTEADY) and m.training]:
            kind = type(unsteady[0]).__name__
            raise ValueError(f"The model has a {kind} in training mode. Call model.eval() first.")

    def attention_mask(
        self, layer: int, layout: TokenLayout | None = None
    ) -> Bool[Tensor, "query key"] | None:
        """Which keys each query of a block may read, under `cfg.causal` and `cfg.window`.

        Args:
            layer: The block. Negative ones count from the end.
            layout: The tokens of a pass, such as `cache.layout`. By default, the native ones.

        Returns:
            True where the key is read, as (query, key) over all tokens, on the model's device.
            None if the block has no mask.
        """
        (layer,) = indices("layer", layer, self.cfg.n_layers)
        return visible_keys(self.cfg, layer, (layout or self.cfg.layout).grid, self.device)

    def _run_block(self, block: Block, x: Stream, position: LayerPosition, run: Run) -> Tensor:
        return run_block(self, block, x, position, run, self.compile_blocks)

    if not TYPE_CHECKING:  # to which every name would then exist

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                pass
            if isinstance(own := getattr(type(self), name, None), property):
                return own.fget(self)  # again, for its own error, which Python has dropped
            raise no_attribute("model", name)
