"""A head's attention scores, as a sum over pairs of the parts of its queries and keys."""

from functools import reduce
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.cache.neurons import NeuronStacks
from vitpe_interp.cache.recorder import PosSlice, kept_tokens
from vitpe_interp.cache.rolled import MeanAndPosition, RolledRuns
from vitpe_interp.cache.stacks import sliced, sums_to
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.memory import require_memory
from vitpe_interp.model.call import Call
from vitpe_interp.model.folding import reading
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.model.position.encoding import LayerPosition
from vitpe_interp.model.position.rope import STYLES
from vitpe_interp.model.position.scheme import Angles, Heads
from vitpe_interp.precision import widened

PARTS = ("mean", "position", "content")

_N_PAIRS, _PAIRS_AT_ONCE = 32, 4  # of rolled runs, behind `by="position"`
_ROUNDING = 1e-4  # of a projected sum in fp32, relative to the size of its terms

_Parts = Float[Tensor, "batch token part d_head"]


def rotated(model: Hookable, q: Heads, k: Heads, angles: Angles) -> tuple[Heads, Heads]:
    """`q` and `k` turned by `angles`, with the model's own pairing of channels."""
    at = model.position.unmoved(model.cfg.grid, q.device)
    return LayerPosition(model.position, at, {}).rotate(q, k, angles)


