"""Patching one path: what one part writes, as one later part reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, final

import torch
from torch import Tensor

from vitpe_interp.cache.entries import CacheEntries
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.intervention import Edits, Intervention
from vitpe_interp.hooks.names import Indices, Key, indices
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import keep
from vitpe_interp.interventions.activations import Patch
from vitpe_interp.interventions.writes import points_behind, write_difference
from vitpe_interp.region import Where, selection
from vitpe_interp.vit import HookedViT

_STREAMS = ("resid_pre", "resid_mid", "resid_post")
_SENDERS = ("embed", "pos_embed", "z", "result", "attn_out", "mlp_out", "pos_out", *_STREAMS)
_RECEIVERS = ("q_input", "k_input", "v_input", "mlp_in", *_STREAMS)


@final
@dataclass(frozen=True, eq=False)
class PatchPath(Intervention):
    """Let one receiver read what one sender wrote in another run, and change nothing else.

    The receiver's input gains the sender's output in the source, less its output in this run.

    Args:
        sender: `"embed"` (the content), `"pos_embed"`, or with a layer `"z"` (heads), `"attn_out"`,
            `"mlp_out"` or `"pos_out"`. A stream, such as `("resid_pre", 2)`, stands for all that
            wrote to it.
        receiver: With a layer, `"q_input"`, `"k_input"`, `"v_input"` or `"mlp_in"`; or
            `"readout"`. A stream stands for all that reads it.
        source: The other run's cache, or in `measure` a condition's name, as for `Patch`.
        heads: The receiving heads; all by default.
        sender_heads: The sending heads; all by default.
        region: Only these tokens, as for `Patch`.

    Example:
        ```python
        _, without = model.run_with_cache(x, interventions=vi.AblatePE())
        table_to_keys = vi.PatchPath("pos_embed", ("k_input", 2), without, heads=1)
        head_to_mlp = vi.PatchPath(("z", 1), ("mlp_in", 2), without, sender_heads=0)
        model(x, interventions=table_to_keys + head_to_mlp)
        ```
    """

    sender: Key
    receiver: Key
    source: Mapping[Any, Tensor] | str
    _: KW_ONLY
    heads: Indices = None
    sender_heads: Indices = None
    region: Where | None = None

    def sources(self, model: HookedViT) -> Mapping[str, Sequence[str]]:
        is_named = isinstance(self.source, str)
        return {str(self.source): points_behind(model, self._ends(model)[0])} if is_named else {}

    def resolve(self, model: HookedViT) -> Edits:
        sender, receiver = self._ends(model)
        kept = [(name, keep) for name in points_behind(model, sender)]
        return [*kept, (receiver, partial(self._patched, model, sender))]

    def _ends(self, model: HookedViT) -> tuple[str, str]:
        """Their full names. Heads send from `result`, which holds every edit of their output."""
        last = ("resid_post", -1)
        sender = _end(model, "sender", self.sender, _SENDERS, self.sender_heads)
        receiver = last if self.receiver == "readout" else self.receiver
        receiver = _end(model, "receiver", receiver, _RECEIVERS, self.heads)
        order = list(model.points.all)
        if order.index(sender) >= order.index(receiver):
            raise ValueError(f"There is no path from {sender} to {receiver}, which comes no later.")
        if sender == "hook_pos_embed" and not model.position.providers("embed"):
            raise NotApplicableError(
                "This model adds no position to the embedding. To patch one head's rotation or "
                "bias, use Patch at 'rot_angles' or 'pos_bias'."
            )
        return sender.replace("hook_z", "hook_result"), receiver

    def _patched(self, model: HookedViT, sender: str, x: Tensor, hook: Hook) -> Tensor:
        here, names = hook.run.kept, points_behind(model, sender)
        there = {name: self._from_source(model, name, hook) for name in names}
        heads = indices("head", self.sender_heads, model.cfg.n_heads)
        change = write_difference(model, sender, there, here, heads).sum(0).to(x)
        change = change[:, :, None] if x.ndim == 4 else change
        chosen = selection(x, hook, self.heads, self.region)
        for head in heads:  # a second patch of one path would add its difference again
            done = here.get(path := f"{sender} {head} {hook.name}")
            if done is not None and (done & chosen).any():
                raise ValueError(f"The path from {sender} to {hook.name} is patched twice.")
            here[path] = chosen if done is None else done | chosen
        return torch.where(chosen, x + change, x)

    def _from_source(self, model: HookedViT, name: str, hook: Hook) -> Tensor:
        like, source = hook.run.kept[name], self.source
        if name.endswith("hook_result") and not (isinstance(source, str) or name in source):
            if isinstance(source, CacheEntries) and name in source.edited:
                raise ValueError(f"The source's {name} was edited. Name it in its names_filter.")
            attn = model.blocks[model.points[name].layer()].attn
            z = like.new_empty(*like.shape[:3], model.cfg.d_head)
            z = Patch(attn.hook_z.name, source).apply(z, Hook(attn.hook_z, hook.run))
            return attn.head_results(z)  # type: ignore[no-any-return]
        return Patch(name, source).apply(like, Hook(model.points[name], hook.run))


def _end(model: HookedViT, role: str, key: Key, kinds: Sequence[str], heads: Indices) -> str:
    name = model.points.one(key)
    if name.rpartition("hook_")[2] not in kinds:
        raise ValueError(f"The {role} of a path is one of {', '.join(kinds)}; not {name}.")
    if heads is not None and "head" not in model.points[name].axes:
        other = "sender_heads" if role == "receiver" else "heads"
        raise ValueError(f"The {role} {name} has no heads. {other}= picks those of the other end.")
    indices("head", heads, model.cfg.n_heads)
    return name
