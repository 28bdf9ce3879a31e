"""One model's share of `measure`: its conditions, from their first batch to their `Result`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from vitpe_interp.analysis.condition import Condition, in_running_order, run_batch
from vitpe_interp.analysis.processes import merge_tallies, require_agreement
from vitpe_interp.analysis.result import Result
from vitpe_interp.config import Size, height_width
from vitpe_interp.data.images import Images
from vitpe_interp.hooks.intervention import Composed
from vitpe_interp.metrics.activation import BatchInfo
from vitpe_interp.metrics.base import Metric, Setup
from vitpe_interp.vit import HookedViT


class Measurement:
    """Refuses at once what cannot be measured on this model."""

    def __init__(
        self,
        model: HookedViT,
        images: Images,
        metrics: Sequence[Metric],
        conditions: Mapping[str, Composed],
        seed: int,
        size: Size | None,
    ) -> None:
        self.model, self.images, names = model, images, tuple(conditions)
        self.conditions = [
            Condition(Setup(model, images, name, names, seed, size, c), c.parts, metrics)
            for name, c in conditions.items()
        ]
        self._ordered = in_running_order(self.conditions)
        require_agreement(model, images, metrics, conditions, seed, size)
        self._about: dict[str, Any] = {
            "model": repr(model),
            "n_layers": model.cfg.n_layers,
            "provenance": dict(model.cfg.provenance),
            "images": images.description,
            "size": None if size is None else list(height_width(size)),
            "conditions": {name: repr(composed) for name, composed in conditions.items()},
            "scopes": [repr(scope) for scope in model.scopes.active()],
            "metrics": [repr(metric) for metric in metrics],
            "seed": int(seed),
        }

    def update(self, x: Tensor, batch: BatchInfo) -> None:
        run_batch(self._ordered, x, batch, len(self.images))

    def result(self, skipped: list[str], per_image: bool) -> Result:
        merge_tallies(self.conditions)
        sources = [
            ((condition.name, *metric.labels), accumulator)
            for condition in self.conditions
            for metric, accumulator in zip(condition.metrics, condition.accumulators, strict=True)
        ]
        findings = [(*where, found) for where, each in sources for found in each.finish()]
        about = self._about | {"n_images": len(self.images) - len(skipped), "skipped": skipped}
        result = Result.from_findings(findings, about)
        if not per_image:
            return result
        values = {
            (condition, metric, variant, site, layer, head): pair
            for (condition, variant, site), accumulator in sources
            for (metric, layer, head), pair in accumulator.tally.image_values().items()
        }
        return replace(result, image_values=self._tidy(result.table, values))

    def _tidy(self, table: pd.DataFrame, values: Mapping[Any, tuple[Tensor, Tensor]]) -> Any:
        """Each image's value behind the rows of `table` that are a mean of such values."""
        keys = table.loc[table["value"].notna(), :"head"]
        cells = keys.astype(object).where(keys.notna(), None).itertuples(index=False, name=None)
        found = {row: values[key] for row, key in enumerate(cells) if key in values}
        if not found:
            raise ValueError(
                "per_image=True needs a metric that is a mean over images, such as Accuracy, "
                "EffectiveRank or PositionProbe. SSDC, CKA and PositionalComponents are not."
            )
        ids, numbers = (torch.cat(parts).numpy() for parts in zip(*found.values(), strict=True))
        rows = pd.Index(list(found)).repeat([len(own) for own, _ in found.values()])
        names = pd.Series(self.images.names, dtype="str").array[ids]
        return keys.iloc[rows].reset_index(drop=True).assign(image=ids, name=names, value=numbers)
