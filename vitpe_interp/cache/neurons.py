"""Stacks that go down to single neurons, with TransformerLens's names and arguments."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.cache.recorder import PosSlice, kept_tokens
from vitpe_interp.cache.stacks import Stacks, require_sum, sliced
from vitpe_interp.memory import require_memory
from vitpe_interp.model.folding import reading
from vitpe_interp.precision import widened

_Projection = Tensor | None  # (d_model,) or (d_model, output)
_Reader = Callable[[Tensor], Tensor]  # a linear map of the last axis


class NeuronStacks(Stacks):
    """The part of `ActivationCache` that splits the MLPs' outputs among their neurons.

    A stack of neurons is large. `project_output_onto` takes a direction of the stream, or a matrix
    of them as (d_model, output), and applies it before the stack is made.
    """

    @torch.no_grad()
    def get_neuron_results(
        self,
        layer: int,
        neuron_slice: PosSlice = None,
        pos_slice: PosSlice = None,
        project_output_onto: _Projection = None,
    ) -> Tensor:
        """What each neuron of block `layer` added to the stream, LayerScale included.

        Args:
            neuron_slice: The neurons to keep. A single index drops their axis.

        Returns:
            Shape (batch, token, neuron, d_model).
        """
        width = self._width(project_output_onto)
        sizes, directions, _ = self._neurons(layer, pos_slice)
        directions = _reader(project_output_onto)(directions)
        sizes = sliced(sizes, -1, neuron_slice)
        directions = sliced(directions, 0, neuron_slice)
        _require_room(sizes.numel() * width, sizes)
        is_flat = project_output_onto is not None and project_output_onto.ndim == 1
        return (sizes if is_flat else sizes[..., None]) * directions

    @torch.no_grad()
    def stack_neuron_results(
        self,
        layer: int | None = -1,
        pos_slice: PosSlice = None,
        neuron_slice: PosSlice = None,
        return_labels: bool = False,
        incl_remainder: bool = False,
        apply_ln: bool = False,
        project_output_onto: _Projection = None,
        mlp_input: bool = False,
    ) -> Any:
        """What each neuron before `layer` added to the stream: `L0N0`, `L0N1`, ...

        Args:
            neuron_slice: The neurons to keep in each block.
            incl_remainder: End with `remainder`: the stream less all the neurons.

        Returns:
            Shape (neuron, batch, token, d_model).

        Raises:
            ValueError: If a cached `mlp_out` was edited, so that its neurons do not sum to it,
                unless `incl_remainder` is given.
        """
        end = self._end(layer, mlp_input)
        if not (end or incl_remainder):
            raise ValueError("No block comes before layer 0, so there is nothing to stack.")
        every = slice(None) if neuron_slice is None else neuron_slice
        chosen = kept_tokens(every, self.model.cfg.d_mlp)
        neurons = {
            block: self._neurons(block, pos_slice, checked=not incl_remainder)[:2]
            for block in range(end)
        }
        neurons = {
            b: (sliced(x, -1, chosen), sliced(w, 0, chosen)) for b, (x, w) in neurons.items()
        }
        after = {}
        if incl_remainder:
            stream = widened(sliced(self._stream(end, mlp_input), -2, pos_slice))
            after["remainder"] = stream - sum(x @ w for x, w in neurons.values())
        where = (end, mlp_input, pos_slice) if apply_ln else None
        stack = self._expanded(
            [], list(neurons.values()), [*after.values()], where, project_output_onto
        )
        labels = [f"L{block}N{neuron}" for block in neurons for neuron in chosen.tolist()]
        return (stack, [*labels, *after]) if return_labels else stack

    @torch.no_grad()
    def get_full_resid_decomposition(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        expand_neurons: bool = True,
        apply_ln: bool = False,
        pos_slice: PosSlice = None,
        return_labels: bool = False,
        project_output_onto: _Projection = None,
        incl_remainder: bool = False,
    ) -> Any:
        """The stream as the sum of every head, every neuron, `embed`, `pos_embed` and `bias`.

        `bias` holds the output biases of the blocks, and that of `ln_pre`. What a scheme writes to
        the stream, such as `0_pos_out`, comes before `embed`.

        Args:
            expand_neurons: With False, each MLP is one part: `0_mlp_out`, ...
            incl_remainder: End with `remainder`: the stream less all the other parts.

        Returns:
            Shape (component, batch, token, d_model).

        Raises:
            ValueError: If the run was edited, so that the parts do not sum to the stream, unless
                `incl_remainder` is given.
        """
        end = self._end(layer, mlp_input)
        stream = sliced(self._stream(end, mlp_input), -2, pos_slice)
        kinds = ("pos_out",) if expand_neurons else ("mlp_out", "pos_out")
        after = self._writes(end, False, kinds) | self._embeddings()
        after = {label: sliced(part, -2, pos_slice) for label, part in after.items()}
        bias = after.pop("ln_pre_bias", torch.zeros_like(after["embed"]))
        heads, neurons = dict[str, Tensor](), list[tuple[Tensor, Tensor]]()
        for block in range(end + mlp_input):
            *results, own = self._heads_and_bias(block, pos_slice)
            heads |= {f"L{block}H{head}": result for head, result in enumerate(results)}
            bias = bias + own
        for block in range(end if expand_neurons else 0):
            sizes, directions, own = self._neurons(block, pos_slice)
            neurons.append((sizes, directions))
            bias = bias + own
        after["bias"] = bias
        parts = [*heads.values(), *(x @ w for x, w in neurons), *after.values()]
        if incl_remainder:
            after["remainder"] = widened(stream) - sum(parts)
        else:
            require_sum(stream.to(self._coarsest()), parts, "The stream, or a part of it,")
        where = (end, mlp_input, pos_slice) if apply_ln else None
        stack = self._expanded(
            [*heads.values()], neurons, [*after.values()], where, project_output_onto
        )
        labels = [f"L{b}N{n}" for b in range(len(neurons)) for n in range(self.model.cfg.d_mlp)]
        return (stack, [*heads, *labels, *after]) if return_labels else stack

    def _neurons(
        self, layer: int, pos_slice: PosSlice, checked: bool = False
    ) -> tuple[Tensor, Float[Tensor, "d_mlp d_model"], Float[Tensor, " d_model"]]:
        """An MLP's output as `sizes @ directions + bias`, with any norm's scale frozen."""
        post = self["post", layer]
        block: Any = self.model.blocks[layer]
        sizes = widened(sliced(post, -2, pos_slice))
        directions, bias = block.mlp.W_out.to(sizes), block.mlp.b_out.to(sizes)
        if (norm := block.mlp.ln) is not None:
            sizes = sizes / sliced(self["mlp.ln.hook_scale", layer], -2, pos_slice)
            bias = bias + norm.bias.to(sizes) @ directions
            directions = reading(norm, directions.T).T
        if (gain := block.mlp_gain) is not None:
            directions, bias = directions * gain.to(sizes), bias * gain.to(sizes)
        if checked and (written := self.points.one(("mlp_out", layer))) in self.tensors:
            total = sliced(self[written], -2, pos_slice).to(post.dtype)
            require_sum(total, [sizes @ directions, bias], written)
        return sizes, directions, bias

    def _expanded(
        self,
        before: list[Tensor],
        neurons: list[tuple[Tensor, Tensor]],
        after: list[Tensor],
        norm_at: tuple[int, bool, PosSlice] | None,
        projection: _Projection,
    ) -> Tensor:
        """A stack of whole parts and of neurons, each read through a norm and a projection."""
        like = neurons[0][0] if neurons else after[0]
        n_parts = len(before) + sum(len(w) for _, w in neurons) + len(after)
        width = self._width(projection)
        _require_room(n_parts * like[..., 0].numel() * width, like)
        centre: _Reader = torch.positive
        scale = like.new_ones(1)
        if norm_at is not None and (found := self._frozen_norm(*norm_at))[0] is not None:
            centre, scale = found[0].centre, found[1].to(like.device)
        if norm_at is not None and projection is not None:  # refuse it if it needs the norm's gain
            self._marked(like.new_zeros(len(projection)), *norm_at[:2]) @ projection.to(like)
        read = _reader(None if projection is None else projection.reshape(len(projection), -1))
        stack = like.new_empty(n_parts, *like.shape[:-1], width)
        blocks = stack[len(before) : n_parts - len(after)].tensor_split(max(1, len(neurons)))
        for block, (sizes, directions) in zip(blocks, neurons, strict=False):
            torch.mul(
                (sizes / scale)[..., None], read(centre(directions)), out=block.movedim(0, -2)
            )
        for row, part in (*enumerate(before), *enumerate(after, n_parts - len(after))):
            stack[row] = read(centre(part)) / scale
        if projection is None:
            return stack if norm_at is None else self._marked(stack, *norm_at[:2])
        return stack[..., 0] if projection.ndim == 1 else stack

    def _width(self, projection: _Projection) -> int:
        d_model = self.model.cfg.d_model
        if projection is not None and (projection.shape[:1] != (d_model,) or projection.ndim > 2):
            raise ValueError(
                f"project_output_onto has shape ({d_model},) or ({d_model}, outputs), not "
                f"{tuple(projection.shape)}."
            )
        return d_model if projection is None else projection[0].numel()

    def _coarsest(self) -> torch.dtype:
        """The precision of the blocks' products, which on the fast path is not the stream's."""
        dtypes = {tensor.dtype for tensor in self.tensors.values()}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _reader(projection: _Projection) -> _Reader:
    return torch.positive if projection is None else lambda x: x @ projection.to(x)


def _require_room(n_values: int, like: Tensor) -> None:
    advice = "Pass pos_slice, project_output_onto, or fewer neurons."
    require_memory(n_values * like.element_size(), like.device, "This stack", advice)
