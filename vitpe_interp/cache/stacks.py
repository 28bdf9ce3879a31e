"""Stacks of what is in the residual stream, with TransformerLens's names and arguments."""

from collections.abc import Iterable
from numbers import Integral
from operator import attrgetter
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.cache.entries import CacheEntries
from vitpe_interp.cache.recorder import PosSlice, kept_tokens
from vitpe_interp.errors import require_choice
from vitpe_interp.model.folding import final_reader, has_gain
from vitpe_interp.model.weights import before_gain
from vitpe_interp.precision import widened

_Parts = dict[str, Tensor]  # by label; each has the shape of the stream

_ROUNDING = 1e-5  # of a sum in fp32, relative to the size of its terms


def sliced(tensor: Tensor, axis: int, chosen: PosSlice) -> Tensor:
    """Part of an axis. A single index drops the axis, as in TransformerLens."""
    if chosen is None:
        return tensor
    part = tensor.index_select(axis, kept_tokens(chosen, tensor.shape[axis]).to(tensor.device))
    is_single = isinstance(chosen, Integral) or getattr(chosen, "ndim", None) == 0
    return part.squeeze(axis) if is_single else part


def sums_to(total: Tensor, parts: Iterable[Tensor], rounding: float = _ROUNDING) -> bool:
    """Whether `parts` add up to `total` at every token, to the rounding of its precision."""
    terms = [widened(part) for part in parts]
    error = (widened(total) - sum(terms)).norm(dim=-1)
    rounding = max(rounding, 4 * torch.finfo(total.dtype).eps)
    return bool((error <= rounding * sum(term.norm(dim=-1) for term in terms)).all())


