"""`HookedViT`: the ways of loading, running and hooking a Vision Transformer."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Never, Self, Unpack

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.cache.logits import ActivationCache
from vitpe_interp.cache.recorder import Device, PosSlice, Recorder, kept_tokens
from vitpe_interp.config import HookedViTConfig, Size
from vitpe_interp.devices import can_compile
from vitpe_interp.distributed import local_device
from vitpe_interp.errors import require_choice
from vitpe_interp.habits import advice
from vitpe_interp.hooks.intervention import Composed, Interventions, flatten
from vitpe_interp.hooks.names import Filter
from vitpe_interp.hooks.point import HookFn
from vitpe_interp.hooks.scopes import Scope, pairs
from vitpe_interp.model.call import Call, CallOptions, HookList, resolve
from vitpe_interp.model.folding import folded
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.inputs import start_run
from vitpe_interp.model.linear import Linear
from vitpe_interp.model.network import Pixels
from vitpe_interp.model.rebuilding import require_as_configured
from vitpe_interp.model.streams import unmarked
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
        revision: str | None = None,
        subfolder: str = "",
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        preprocessing: Any = None,
        device: Device = None,
        dtype: torch.dtype | str | None = None,
        fast: bool = False,
        **unknown: Never,
    ) -> Self:
        """Load a hub id, a name in timm, a folder, or a model that ships with the package.

        Args:
            name: Such as `"facebook/dinov2-small"`, `"vit_tiny_patch16_224"`, `"runs/rope/"` or
                `"cifar10-rope"`.
            revision: A branch, tag or commit on the hub. By default, the latest of `main`.
            subfolder: Where the checkpoint is, inside the repository or folder.
            cache_dir: The hub cache, if not the usual one.
            token: For a private or gated model. By default, that of `hf auth login`.
            local_files_only: Use the hub cache alone, with no network call.
            preprocessing: A `Preprocessing` or an image processor of transformers, in place of
                the checkpoint's own.
            device: The CPU by default.
            dtype: A dtype, its name, or `"auto"` for the stored one. fp32 by default.
            fast: Take the fast path; see `accelerated`.
            unknown: Any other keyword is an error.

        Returns:
            The model, in evaluation mode. `cfg.provenance` has its `source` and hub `commit`.
        """
        from vitpe_interp.checkpoints.load import float_dtype, read_checkpoint

        for keyword in unknown:
            raise TypeError(f"Unknown keyword {keyword!r}.{advice('keyword', keyword)}")
        cfg, weights = read_checkpoint(
            name,
            revision=revision,
            subfolder=subfolder,
            preprocessing=preprocessing,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
        )
        model = cls._loaded(cfg, weights, local_device(device), float_dtype(dtype, weights))
        return model.accelerated() if fast else model

    @classmethod
    def from_model(cls, module: nn.Module, *, preprocessing: Any = None) -> Self:
        """Copy a live model of timm, transformers, torchvision or open_clip.

        Args:
            module: The model, bare or inside `torch.compile`, `DataParallel`,
                `DistributedDataParallel` or a moving average of torch or timm.
            preprocessing: A `Preprocessing`, an image processor of transformers, or torchvision's
                weights. By default, timm's `pretrained_cfg`, or the processor at `name_or_path`.

        Returns:
            A copy in evaluation mode, on the module's device and in its precision.
        """
        from vitpe_interp.checkpoints.live import unwrapped
        from vitpe_interp.checkpoints.load import read_module

        module = unwrapped(module)
        weight = next(module.parameters(), torch.empty(0))
        return cls._loaded(*read_module(module, preprocessing), weight.device, weight.dtype)

    @classmethod
    @torch.inference_mode(False)  # weights made in it could never be differentiated
    def _loaded(
        cls,
        cfg: HookedViTConfig,
        weights: dict[str, Tensor],
        device: Device,
        dtype: torch.dtype | None,
    ) -> Self:
        model = cls(cfg, weights).to(device=device, dtype=dtype)
        if dtype == torch.float64:  # the model was built in fp32, which rounded them
            model.load_state_dict(weights)
        return model.eval()

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the config and weights for `from_pretrained`.

        Args:
            folder: Created if need be. An earlier save in it is replaced.

        Raises:
            ValueError: If hooks or interventions are in force, or a module is your own, since code
                cannot be saved.
        """
        from vitpe_interp.checkpoints.native import write_checkpoint

        if in_force := " + ".join(filter(None, map(repr, self.scopes.active()))):
            raise ValueError(
                f"save_pretrained cannot keep hooks or interventions, so the saved model would "
                f"run without {in_force}. Save outside the `with` block, and after "
                "reset_hooks(including_permanent=True)."
            )
        require_as_configured(self, "save_pretrained keeps")
        write_checkpoint(folder, self.cfg, self.state_dict())

    @torch.inference_mode(False)
    def with_classes(
        self,
        classes: Sequence[str] | None = None,
        *,
        templates: str | Sequence[str] = "a photo of a {}.",
        text_model: Any = None,
        tokenizer: Any = None,
    ) -> Self:
        """A copy of a CLIP or SigLIP image tower whose logits are its text tower's, zero-shot.

        Args:
            classes: Their names, in words. By default, ImageNet's 1,000.
            templates: Prompts with `{}` where the name goes. A class gets the mean of its prompts.
            text_model: The whole model in transformers, or its name. By default, the checkpoint
                that `from_pretrained` read.
            tokenizer: By default, that of `text_model`'s checkpoint.

        Returns:
            A model that gives (batch, class). It is saved and loaded without the text tower.

        Example:
            ```python
            siglip = vi.HookedViT.from_pretrained("google/siglip-base-patch16-224")
            vi.measure(siglip.with_classes(["cat", "dog"]), "pets/", vi.Accuracy())
            ```
        """
        from vitpe_interp.model.zero_shot import with_text_head

        return with_text_head(self, classes, templates, text_model, tokenizer)

    @torch.inference_mode(False)
    def folded(self, final_norm: bool = True) -> Self:
        """A copy whose norms only centre and divide, and that has no LayerScale.

        Their gains and biases are moved into the weights, so its output and stream are the same.

        Args:
            final_norm: Also fold the final norm into the linear map after it, if there is one.
                That copy has no `patch_features`.

        Example:
            ```python
            folded = model.folded()
            parts = folded.run_with_cache(x)[1].decompose_resid(2, apply_ln=True)
            q = parts.sum(0) @ folded.W_Q[2, 1] + folded.b_Q[2, 1]
            ```
        """
        return folded(self, final_norm)

    @torch.inference_mode(False)
    def accelerated(self) -> Self:
        """A copy on the fast path: the blocks' matrices in half precision.

        The stream, the norms and statistics stay in fp32. With Triton, a GPU compiles the blocks.
        """
        model = copy.deepcopy(self)
        on_gpu = self.device.type == "cuda"
        for module in model.blocks.modules():
            if isinstance(module, Linear):
                module.to(torch.float16 if on_gpu else torch.bfloat16)
        model.compile_blocks = can_compile(self.device)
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
        if self.cfg.final_norm_folded:
            raise ValueError("Patch features need the final norm: use folded(final_norm=False).")
        if call.run.stop is not None:
            raise ValueError("patch_features reads the last block, so it takes no stop_at_layer.")
        call.read({call.points.one(("resid_post", -1)): lambda stream, _: found.append(stream)})
        stream = found.pop()
        if self.ln_final is not None and not self.cfg.pool_before_norm:
            stream = self.ln_final(stream, call.run)
        features: Tensor = unmarked(stream)[:, call.run.layout.patches].unflatten(1, call.run.grid)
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
                name. By default every point but `hook_result`, `hook_mlp_in` and the inputs of
                single heads, such as `hook_q_input`.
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
        names = call.select(
            self._default_filter(call.points) if names_filter is None else names_filter
        )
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

    def add_perma_hook(
        self, name: Filter, hook: HookFn, dir: Literal["fwd", "bwd"] = "fwd"
    ) -> None:
        """`add_hook` with `is_permanent=True`."""
        self.add_hook(name, hook, dir, is_permanent=True)

    def reset_hooks(self, including_permanent: bool = False) -> None:
        """Remove what `add_hook` added, and clear every `hook.ctx`. Open `with` blocks stay."""
        kept = [scope for scope in self.scopes.added if scope.is_permanent]
        self.scopes.added = [] if including_permanent else kept
        self.clear_contexts()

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


def require_model(model: object) -> None:
    if not isinstance(model, HookedViT):
        raise TypeError(
            f"Expected a HookedViT, not a {type(model).__name__}. See HookedViT.from_pretrained "
            "and HookedViT.from_model."
        )


def _call(model: Hookable, x: Any, options: CallOptions, dropout: float) -> Tensor:
    call = Call(model, x, options)
    call.run.dropout = dropout
    return call.execute(is_analysis=False)
