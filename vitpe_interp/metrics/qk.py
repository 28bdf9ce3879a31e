"""What each head's scores are made of: position, content, a bias, or the rotation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.cache.qk import PARTS, channel_bands, rotated
from vitpe_interp.cache.rolled import MIN_PAIRS, MeanAndPosition, RolledRuns
from vitpe_interp.data.images import units_of
from vitpe_interp.errors import NotApplicableError, require_positive
from vitpe_interp.hooks.intervention import flatten
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.matmul import products
from vitpe_interp.metrics.activation import N_GROUPS, Activation
from vitpe_interp.metrics.base import Accumulator, Metric, Row, Setup
from vitpe_interp.metrics.intervals import Estimate, jackknife
from vitpe_interp.model.attention import Attention
from vitpe_interp.model.call import resolve
from vitpe_interp.model.position.scheme import grid_coordinates
from vitpe_interp.precision import widened
from vitpe_interp.streaming import default_batch_size, progress_bar, shared_batches

_PAIRS = [f"qk_{query}_{key}" for query, key in product(PARTS, PARTS)]
FEWEST_RUNS = 4 * N_GROUPS * MIN_PAIRS  # two runs a pair, for queries and for keys
_MOST_RUNS = 400  # by default
_ROUNDING = 1e-10  # a variance below this share of |q|²|k|² is fp32's rounding
_SCORES_AT_ONCE = 2**22

_Vectors = Float[Tensor, "batch head patch d_head"]
_Sums = dict[str, Float[Tensor, "batch head"]]


@final
@dataclass(frozen=True)
class QKShares(Metric):
    """How much of each head's scores among patches is position, and how much is content.

    A query or key is mean + position + content, so the scores are nine terms, from `qk_mean_mean`
    to `qk_content_content`, with the query's part first. A scheme's bias is `qk_score_bias`. A
    term's share is its covariance with the scores, over the keys of a query, divided by their
    variance. The shares sum to 1, and one is negative if its term works against the rest.
    `qk_positional` adds up those that a model without position cannot have.

    Position is what a cell gives its query or key whatever it shows. It is measured in further
    runs, with the images rolled round the grid, so the layout that photos share counts as content.

    A rotary model also gets `qk_rotation`, the share that the rotation adds, and for each
    frequency band `qk_band_0`, its share, and `qk_band_0_locality`, by how much it raises the score
    of a patch's four neighbours over that of the mean key.

    Args:
        layers: All by default.
        heads: All by default.
        n_rolled: The number of further runs, 80 or more. By default, one an image, up to 400.

    Example:
        ```python
        result = vi.measure(model, images, vi.QKShares())
        vi.plot.qk_shares(result)
        ```
    """

    layers: Indices = None
    heads: Indices = field(default=None, kw_only=True)
    n_rolled: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_rolled is not None:
            require_positive(n_rolled=self.n_rolled)
            if self.n_rolled < FEWEST_RUNS:
                raise ValueError(f"n_rolled must be {FEWEST_RUNS} or more, not {self.n_rolled}.")

    def start(self, setup: Setup) -> Accumulator:
        self.require_applicable(setup)
        layers = indices("layer", self.layers, setup.model.cfg.n_layers)
        heads = indices("head", self.heads, setup.model.cfg.n_heads)
        n_runs = self.n_rolled or min(max(len(setup.images), FEWEST_RUNS), _MOST_RUNS)
        return _Shares(setup, layers, heads, n_runs)

    def require_applicable(self, setup: Setup) -> None:
        """Raise `NotApplicableError` if the scores under `setup` are not the sum of the terms."""
        model, scopes = setup.model, setup.model.scopes.active()
        parts = flatten([*(scope.interventions for scope in scopes), setup.interventions])
        if any(part.sources(model) for part in parts):
            raise NotApplicableError(
                "QK shares take runs on rolled images, which no other condition has seen, so "
                f"{setup.condition!r} cannot name one as its source."
            )
        edited = {edit.name for edit in resolve(model, parts)}
        edited.update(n for s in scopes for key, _ in s.fwd_hooks for n in model.points.select(key))
        for layer in indices("layer", self.layers, model.cfg.n_layers):
            if type(getattr(model.blocks[layer], "attn", None)) is not Attention:
                raise NotApplicableError(f"Block {layer} has an attention whose sum is not known.")
            for point in ("rot_q", "rot_k", "attn_scores"):
                if (name := f"blocks.{layer}.attn.hook_{point}") in edited:
                    raise NotApplicableError(f"{name} is edited, so the QK terms do not sum.")


class _Shares(Accumulator):
    """Each jackknife group has its own estimates of position, so that intervals hold their noise.

    Those of queries and of keys are independent too, or their noise would meet in the product.
    """

    def __init__(self, setup: Setup, layers: list[int], heads: list[int], n_runs: int) -> None:
        self.model, self.heads, points = setup.model, heads, setup.model.points
        signals = {"angles": "rot_angles", "bias": "pos_bias"}
        self._reads = {
            layer: ["q", "k", *(p for s, p in signals.items() if self.model.position.has(s, layer))]
            for layer in layers
        }
        super().__init__([points.one((p, i)) for i, own in self._reads.items() for p in own])
        groups = np.unique(units_of(setup.images) % N_GROUPS)
        self._estimate_of = torch.as_tensor(groups.searchsorted(np.arange(N_GROUPS)))
        self._parts: dict[str, MeanAndPosition] = {}
        for index, side in enumerate("qk"):
            names, n_pairs = points.expand(side, layers), n_runs // (4 * len(groups))
            self._parts |= _estimates(setup, names, len(groups), n_pairs, index)
        self._seen: dict[str, Tensor] = {}

    def update(self, activation: Activation) -> None:
        layer, name = activation.hook.layer(), activation.hook.name.rpartition("hook_")[2]
        self._seen[name] = activation.tensor
        if name != self._reads[layer][-1]:
            return
        seen, self._seen = self._seen, {}
        activation.require_room_for_pairs(n_bytes=16)
        estimates = self._estimate_of.to(activation.tensor.device)[activation.batch.groups]
        n_images = max(1, _SCORES_AT_ONCE // (len(self.heads) * activation.layout.n_patches**2))
        found = []
        for start in range(0, len(estimates), n_images):
            rows = slice(start, start + n_images)
            own = {name: tensor[rows] for name, tensor in seen.items()}
            found.append(self._sums(activation, own, estimates[rows]))
        for name in found[0]:
            self.tally.add_by_group((name, layer), torch.cat([s[name] for s in found]), activation)

    def _sums(self, activation: Activation, seen: dict[str, Tensor], estimates: Tensor) -> _Sums:
        """Each term's product with the centred scores, summed over the pairs of patches.

        That of q'·k' is q'·(scores @ k'), so no term is ever made.
        """
        layer, patches = activation.hook.layer(), activation.layout.patches
        heads = slice(None) if len(self.heads) == self.model.cfg.n_heads else self.heads
        sides = []
        for side in "qk":
            whole = widened(seen[side][:, patches, heads])
            parts = self._parts[f"blocks.{layer}.attn.hook_{side}"]
            sides.append([*(part[estimates][:, patches, heads] for part in parts), whole])
        pairs = list(zip(*sides, strict=True))  # of the mean, the position and the whole
        plain = pairs[-1]
        if (angles := seen.get("rot_angles")) is not None:
            pairs = [rotated(self.model, q, k, angles[:, patches, heads]) for q, k in pairs]
        scale = self.model.cfg.d_head**-0.5
        queries = [q.transpose(1, 2) * scale for q, _ in pairs]
        keys = [k.transpose(1, 2) for _, k in pairs]
        mask = self.model.attention_mask(layer, activation.layout)
        visible = None if mask is None else mask[patches, patches]

        scores, bias = products(queries[-1], keys[-1]), seen.get("pos_bias")
        if bias is not None:
            bias = bias[:, heads, patches, patches]
            scores += bias
        scores = _centred(scores, visible)
        pulls = products(scores, torch.cat(keys, -1).mT).chunk(len(keys), -1)
        table = torch.stack([(q * pull).sum((2, 3)) for q, pull in product(queries, pulls)])
        table = table.unflatten(0, (3, 3))
        table[2] -= table[0] + table[1]  # content is the whole less the other two parts
        table[:, 2] -= table[:, 0] + table[:, 1]
        sums = dict(zip(_PAIRS, table.flatten(0, 1), strict=True))
        if bias is not None:
            sums["qk_score_bias"] = (scores * bias).sum((2, 3))
        sums["variance"] = torch.stack(list(sums.values())).sum(0)
        sums["size"] = queries[-1].square().sum((2, 3)) * keys[-1].square().sum((2, 3))
        # Unrotated, the terms of mean and content alone are what a model without position has.
        blind = table[::2, ::2].sum((0, 1))
        if angles is not None:
            q, k = (x.transpose(1, 2) for x in plain)
            q_place, k_place = (side[1].transpose(1, 2) for side in sides)
            pull, of_place = products(scores, torch.cat([k, k_place], -1).mT).chunk(2, -1)
            blind = ((q - q_place) * (pull - of_place)).sum((2, 3)) * scale
            sums["qk_rotation"] = table.sum((0, 1)) - (q * pull).sum((2, 3)) * scale
            near = products(keys[-1].mT, _neighbours(activation, visible).to(scores)).mT
            bands = channel_bands(self.model.cfg).to(scores)
            for suffix, pull in (("", pulls[-1]), ("_locality", near)):
                by_band = ((queries[-1] * pull).sum(2) @ bands.T).unbind(-1)
                sums |= {f"qk_band_{band}{suffix}": each for band, each in enumerate(by_band)}
        return {"qk_positional": sums["variance"] - blind, **sums}

    def finish(self) -> Iterator[Row]:
        for name, layer in self.tally.grouped():
            if not name.startswith("qk_"):
                continue
            counts, sums = self.tally.by_group((name, layer))
            if name.endswith("_locality"):
                estimate = self.tally.mean((name, layer))
            else:
                others = (self.tally.by_group((key, layer))[1] for key in ("variance", "size"))
                estimate = jackknife(_share, counts, sums, *others)
            for head, parts in zip(self.heads, zip(*estimate, strict=True), strict=True):
                yield Row(name, Estimate(*parts), int(counts.sum()), layer, head)


def _estimates(
    setup: Setup, names: Sequence[str], n_estimates: int, n_pairs: int, side: int
) -> dict[str, MeanAndPosition]:
    """From rolled runs of a seeded sample of the images, which is repeated if it is short."""
    model, images = setup.model, setup.images
    order = np.random.default_rng([setup.seed, side]).permutation(len(images))
    seed = (2 * setup.seed + side) % 2**63
    runs = RolledRuns(model, names, setup.interventions, n_estimates, n_pairs, seed)
    batch_size = max(1, default_batch_size(model, setup.layout) // 2)
    unreadable: list[Any] = []  # which `measure` goes on to report, or to skip
    with progress_bar(runs.n_left, "Rolling") as bar:
        while runs.n_left:
            if len(set(unreadable)) == len(images):
                raise OSError(f"None of the images can be read. The first is {min(unreadable)}.")
            chosen, order = np.resize(order, runs.n_left), np.roll(order, -runs.n_left)
            read = shared_batches(
                [model], images, batch_size, chosen, unreadable.append, setup.size
            )
            for (x,), batch in read:
                runs.add(x, BatchRows(batch.ids, len(images)))
                bar.update(len(x))
    return {name: runs.solve(name) for name in names}


def _centred(scores: Tensor, visible: Tensor | None) -> Tensor:
    """In place: less each query's mean over the keys that it may read, and zero at the others."""
    if visible is None:
        return scores.sub_(scores.mean(-1, keepdim=True))
    mean = scores.mul_(visible).sum(-1, keepdim=True) / visible.sum(-1, keepdim=True)
    return scores.sub_(mean).mul_(visible)


def _neighbours(activation: Activation, visible: Tensor | None) -> Float[Tensor, "patch patch"]:
    """Weights that take the mean of the centred scores over all pairs of adjacent patches."""
    cells = grid_coordinates(activation.grid, activation.tensor.device)
    adjacent = ((cells[:, None] - cells).abs().sum(-1) == 1).float()
    adjacent = adjacent if visible is None else adjacent * visible
    return _centred(adjacent / adjacent.sum(), visible)


def _share(count: float, term: np.ndarray, variance: np.ndarray, size: np.ndarray) -> np.ndarray:
    return np.asarray(term / np.where(variance > _ROUNDING * size, variance, np.nan))
