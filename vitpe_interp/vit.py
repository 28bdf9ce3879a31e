"""`HookedViT`: the ways of loading, running and hooking a Vision Transformer."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self, Unpack

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.cache.logits import ActivationCache
from vitpe_interp.cache.recorder import Device, PosSlice, Recorder, kept_tokens
from vitpe_interp.config import Size
from vitpe_interp.distributed import local_device
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.intervention import Composed, Interventions, flatten
from vitpe_interp.hooks.names import Filter
from vitpe_interp.hooks.point import HookFn
from vitpe_interp.hooks.scopes import Scope, pairs
from vitpe_interp.model.call import Call, CallOptions, HookList, resolve
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.inputs import start_run
from vitpe_interp.model.linear import Linear
from vitpe_interp.model.network import Pixels
from vitpe_interp.storage import StrPath


class HookedViT(Hookable):
    """A Vision Transformer with a name for every activation.

    Example:
        ```python
        model = vi.HookedViT.from_pretrained("google/vit-base-patch16-224")
        x = model.preprocess(vi.load_images("photos/")[:8])
        logits, cache = model.run_with_cache(x, interventions=vi.PermuteTokens())
        ```

    Args:
        cfg: The architecture.
        weights: A state dict. Without one, weights are drawn from torch's global generator.
        block: The class of its blocks: `Block`, or a subclass of your own.
    """

    @classmethod
    def from_pretrained(
        cls,
        name: StrPath,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        fast: bool = False,
    ) -> Self:
        """Load a hub id, a folder, or a model that ships with the package.

        Args:
            name: Such as `"facebook/dinov2-small"`, `"runs/rope/"` or `"cifar10-rope"`.
            device: The CPU by default.
            dtype: fp32 by default, whatever the checkpoint stores.
            fast: Take the fast path; see `accelerated`.
        """
        from vitpe_interp.checkpoints.load import read_checkpoint

        model = cls(*read_checkpoint(name)).to(device=local_device(device), dtype=dtype).eval()
        return model.accelerated() if fast else model

    @classmethod
    def from_model(cls, module: nn.Module) -> Self:
        """A copy of a live timm or transformers model, on its device and in its precision."""
        from vitpe_interp.checkpoints.load import read_module

        weight = next(module.parameters(), torch.empty(0))
        return cls(*read_module(module)).to(weight.device, weight.dtype).eval()

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the config and weights for `from_pretrained`. Hooks are not saved."""
        from vitpe_interp.checkpoints.native import write_checkpoint

        write_checkpoint(folder, self.cfg, self.state_dict())

    def accelerated(self) -> Self:
        """A copy on the fast path: the blocks' matrices in half precision, compiled on a GPU.

        The stream, the LayerNorms and all statistics stay in fp32.
        """
        model = copy.deepcopy(self)
        on_gpu = self.device.type == "cuda"
        for module in model.blocks.modules():
            if isinstance(module, Linear):
                module.to(torch.float16 if on_gpu else torch.bfloat16)
        model.compile_blocks = on_gpu
        return model

    def preprocess(self, images: Any, size: Size | None = None) -> Pixels:
        """This checkpoint's own resize, crop and normalisation.

        Args:
            images: Anything that `load_images` takes.
            size: Keep the whole picture, stretched to this (height, width) or square, with no crop.

        Returns:
            Normalised pixels on the model's device, as (batch, 3, height, width).
        """
        from vitpe_interp.data.preprocess import preprocess

        return preprocess(images, self.cfg.transform_to(size)).to(self.device)

    def forward(self, x: Any, **options: Unpack[CallOptions]) -> Tensor:
        """Run the model. Only this call applies dropout in training mode; no analysis does.

        Args:
            x: Normalised pixels, as (batch, 3, height, width) of any size that the patch divides.
            options: See `CallOptions`.

        Returns:
            Logits as (batch, class), or pooled features if the model has no head. With
            `stop_at_layer`, the stream as (batch, token, d_model).
        """
        dropout = self.cfg.dropout if self.training else 0.0
        if torch.compiler.is_compiling() and not (options or self.scopes.added or self.scopes.open):
            run = start_run(self, x, {})
            run.dropout = dropout
            return self.propagate(run)
        hooked = torch.compiler.disable(_call) if torch.compiler.is_compiling() else _call
        return hooked(self, x, options, dropout)

    def patch_features(
        self, x: Any, **options: Unpack[CallOptions]
    ) -> Float[Tensor, "batch rows columns d_model"]:
        """The patch tokens after the final norm; or after the last block, if pooling comes first.

        Args:
            x: Normalised pixels, as (batch, 3, height, width).
            options: See `CallOptions`.

        Returns:
            Shape (batch, rows, columns, d_model).
        """
        call, found = Call(self, x, options), []
        has_norm = self.ln_final is not None and not self.cfg.pool_before_norm
        point = call.points.one("ln_final.hook_out" if has_norm else ("resid_post", -1))
        call.read({point: lambda stream, hook: found.append(stream)})
        features: Tensor = found.pop()[:, call.run.layout.patches].unflatten(1, call.run.grid)
        return features.contiguous()

    def run_with_hooks(
        self,
        x: Any,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        **options: Unpack[CallOptions],
    ) -> Tensor:
        """Run with hooks that last for this call alone.

        Args:
            x: Normalised pixels.
            fwd_hooks: Pairs of a filter (a name, a list, or a function of the name) and
                `fn(tensor, hook)`, which may edit the tensor in place or return a new one.
            bwd_hooks: The same for gradients. They fire when you call `backward` on the output.
            options: See `CallOptions`.

        Returns:
            What `model(x)` returns.
        """
        bwd_hooks = tuple(bwd_hooks)
        if bwd_hooks and not torch.is_grad_enabled():
            raise ValueError("Backward hooks cannot fire, since gradients are turned off.")
        return Call(self, x, options, fwd_hooks, bwd_hooks).execute()

    def run_with_cache(
        self,
        x: Any,
        names_filter: Filter | None = None,
        *,
        pos_slice: PosSlice = None,
        device: Device = None,
        remove_batch_dim: bool = False,
        incl_bwd: bool | Callable[[Tensor], Float[Tensor, "..."]] = False,
        fwd_hooks: HookList = (),
        **options: Unpack[CallOptions],
    ) -> tuple[Tensor, ActivationCache]:
        """Run and record activations. Neither result keeps an autograd graph.

        Args:
            x: Normalised pixels.
            names_filter: A name, a short name such as `"resid_pre"`, a list, or a function of the
                name. By default every point but `hook_result`.
            pos_slice: The tokens to keep: an index, a list, a slice or (start, stop). In scores
                and patterns it selects queries.
            device: Where the cache lives. By default, with the model.
            remove_batch_dim: Drop the batch axis of a single image from the cache.
            incl_bwd: Also record gradients, as `name + "_grad"`: with True, of each image's top
                logit; with a function, of the sum of what it makes of the output.
            fwd_hooks: As in `run_with_hooks`. The cache sees their edits.
            options: See `CallOptions`.

        Returns:
            What `model(x)` returns, and the cache. `cache.axes(name)` tells an entry's shape.
        """
        call = Call(self, x, options, fwd_hooks)
        if incl_bwd and torch.is_inference_mode_enabled():
            raise ValueError("incl_bwd needs gradients, which torch.inference_mode rules out.")
        if incl_bwd is True and (self.head is None or call.run.stop is not None):
            raise ValueError("This call has no logits. Pass a function of its output as incl_bwd.")
        names = call.select(_all_but_results if names_filter is None else names_filter)
        recorder = Recorder(call, names, pos_slice, device, gradients=bool(incl_bwd))
        with torch.set_grad_enabled(bool(incl_bwd)):
            out = call.execute()
            if incl_bwd:
                score = incl_bwd(out) if callable(incl_bwd) else out.max(-1).values
                recorder.record_gradients(score.sum())
        layout, origins = call.run.layout, call.run.origins.to(device, copy=True)
        edited = frozenset(edit.name for edit in call.edits)
        cache = ActivationCache(recorder.tensors, self, call.points, layout, origins, edited)
        if pos_slice is not None:
            cache.tokens = kept_tokens(pos_slice, layout.n_tokens)
        return out.detach(), cache.remove_batch_dim() if remove_batch_dim else cache

    @contextmanager
    def hooks(self, fwd_hooks: HookList = (), bwd_hooks: HookList = ()) -> Iterator[Self]:
        """Apply hooks to every call that this thread makes inside the `with` block.

        Args:
            fwd_hooks: As in `run_with_hooks`.
            bwd_hooks: Likewise.
        """
        with self.scopes.enter(self._scope(fwd_hooks, bwd_hooks)):
            yield self

    @contextmanager
    def intervene(self, *interventions: Interventions) -> Iterator[Self]:
        """Apply `interventions` to every call that this thread makes inside the `with` block."""
        parts = flatten(interventions)
        resolve(self, parts)
        with self.scopes.enter(Scope(parts, points=Composed(parts).points(self))):
            yield self

    def add_hook(
        self,
        name: Filter,
        hook: HookFn,
        dir: Literal["fwd", "bwd"] = "fwd",
        is_permanent: bool = False,
    ) -> None:
        """Apply a hook to every call, in any thread, until `reset_hooks`.

        Args:
            name: A name, a list of them, or a function of the name.
            hook: `fn(tensor, hook)`, as in `run_with_hooks`.
            dir: `"bwd"` for a hook on the gradient.
            is_permanent: Keep it until `reset_hooks(including_permanent=True)`.
        """
        require_choice("direction", dir, ("fwd", "bwd"))
        pair = [(name, hook)]
        lists = (pair, []) if dir == "fwd" else ([], pair)
        self.scopes.added.append(self._scope(*lists, is_permanent))

    def reset_hooks(self, including_permanent: bool = False) -> None:
        """Remove what `add_hook` added, and clear every `hook.ctx`. Open `with` blocks stay."""
        kept = [scope for scope in self.scopes.added if scope.is_permanent]
        self.scopes.added = [] if including_permanent else kept
        for point in self.hook_dict.values():
            point.ctx.clear()

    def _scope(self, fwd_hooks: HookList, bwd_hooks: HookList, is_permanent: bool = False) -> Scope:
        scope = Scope((), pairs(fwd_hooks), pairs(bwd_hooks), is_permanent)
        for names_filter, _ in scope.fwd_hooks + scope.bwd_hooks:
            self.points.select(names_filter)  # a mistake shows now, not at the next call
        return scope

    def __repr__(self) -> str:
        cfg = self.cfg
        millions = sum(parameter.numel() for parameter in self.parameters()) / 1e6
        output = f"{cfg.n_classes} classes" if cfg.n_classes else "no head"
        return (
            f"HookedViT({'+'.join(cfg.schemes) or 'no'} position, {cfg.n_layers} layers, "
            f"{cfg.n_heads} heads, width {cfg.d_model}, {cfg.grid[0]}×{cfg.grid[1]} grid, "
            f"{output}, {millions:.3g}M parameters)"
        )


def _call(model: Hookable, x: Any, options: CallOptions, dropout: float) -> Tensor:
    call = Call(model, x, options)
    call.run.dropout = dropout
    return call.execute()


def _all_but_results(name: str) -> bool:
    return not name.endswith("hook_result")
