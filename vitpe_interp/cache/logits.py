"""The activation cache, and what its contents mean for the logits."""

from typing import Any, final

import torch
from fancy_einsum import einsum
from jaxtyping import Float, Int
from torch import Tensor, nn

from vitpe_interp.cache.qk import QKTerms
from vitpe_interp.cache.recorder import PosSlice
from vitpe_interp.cache.stacks import sliced, sums_to
from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.run import Run
from vitpe_interp.memory import require_memory
from vitpe_interp.model.linear import CosineHead, Linear
from vitpe_interp.model.pooling import Pool
from vitpe_interp.precision import widened

_LINEAR = (Pool, Linear, nn.Linear, CosineHead)  # the last, once its scale is frozen


@final
class ActivationCache(QKTerms):
    """What `run_with_cache` recorded. Every entry is a copy that shares nothing.

    Example:
        ```python
        cache["blocks.3.attn.hook_z"], cache["z", 3], cache["pattern", -1]
        cache["scale", 0, "ln1"], cache["pos_embed"], cache.as_grid("resid_pre", 0)

        parts, labels = cache.decompose_resid(return_labels=True)
        cache.logit_attrs(parts, logits.argmax(-1))  # component, batch
        ```
    """

    @torch.no_grad()
    def logit_attrs(
        self,
        residual_stack: Float[Tensor, "..."],
        tokens: Any,
        incorrect_tokens: Any = None,
        pos_slice: PosSlice = None,
        batch_slice: PosSlice = None,
        incl_bias: bool = False,
    ) -> Float[Tensor, "..."]:
        """Each component's direct contribution to a logit, as (component, batch).

        A component goes through the final LayerNorm with its cached scale and its gain, then the
        pooling and the head.

        Args:
            residual_stack: From `decompose_resid` or the like, without `apply_ln`.
            tokens: The class: an index or a name, or one for each image. The argument keeps its
                name from TransformerLens.
            incorrect_tokens: Attribute the difference from this class's logit.
            pos_slice: The one that the stack was made with. Only those tokens contribute.
            batch_slice: The images to keep.
            incl_bias: End with a row for the biases of the LayerNorm and the head, which belong
                to no component. The rows of a whole decomposition then sum to the logit.

        Raises:
            NotApplicableError: If the readout is not linear, as with attention pooling or a merger.
        """
        head, classes = self._head(), self._classes(tokens)
        self._require_linear_readout()
        weight, bias = widened(head.weight[classes]), _bias_of(head)[classes]
        if incorrect_tokens is not None:
            others = self._classes(incorrect_tokens)
            weight, bias = weight - head.weight[others], bias - _bias_of(head)[others]
        if isinstance(head, CosineHead):
            weight = weight / self._embedding_length()
        if (projection := self.model.projection) is not None:
            bias = bias + weight @ _bias_of(projection)
            weight = weight @ widened(projection.weight)
        weight = weight.unflatten(-1, (-1, self.model.cfg.d_model))  # by pooled vector
        if (norm := self.model.ln_final) is not None:
            self._require_plain_final_norm()
            bias, weight = bias + (weight * norm.bias).sum((-2, -1)), weight * norm.weight

        stack = self.apply_ln_to_stack(residual_stack, pos_slice=pos_slice)
        shares = self._pooling_shares(pos_slice).to(stack)
        if shares.ndim == 1:
            stack, shares = stack[..., None, :], shares[None]
        pooled = einsum("... token d_model, token vector -> ... vector d_model", stack, shares)
        attributions: Tensor = (pooled * weight.to(stack)).sum((-2, -1))
        if incl_bias:
            rows = attributions.reshape(-1, *bias.shape)
            attributions = torch.cat([rows, bias.to(stack)[None]])
        if batch_slice is not None and not self.has_batch_dim:
            raise ValueError("batch_slice needs a batch axis, and this cache's was removed.")
        return sliced(attributions, -1, batch_slice)

    @torch.no_grad()
    def logit_lens(
        self, classes: Any = None, *, per_patch: bool = False, return_labels: bool = False
    ) -> Any:
        """The logits if the model ended at each depth of `accumulated_resid`.

        The shape is (depth, batch, class), and the last depth is the model's output.

        Args:
            classes: Keep one class and drop the last axis: an index or a name, or one an image.
            per_patch: Read each patch as if every token were that patch, which gives (depth,
                batch, rows, columns, class).
        """
        model, _ = self.model, self._head()
        if self.tokens is not None:
            raise ValueError("The logit lens needs every token. Cache them without pos_slice.")
        chosen = None if classes is None else self._classes(classes).flatten()
        stack, labels = self.accumulated_resid(return_labels=True)
        streams = stack if self.has_batch_dim else stack[:, None]
        if per_patch and chosen is None:
            n_bytes = streams[..., 0].numel() * model.cfg.n_classes * 8
            require_memory(n_bytes, stack.device, "This logit lens", "Pass classes=.")
        depths = []
        for stream in streams:
            stream = stream.to(model.device)
            logits = (
                self._patch_logits(stream)
                if per_patch
                else model.unembed(stream, Run(stream, self.layout))
            )
            if chosen is not None:
                logits = logits[torch.arange(len(chosen), device=chosen.device), ..., chosen]
            depths.append(logits.to(stack.device))
        lens = torch.stack(depths) if self.has_batch_dim else torch.cat(depths)
        return (lens, labels) if return_labels else lens

    def _patch_logits(
        self, stream: Float[Tensor, "batch token d_model"]
    ) -> Float[Tensor, "batch rows columns n_classes"]:
        """The readout of each patch, as a stream of the fewest tokens, all of them that patch."""
        alone = stream[:, self.layout.patches].flatten(0, 1)[:, None]
        smallest = self.layout.on((self.model.cfg.merge_size, self.model.cfg.merge_size))
        alone = alone.expand(-1, smallest.n_tokens, -1)
        logits = self.model.unembed(alone, Run(alone, smallest))
        return logits.reshape(len(stream), *self.grid, -1)

    def _head(self) -> Linear:
        if self.model.head is None:
            raise NotApplicableError("This model has no classification head, so it has no logits.")
        return self.model.head

    def _classes(self, given: Any) -> Int[Tensor, "*batch"]:
        """A class's index for each image."""
        cfg, shape = self.model.cfg, self.permutation.shape[:-1]
        if isinstance(given, str | list | tuple):
            listed = [given] if isinstance(given, str) else given
            given = [self._index_of(each) if isinstance(each, str) else each for each in listed]
        index = torch.as_tensor(given, device=self.model.device)
        is_whole = not index.is_floating_point() and index.dtype != torch.bool
        if not is_whole or index.shape not in ((), (1,), shape):
            raise ValueError(
                f"Give one class, or one for each of the {shape.numel()} images, as whole numbers "
                f"or names. Got {index.dtype} of shape {tuple(index.shape)}."
            )
        if index.min() < 0 or index.max() >= cfg.n_classes:
            raise ValueError(f"Classes run from 0 to {cfg.n_classes - 1}; got {index.tolist()}.")
        return index.long().squeeze().expand(shape)

    def _index_of(self, name: str) -> int:
        if (names := self.model.cfg.class_names) is None:
            raise ValueError(f"This model's classes have no names. Give an index, not {name!r}.")
        require_choice("class", name, names)
        if names.count(name) > 1:
            raise ValueError(f"Several classes are called {name!r}. Give an index.")
        return names.index(name)

    def _pooling_shares(self, pos_slice: PosSlice) -> Float[Tensor, "*token vector"]:
        """The weight of each token of a stack in each of the vectors that the head reads."""
        every = self.model.pool(torch.eye(self.layout.n_tokens)[..., None])
        shares = sliced(every[self._kept()], 0, pos_slice)
        if not shares.any() or (pos_slice is None and not shares.sum().isclose(every.sum())):
            raise ValueError(
                f"pos_slice left out tokens that the head reads: its pooling is "
                f"{self.model.cfg.pooling!r}, and the class token, if any, is token 0."
            )
        return shares

    def _embedding_length(self) -> Float[Tensor, "*batch 1"]:
        """What a `CosineHead` divides by. Like a norm's scale, it is frozen at this run's."""
        if self.tokens is not None:
            raise ValueError("This head's scale needs every token. Cache them without pos_slice.")
        stream = self.batched(("resid_post", -1)).to(self.model.device)
        length: Tensor = widened(self.model.embedding(stream)).norm(dim=-1, keepdim=True)
        return length if self.has_batch_dim else length[0]

    def _require_linear_readout(self) -> None:
        for name in ("pool", "projection", "head"):
            part = getattr(self.model, name)
            if part is not None and (type(part) not in _LINEAR or part._forward_hooks):
                raise NotApplicableError(
                    f"Attribution needs a readout that is known to be linear, and model.{name} is "
                    f"a {type(part).__name__}, or is hooked. The logit lens and sweeps take any."
                )

    def _require_plain_final_norm(self) -> None:
        """An edit after the scale would change the logits and leave the attributions alone."""
        norm, out = self.model.ln_final, self.tensors.get("ln_final.hook_out")
        stream = self.tensors.get(self.points.one(("resid_post", -1)))
        if norm is None or out is None or stream is None:
            return
        if self.model.cfg.pool_before_norm:
            if self.tokens is not None:
                return
            stream = self.model.pool(stream)[..., None, :]
        scaled = widened(stream) / self["ln_final.hook_scale"]
        gain, bias = norm.weight.to(scaled), norm.bias.to(scaled)
        if not sums_to(out, [scaled * gain, (norm.centre(scaled) - scaled) * gain, bias]):
            raise ValueError("ln_final was edited in this run, so the stream does not explain it.")


def _bias_of(layer: Any) -> Float[Tensor, " d_out"]:
    return widened(layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias)
