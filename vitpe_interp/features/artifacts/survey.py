"""Where the artifacts are in each layer, and whether they stay there when patches are shuffled."""

from typing import final

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vitpe_interp.features.artifacts.subject import Subject
from vitpe_interp.interventions.tokens import PermuteTokens
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Tally
from vitpe_interp.precision import widened

AFFECTED = 0.1  # a layer has artifacts if this share of the images has one there


@final
class Survey:
    """One intact and one permuted pass over all the images.

    Attributes:
        counts: The number of artifacts, as (layer, image).
        maps: The share of the images with one in each cell, as (layer, rows, columns).
        table: A row for each layer; see `Artifacts.table`.
    """

    def __init__(self, subject: Subject, shuffle: PermuteTokens) -> None:
        self._subject, self._tally, self._intact = (
            subject,
            Tally(),
            dict[int, tuple[Tensor, Tensor]](),
        )
        streams = subject.streams()
        subject.read(
            {
                subject.passing(streams, "the intact run"): self._read_intact,
                subject.passing(streams, "the permuted run", shuffle): self._read_permuted,
            }
        )
        layers = range(len(streams))
        self.counts, largest, prefix = (
            np.stack([torch.cat(self._tally.kept[name, layer]) for layer in layers])
            for name in ("counts", "largest", "prefix")
        )
        cells, shuffled, excess = (
            np.stack([self._tally.sums[name, layer].cpu() for layer in layers])
            for name in ("cells", "shuffled", "excess")
        )
        self.maps, self._excess = cells / len(subject.images), excess
        n_shuffled, *matches = shuffled.T
        with np.errstate(invalid="ignore"):
            same_slot, same_content, chance = matches / n_shuffled
        self.table = pd.DataFrame(
            {
                "layer": layers,
                "per_image": self.counts.mean(1),
                "images_with_any": (self.counts > 0).mean(1),
                "largest_ratio": np.median(largest, 1),
                "prefix_ratio": np.median(prefix, 1),
                "per_permuted_image": n_shuffled / len(subject.images),
                "same_slot": same_slot,
                "same_content": same_content,
                "chance": chance,
            }
        )

    def onset_and_peak(self) -> tuple[int, int] | None:
        """The layer where artifacts are strongest, after the first of the run that holds it."""
        affected = self.table["images_with_any"].to_numpy() >= AFFECTED
        if not affected.any():
            return None
        peak = int(np.where(affected, self._excess, -1).argmax())
        return 1 + int(np.flatnonzero(~affected[:peak]).max(initial=-1)), peak

    def _read_intact(self, stream: Activation) -> None:
        layer, found = stream.hook.layer(), self._subject.artifacts(stream)
        self._intact[layer] = found, stream.hook.run.origins
        median = stream.norms.median(1, keepdim=True).values
        ratios = (widened(stream.tensor).norm(dim=-1) / median).where(median > 0, 0)
        prefix, patches = ratios.tensor_split([stream.layout.n_prefix], 1)
        self._tally.add(("cells", layer), found.sum(0).view(stream.grid))
        self._tally.add(("excess", layer), (patches - self._subject.ratio).clamp_min(0).sum())
        per_image = {
            "counts": found.sum(1),
            "largest": patches.amax(1),
            "prefix": prefix.amax(1) if prefix.numel() else torch.full([len(found)], torch.nan),
        }
        for name, values in per_image.items():
            self._tally.kept.setdefault((name, layer), []).append(values.cpu())

    def _read_permuted(self, stream: Activation) -> None:
        layer, found = stream.hook.layer(), self._subject.artifacts(stream)
        intact, intact_origins = self._intact[layer]
        # The intact run may be shuffled too, by an intervention of the user's.
        by_content = intact.gather(1, intact_origins.argsort()).gather(1, stream.hook.run.origins)
        weights = [torch.ones_like(found), intact, by_content, intact.float().mean(1, keepdim=True)]
        self._tally.add(
            ("shuffled", layer), torch.stack([(found * w.float()).sum() for w in weights])
        )