class Stacks(CacheEntries):
    """The part of `ActivationCache` that takes the stream apart.

    In every method, `layer` names the stream that enters that block, and None or -1 the stream
    after the last. With `mlp_input`, it is the stream that enters that block's MLP. `pos_slice`
    picks among the cached tokens, and a single index drops their axis. A stack has its components
    on the first axis; with `return_labels`, a label for each comes with it.
    """

    def accumulated_resid(
        self,
        layer: int | None = None,
        incl_mid: bool = False,
        apply_ln: bool = False,
        pos_slice: PosSlice = None,
        mlp_input: bool = False,
        return_labels: bool = False,
    ) -> Any:
        """The stream at each depth up to `layer`: `0_pre`, `1_pre`, ..., `final_post`.

        Args:
            incl_mid: Also the stream after each attention, as `0_mid`, ...
            apply_ln: Pass the stack through `apply_ln_to_stack`. `logit_lens` gives each depth a
                scale of its own instead.
        """
        end, parts = self._end(layer, mlp_input), _Parts()
        for block in range(min(end + 1, self.model.cfg.n_layers)):
            parts[f"{block}_pre"] = self["resid_pre", block]
            if incl_mid if block < end else mlp_input:
                parts[f"{block}_mid"] = self["resid_mid", block]
        if end == self.model.cfg.n_layers:
            parts["final_post"] = self["resid_post", -1]
        return self._stacked(parts, end, mlp_input, apply_ln, pos_slice, return_labels)

    @torch.no_grad()
    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: Literal["all", "mlp", "attn"] | str = "all",
        apply_ln: bool = False,
        pos_slice: PosSlice = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
        incl_remainder: bool = False,
    ) -> Any:
        """What was added to the stream: `embed`, `pos_embed`, `0_attn_out`, `0_mlp_out`, ...

        A scheme that writes to the stream adds `0_pos_out` and so on. In a model with `ln_pre`,
        content and position are taken through it, and its bias is the part `ln_pre_bias`.

        Args:
            mode: Keep only the `"attn"` or the `"mlp"` outputs of the blocks.
            incl_embeds: Keep the parts that come before the blocks.
            incl_remainder: End with `remainder`: the stream less all the other parts.

        Raises:
            ValueError: If the stream was edited, so that the parts do not sum to it, unless
                `incl_remainder` is given.
        """
        require_choice("mode", mode, ("all", "mlp", "attn"))
        end = self._end(layer, mlp_input)
        parts = self._embeddings() if incl_embeds else {}
        kinds = ("attn_out", "mlp_out", "pos_out") if mode == "all" else (f"{mode}_out",)
        parts |= self._writes(end, mlp_input, kinds)
        if incl_remainder:
            parts["remainder"] = widened(self._stream(end, mlp_input)) - sum(parts.values())
        elif incl_embeds and mode == "all":
            require_sum(self._stream(end, mlp_input), parts.values(), "The stream")
        return self._stacked(parts, end, mlp_input, apply_ln, pos_slice, return_labels)

    @torch.no_grad()
    def stack_head_results(
        self,
        layer: int | None = -1,
        return_labels: bool = False,
        incl_remainder: bool = False,
        pos_slice: PosSlice = None,
        apply_ln: bool = False,
    ) -> Any:
        """What each head before `layer` added to the stream, LayerScale included: `L0H0`, ...

        They are computed from `z`, so `hook_result` need not be cached. Attention's output bias
        belongs to no head.

        Args:
            incl_remainder: End with `remainder`: the stream less all the heads.

        Raises:
            ValueError: If a cached `attn_out` was edited, so that its heads do not sum to it,
                unless `incl_remainder` is given.
        """
        end, parts = self._end(layer), _Parts()
        for block in range(end):
            *heads, bias = self._heads_and_bias(block, pos_slice)
            written = self.points.one(("attn_out", block))
            if written in self.tensors and not incl_remainder:
                total = sliced(self[written], -2, pos_slice).to(self["z", block].dtype)
                require_sum(total, [*heads, bias], written)
            parts |= {f"L{block}H{head}": result for head, result in enumerate(heads)}
        if incl_remainder:
            stream = widened(sliced(self._stream(end), -2, pos_slice))
            parts["remainder"] = stream - sum(parts.values())
        stack, labels = self._stacked(parts, end, False, False, None, True)
        stack = self.apply_ln_to_stack(stack, end, pos_slice=pos_slice) if apply_ln else stack
        return (stack, labels) if return_labels else stack

    @torch.no_grad()
    def compute_head_results(self) -> None:
        """Add `hook_result` to the cache, in every block whose `z` it holds."""
        for layer, block in enumerate(self.model.blocks):
            z, result = (f"blocks.{layer}.attn.hook_{name}" for name in ("z", "result"))
            if result in self.edited and result not in self.tensors:
                raise ValueError(f"{result} was edited in this run. Name it in names_filter.")
            if z in self.tensors and result not in self.tensors:
                self.tensors[result] = block.attn.head_results(self.tensors[z])

    def stack_activation(
        self, activation_name: str, layer: int | None = -1, sublayer_type: str | None = None
    ) -> Float[Tensor, "layer ..."]:
        """One activation of every block before `layer`, such as `"pattern"`.

        Args:
            sublayer_type: Whose activation, where the name is ambiguous: `"ln1"` or `"ln2"`.
        """
        if not (end := self._end(layer)):
            raise ValueError("No block comes before layer 0, so there is nothing to stack.")
        return torch.stack([self[activation_name, block, sublayer_type] for block in range(end)])

    def apply_ln_to_stack(
        self,
        residual_stack: Float[Tensor, "..."],
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: PosSlice = None,
        batch_slice: PosSlice = None,
    ) -> Float[Tensor, "..."]:
        """Centre each component as the norm at `layer` does, and divide by the scale that it had.

        The parts of a stream then sum to that norm's `hook_normalized`, before gain and bias.
        To multiply them by `W_Q` or the like, take the cache and the weights from `model.folded()`.
        A model with no final norm leaves the stack as it is.

        Args:
            pos_slice: The one that the stack was made with.
            batch_slice: The images to keep.
        """
        end = self._end(layer, mlp_input)
        norm, scale = self._frozen_norm(end, mlp_input, pos_slice)
        scale = scale.to(residual_stack.device)
        expected = (*scale.shape[:-1], self.model.cfg.d_model)
        if residual_stack.shape[-len(expected) :] != expected:
            raise ValueError(
                f"Expected a stack that ends in shape {expected}, got "
                f"{tuple(residual_stack.shape)}. Pass the pos_slice that it was made with."
            )
        if batch_slice is not None and not self.has_batch_dim:
            raise ValueError("batch_slice needs a batch axis, and this cache's was removed.")
        stack = widened(residual_stack)
        stack = stack if norm is None else norm.centre(stack) / scale
        return self._marked(sliced(stack, -len(expected), batch_slice), end, mlp_input)

    def _marked(self, stack: Tensor, end: int, mlp_input: bool) -> Tensor:
        """A scaled stack, which refuses the weights after a norm whose gain it lacks."""
        if end == self.model.cfg.n_layers:
            norm, readers = self.model.ln_final, [final_reader(self.model)]
        elif mlp_input:
            mlp = self.model.blocks[end].mlp
            norm, readers = self.model.blocks[end].ln2, [mlp.up, mlp.linear]
        else:
            norm, readers = self.model.blocks[end].ln1, [self.model.blocks[end].attn.qkv]
        weights = (weight for reader in filter(None, readers) for weight in reader.parameters())
        return before_gain(stack, weights) if has_gain(norm) else stack

    def _frozen_norm(self, end: int, mlp_input: bool, pos_slice: PosSlice) -> tuple[Any, Tensor]:
        """The norm that reads the stream at `end`, if there is one, and each token's scale."""
        scale = torch.ones(*self.permutation.shape[:-1], len(self._kept()), 1)
        is_final = end == self.model.cfg.n_layers
        owner = "ln_final" if is_final else f"blocks.{end}.ln{1 + mlp_input}"
        if (norm := attrgetter(owner)(self.model)) is not None:
            scale = self[f"{owner}.hook_scale"].expand_as(scale)  # a pooled stream has only one
        return norm, sliced(scale, -2, pos_slice)

    def _kept(self) -> Tensor:
        """The tokens that the cache holds."""
        return torch.arange(self.layout.n_tokens) if self.tokens is None else self.tokens

    def _end(self, layer: int | None, mlp_input: bool = False) -> int:
        n_layers = self.model.cfg.n_layers
        end = n_layers if layer is None or layer == -1 else layer
        if not 0 <= end <= n_layers:
            raise ValueError(f"layer runs from 0 to {n_layers} (or -1, the same), not {layer}.")
        if mlp_input and end == n_layers:
            raise ValueError(f"mlp_input needs a block's number as layer: 0 to {n_layers - 1}.")
        return end

    def _stream(self, end: int, mlp_input: bool = False) -> Tensor:
        if end == self.model.cfg.n_layers:
            return self["resid_post", -1]
        return self["resid_mid" if mlp_input else "resid_pre", end]

    def _embeddings(self) -> _Parts:
        parts = {name: widened(self[name]) for name in ("embed", "pos_embed")}
        if (norm := self.model.ln_pre) is None:
            return parts
        content = parts["embed"]
        factor = norm.weight.to(content) / self["ln_pre.hook_scale"]
        parts = {name: norm.centre(x) * factor for name, x in parts.items()}
        return {**parts, "ln_pre_bias": norm.bias.to(content).expand_as(content)}

    def _writes(self, end: int, mlp_input: bool, kinds: Iterable[str]) -> _Parts:
        wanted = [(block, kind) for block in range(end) for kind in kinds]
        if mlp_input and "attn_out" in kinds:
            wanted.append((end, "attn_out"))
        return {
            f"{block}_{kind}": widened(self[kind, block])
            for block, kind in wanted
            if f"blocks.{block}.hook_{kind}" in self.points.public
        }

    def _heads_and_bias(self, layer: int, pos_slice: PosSlice) -> list[Tensor]:
        block: Any = self.model.blocks[layer]
        if (name := f"blocks.{layer}.attn.hook_result") in self.tensors:  # it may have been edited
            results = widened(sliced(self[name], -3, pos_slice))
        else:
            results = block.attn.head_results(widened(sliced(self["z", layer], -3, pos_slice)))
        bias = block.attn.out.bias.to(results)
        if (norm := block.attn.ln) is not None:
            bias = bias + block.attn.out.weight.to(results) @ norm.bias.to(results)
        parts = [*results.unbind(-2), bias]
        return parts if block.attn_gain is None else [x * block.attn_gain.to(x) for x in parts]

    def _stacked(
        self,
        parts: _Parts,
        end: int,
        mlp_input: bool,
        apply_ln: bool,
        pos_slice: PosSlice,
        return_labels: bool,
    ) -> Any:
        if not parts:
            raise ValueError(f"Nothing of that kind comes before layer {end}: the stack is empty.")
        stack = torch.stack([sliced(part, -2, pos_slice) for part in parts.values()])
        if apply_ln:
            stack = self.apply_ln_to_stack(stack, end, mlp_input, pos_slice)
        return (stack, list(parts)) if return_labels else stack


def require_sum(total: Tensor, parts: Iterable[Tensor], what: str) -> None:
    if not sums_to(total, parts):
        raise ValueError(
            f"{what} was edited in this run, so its parts do not sum to it. "
            "Pass incl_remainder=True to get the difference as one more part."
        )