def channel_bands(cfg: HookedViTConfig) -> Bool[Tensor, "band d_head"]:
    """The channels of each rotary frequency band, numbered as `ScalePE` numbers them."""
    channel, n_bands = torch.arange(cfg.d_head), max(1, cfg.d_head // 4)
    pair = channel % (cfg.d_head // 2) if STYLES[cfg.rope_style].pairs_halves else channel // 2
    return pair % n_bands == torch.arange(n_bands)[:, None]


class QKTerms(NeuronStacks):
    """The part of `ActivationCache` that takes attention scores apart."""

    @torch.no_grad()
    def decompose_qk(
        self,
        layer: int,
        head: int,
        by: Literal["block", "head", "position", "band"] | str = "block",
        *,
        band: Indices = None,
        pos_slice: PosSlice = None,
        centre: bool = False,
        incl_remainder: bool = False,
        interventions: Interventions = None,
    ) -> tuple[Tensor, list[str]]:
        """A head's scores as a sum of terms, one for each part of the query and part of the key.

        The norm's scale and any rotation stay as they were in this run. A scheme's bias on the
        scores is the part `score_bias`, and a mask is the part `mask`, which is -inf at hidden
        keys. Each of those two has one term, on the diagonal.

        Args:
            layer: The block.
            head: The head.
            by: The parts. `"block"`: those of `decompose_resid`, and `bias` for the biases on the
                way to q and k. `"head"`: the same, with each attention output split into its
                heads. `"position"`: `mean`, `position` and `content`, which takes 64 more runs of
                the cached images. `"band"`: the rotary frequencies, from the highest down.
            band: Only what these rotary bands give, without `score_bias`.
            pos_slice: The queries to keep. A single index drops their axis.
            centre: Subtract each term's mean over the keys that a query may read, which the
                softmax ignores.
            incl_remainder: Add the part `remainder`, for whatever an edit has changed.
            interventions: With `by="position"`, those of this run again, for the further runs.

        Returns:
            The terms, as (query part, key part, batch, query, key), and a label for each part.
            Summed over the first two axes, the terms are the head's `hook_attn_scores`.

        Raises:
            ValueError: If an edit keeps the parts from summing, unless `incl_remainder` is given.

        Example:
            ```python
            terms, labels = cache.decompose_qk(2, 1, by="position", centre=True)
            position = labels.index("position")
            terms[position, position]  # batch, query, key
            ```
        """
        cfg = self.model.cfg
        require_choice("value of by", by, ("block", "head", "position", "band"))
        layer, head = _one("layer", layer, cfg.n_layers), _one("head", head, cfg.n_heads)
        is_rotary = self.model.position.has("angles", layer)
        if (by == "band" or band is not None) and not is_rotary:
            raise NotApplicableError(f"Layer {layer} has no rotary position, and so no bands.")
        if self.tokens is not None:
            raise ValueError("Scores need every key. Give pos_slice here, not to run_with_cache.")
        if interventions is not None and by != "position":
            raise ValueError("interventions= is for by='position', which runs the model again.")
        names = [self.name_of((f"rot_{side}" if is_rotary else side, layer)) for side in "qk"]
        totals = [self.batched(name)[:, :, head] for name in names]
        bands = channel_bands(cfg).to(totals[0].device)
        if by == "band":
            labels = [f"band_{number}" for number in range(len(bands))]
            q, k = (widened(total)[:, :, None] * bands for total in totals)
        else:
            if by == "position":
                labels, (q, k) = list(PARTS), self._by_position(layer, head, interventions)
            else:
                labels, (q, k) = self._by_component(layer, head, by == "head")
            if is_rotary:
                q, k = rotated(self.model, q, k, self.batched(("rot_angles", layer))[:, :, [head]])
        if incl_remainder:
            labels, q, k = [*labels, "remainder"], *map(_with_remainder, (q, k), totals)
        for name, total, parts in zip(names, totals, (q, k), strict=True):
            if not (incl_remainder or sums_to(total, parts.unbind(2), _ROUNDING)):
                raise _edited(f"{name}, or something on the way to it,")
        q = q if band is None else q * bands[indices("band", band, len(bands))].any(0)
        queries = kept_tokens(slice(None) if pos_slice is None else pos_slice, q.shape[1])
        added = self._added_to_scores(layer, head, totals, incl_remainder, band is None)
        terms, labels = self._terms(layer, q, k, labels, added, queries.to(q.device), centre)
        terms = terms.squeeze(-2) if sliced(q[0, :, 0, 0], 0, pos_slice).ndim == 0 else terms
        return (terms if self.has_batch_dim else terms[:, :, 0]), labels

    def _by_component(self, layer: int, head: int, heads: bool) -> tuple[list[str], list[_Parts]]:
        block: Any = self.model.blocks[layer]
        parts = self._embeddings() | self._writes(layer, False, ("attn_out", "mlp_out", "pos_out"))
        biases = torch.zeros_like(parts["embed"])  # of attention's outputs, which no head owns
        if heads:
            split = dict[str, Tensor]()
            for label, part in parts.items():
                if label.endswith("attn_out"):
                    earlier = int(label.partition("_")[0])
                    *results, bias = self._heads_and_bias(earlier, None)
                    split |= {f"L{earlier}H{h}": result for h, result in enumerate(results)}
                    biases = biases + bias
                else:
                    split[label] = part
            parts = split
        scale, sides = self["scale", layer, "ln1"], []
        for weight, bias in ((block.attn.W_Q, block.attn.b_Q), (block.attn.W_K, block.attn.b_K)):
            weight, bias = weight[head].to(biases), bias[head].to(biases)
            reader = reading(block.ln1, weight.T).T
            side = torch.stack([part @ reader / scale for part in (*parts.values(), biases)], -2)
            side[..., -1, :] += block.ln1.bias.to(weight) @ weight + bias
            sides.append(side if self.has_batch_dim else side[None])
        return [*parts, "bias"], sides

    def _by_position(self, layer: int, head: int, interventions: Interventions) -> list[_Parts]:
        names, sides = [self.name_of((side, layer)) for side in "qk"], []
        for name, parts in zip(names, self._rolled_means(names, interventions), strict=True):
            total = widened(self.batched(name)[:, :, head])
            mean, position = (part[:, :, head].to(total).expand_as(total) for part in parts)
            sides.append(torch.stack([mean, position, total - mean - position], 2))
        return sides

    def _rolled_means(self, names: list[str], given: Interventions) -> list[MeanAndPosition]:
        order = list(self.points.all)
        earlier = self.edited.intersection(order[: order.index(names[-1]) + 1])
        if given is None and (earlier or self.model.scopes.active()):
            raise ValueError(
                "by='position' runs the model again, and this run or this model has edits. Pass "
                "the run's interventions= again, or [] if it had only hooks that still apply."
            )
        x = self.batched("hook_input").to(self.model.device)
        self._require_repeatable(x, names, given)
        runs, rows = RolledRuns(self.model, names, given, 1, _N_PAIRS), torch.arange(_N_PAIRS)
        # Spread over the batch, and round it again if it is short.
        rows = (rows * max(len(x), _N_PAIRS) // _N_PAIRS) % len(x)
        for chosen in rows.to(x.device).split(_PAIRS_AT_ONCE):
            runs.add(x[chosen], BatchRows(chosen, len(x)), edited_pixels=True)
        return [runs.solve(name) for name in names]

    def _require_repeatable(self, x: Tensor, names: list[str], given: Interventions) -> None:
        """Raise unless the model gives the first image the cached q and k under `given`."""
        rows = BatchRows(torch.zeros(1, dtype=torch.long, device=x.device), len(x))
        call, again = Call(self.model, x[:1], {"interventions": given, "rows": rows}), {}
        call.run.hooks.pop("hook_input", None)
        call.read(dict.fromkeys(names, lambda tensor, hook: again.update({hook.name: tensor})))
        # A shuffle is drawn anew, so then the edits can only be compared by their points.
        cached_order = self.permutation.reshape(len(x), -1)[0].cpu()
        is_redrawn = not torch.equal(call.run.origins[0].cpu(), cached_order)
        if is_redrawn and {edit.name for edit in call.edits} == self.edited:
            return
        for name, tensor in again.items():
            cached = widened(self.batched(name)[:1])
            rounding = max(1e-3, 8 * torch.finfo(tensor.dtype).eps)
            if (tensor.to(cached) - cached).norm() > rounding * cached.norm():
                raise ValueError(
                    f"by='position' runs the model again, which does not give the cached {name}. "
                    "Pass the run's own interventions=, with the weights and hooks as they were."
                )

    def _added_to_scores(
        self, layer: int, head: int, totals: list[Tensor], incl_remainder: bool, is_whole: bool
    ) -> dict[str, Tensor]:
        """What is in the scores beside the products of q and k, by label."""
        added, scores = {}, f"blocks.{layer}.attn.hook_attn_scores"
        if is_whole and self.model.position.has("bias", layer):
            added["score_bias"] = widened(self.batched(("pos_bias", layer))[:, head])
        if scores in self.edited and not (incl_remainder and is_whole):
            raise _edited(scores)
        if scores in self.edited:
            q, k = map(widened, totals)
            plain = q @ k.mT * q.shape[-1] ** -0.5
            if "score_bias" in added:
                added["score_bias"] = added["score_bias"].nan_to_num(neginf=0)
                plain += added["score_bias"]
            added["remainder"] = self.batched(scores)[:, head] - plain
        return added

    def _hidden(
        self, layer: int, added: dict[str, Tensor], device: torch.device
    ) -> Bool[Tensor, "_batch query key"] | None:
        """Where the scores are -inf, if anywhere. A bias or an edit can hide keys too."""
        masks = [mask for term in added.values() if (mask := term.isneginf()).any()]
        visible = self.model.attention_mask(layer, self.layout)
        if visible is not None and "remainder" not in added:  # which has the last word
            masks.append(~visible[None].to(device))
        return reduce(torch.logical_or, masks) if masks else None

    def _terms(
        self,
        layer: int,
        q: _Parts,
        k: _Parts,
        labels: list[str],
        added: dict[str, Tensor],
        queries: Int[Tensor, " query"],
        centre: bool,
    ) -> tuple[Tensor, list[str]]:
        hidden = self._hidden(layer, added, q.device)
        hidden = None if hidden is None else hidden[:, queries]
        labels = list(dict.fromkeys([*labels, *added, *([] if hidden is None else ["mask"])]))
        require_memory(
            len(labels) ** 2 * len(q) * len(queries) * k.shape[1] * q.element_size(),
            q.device,
            f"Scores for {len(labels)}×{len(labels)} pairs of parts in {len(q)} images",
            "Pass pos_slice= for a few queries, cache fewer images, or take by='block'.",
        )
        q, k = (F.pad(x, (0, 0, 0, len(labels) - x.shape[2])) for x in (q[:, queries], k))
        q = q * q.shape[-1] ** -0.5
        terms = (q.flatten(1, 2) @ k.transpose(1, 2).flatten(1, 2).mT).unflatten(
            2, (len(labels), -1)
        )
        terms = terms.unflatten(1, (len(queries), -1)).permute(2, 3, 0, 1, 4)
        for label, term in added.items():
            terms[labels.index(label), labels.index(label)] += term[:, queries]
        if hidden is not None:
            terms.masked_fill_(hidden, 0)
        if centre:
            n_keys = k.shape[1] - (0 if hidden is None else hidden.sum(-1, keepdim=True))
            terms -= terms.sum(-1, keepdim=True) / n_keys
        if hidden is not None:
            terms.masked_fill_(hidden, 0)[-1, -1].masked_fill_(hidden, -torch.inf)
        return terms, labels


def _one(kind: str, index: Any, count: int) -> int:
    if index is None or len(chosen := indices(kind, index, count)) > 1:
        raise ValueError(f"decompose_qk takes one {kind}, not {index!r}.")
    return chosen[0]


def _with_remainder(parts: _Parts, total: Float[Tensor, "batch token d_head"]) -> Tensor:
    return torch.cat([parts, (total - parts.sum(2))[:, :, None]], 2)


def _edited(what: str) -> ValueError:
    return ValueError(
        f"{what} was edited in this run, so the terms would not sum to the scores. "
        "Pass incl_remainder=True to get the difference as one more part."
    )
