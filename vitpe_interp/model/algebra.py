"""A network's weights under TransformerLens's names, and what is worked out from them alone."""

import warnings
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.model.factored import FactoredMatrix, product_norms, shortened, unit
from vitpe_interp.model.folding import has_gain, reading
from vitpe_interp.model.network import Network
from vitpe_interp.model.pooling import LearnedPool
from vitpe_interp.model.weights import position_table, read_only, stacked
from vitpe_interp.precision import widened


class NoSuchWeight(NotApplicableError, AttributeError):
    """`hasattr` is False for such a weight."""


class WeightAlgebra(Network):
    """The weights as they are stored: without the norms' gains or LayerScale, unless `folded`."""

    W_Q = stacked("attn.W_Q", "head, d_model, d_head", after="ln1")
    W_K = stacked("attn.W_K", "head, d_model, d_head", after="ln1")
    W_V = stacked("attn.W_V", "head, d_model, d_head", after="ln1")
    W_O = stacked("attn.W_O", "head, d_head, d_model")
    W_in = stacked("mlp.W_in", "d_model, d_mlp", after="ln2")
    W_gate = stacked("mlp.W_gate", "d_model, d_mlp", after="ln2")
    W_out = stacked("mlp.W_out", "d_mlp, d_model")
    b_Q = stacked("attn.b_Q", "head, d_head")
    b_K = stacked("attn.b_K", "head, d_head")
    b_V = stacked("attn.b_V", "head, d_head")
    b_O = stacked("attn.b_O", "d_model")
    b_in = stacked("mlp.b_in", "d_mlp")
    b_gate = stacked("mlp.b_gate", "d_mlp")
    b_out = stacked("mlp.b_out", "d_model")
    W_pos = property(position_table)

    @property
    def W_E(self) -> Float[Tensor, "pixel d_model"]:
        """A view of the patch projection. A patch's pixels are in (channel, row, column) order."""
        return self.patch_embed.weight.T

    @property
    def b_E(self) -> Float[Tensor, " d_model"]:
        """The bias of the patch projection."""
        return self.patch_embed.bias

    @property
    def W_U(self) -> Float[Tensor, "width n_classes"]:
        """From the final norm's pooled output to the logits, through any projection. Read-only.

        A head that reads two vectors side by side has 2 × d_model rows.
        """
        head, projection = self._linear_head(), self.projection
        return read_only(
            lambda: (
                (head.weight.clone() if projection is None else head.weight @ projection.weight).T
            ),
            lacks_gain=has_gain(self.ln_final),
        )

    @property
    def b_U(self) -> Float[Tensor, " n_classes"]:
        """What is added to the product with `W_U`. Read-only."""
        head, projection = self._linear_head(), self.projection
        return read_only(lambda: head.bias.clone() if projection is None else head(projection.bias))

    @property
    def QK(self) -> FactoredMatrix:
        """`W_Q @ W_Kᵀ`, as (layer, head, d_model, d_model). It holds no rotation and no 1/√d."""
        self._warn_unless_folded("QK")
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        """`W_V @ W_O`, as (layer, head, d_model, d_model)."""
        self._warn_unless_folded("OV")
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def all_head_labels(self) -> list[str]:
        """`L0H0`, `L0H1`, ..."""
        layers, heads = range(self.cfg.n_layers), range(self.cfg.n_heads)
        return [f"L{layer}H{head}" for layer in layers for head in heads]

    @torch.no_grad()
    def all_composition_scores(
        self, mode: Literal["Q", "K", "V"] | str
    ) -> Float[Tensor, "layer head layer head"]:
        """How much each head's queries, keys or values read of what each earlier head writes.

        Norms and LayerScale are counted, whether or not the model is folded. Two random matrices
        score about 1/√d_model.

        Args:
            mode: `"Q"`, `"K"` or `"V"`.

        Returns:
            Shape (writing layer, head, reading layer, head). It is zero unless the writer is first.

        Example:
            ```python
            model.all_composition_scores("K")[:2, :, 2, 1]  # what the keys of head 2.1 read
            ```
        """
        require_choice("mode", mode, "QKV")
        circuits = [self._circuits(block) for block in self.blocks]
        readers = ({"Q": qk.T, "K": qk, "V": ov.T}[mode] for qk, ov in circuits)
        reads = torch.stack([unit(shortened(reader)) for reader in readers])
        scores = reads.new_zeros(2 * reads.shape[:2])
        for layer, (_, writer) in enumerate(circuits[:-1]):
            norms = product_norms(unit(shortened(writer)), reads[layer + 1 :].flatten(0, 1))
            scores[layer, :, layer + 1 :] = norms.unflatten(1, (-1, self.cfg.n_heads))
        return scores

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases that blocks have added to the stream, LayerScale included.

        Args:
            layer: Up to the stream that enters this block. `n_layers` and -1 are after the last.
            mlp_input: Up to that block's MLP instead.
            include_mlp_biases: With False, those of attention alone.
        """
        n_layers = self.cfg.n_layers
        end = n_layers if layer == -1 else layer
        if not 0 <= end <= n_layers - mlp_input:
            raise ValueError(f"layer runs from 0 to {n_layers - mlp_input} here, not {layer}.")
        writers = [(b.attn.out, b.attn.ln, b.attn_gain) for b in self.blocks[: end + mlp_input]]
        if include_mlp_biases:
            writers += [(b.mlp.down, b.mlp.ln, b.mlp_gain) for b in self.blocks[:end]]
        total = widened(self.prefix_tokens.new_zeros(self.cfg.d_model))
        for linear, norm, gain in writers:
            bias = linear.bias if norm is None else linear(norm.bias)
            total = total + (bias if gain is None else bias * gain)
        return total

    def tokens_to_residual_directions(self, tokens: Any) -> Float[Tensor, "*classes d_model"]:
        """The direction of the final stream that raises each of these classes' logits.

        The final norm's gain is counted, whether or not the model is folded.

        Args:
            tokens: Indices of classes. The argument keeps its name from TransformerLens.
        """
        if isinstance(tokens, str):
            require_choice("class", tokens, self.cfg.class_names or ())
            tokens = list(self.cfg.class_names or ()).index(tokens)
        if len(weight := self.W_U) != self.cfg.d_model:
            raise NoSuchWeight(
                f"With pooling={self.cfg.pooling!r}, a class has two directions. They are side by "
                "side in model.folded().W_U, and cache.logit_attrs uses both."
            )
        directions: Tensor = weight.T[tokens].clone()
        return directions if self.ln_final is None else reading(self.ln_final, directions)

    def _linear_head(self) -> Any:
        if self.head is None:
            raise NoSuchWeight("This model has no classification head, so it has no W_U.")
        if isinstance(self.pool, LearnedPool) or self.cfg.cosine_head:
            raise NoSuchWeight(
                "This model's logits are not linear in its stream, so it has no W_U. The last "
                "matrix is model.head.weight, and cache.logit_lens reads any stream out."
            )
        return self.head

    def _circuits(self, block: Any) -> tuple[FactoredMatrix, FactoredMatrix]:
        """QK and OV of a block's heads, from the stream to what any later norm keeps of it."""
        attn = block.attn
        q, k, v = (reading(block.ln1, weight.mT).mT for weight in (attn.W_Q, attn.W_K, attn.W_V))
        out = widened(attn.out.weight) if attn.ln is None else reading(attn.ln, attn.out.weight)
        out = block.ln1.centre(out.T if block.attn_gain is None else out.T * block.attn_gain)
        return FactoredMatrix(q, k.mT), FactoredMatrix(v, out.reshape(attn.W_O.shape))

    def _warn_unless_folded(self, name: str) -> None:
        if self.cfg.layer_scale or any(has_gain(block.ln1) for block in self.blocks):
            warnings.warn(
                f"model.{name} leaves out the gains of the norms and LayerScale, so it is not what "
                f"the heads do to the stream. Take model.folded().{name}.",
                stacklevel=3,
            )
