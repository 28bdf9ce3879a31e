"""The input of a sweep or a circuit: normalised pixels, or images that are decoded in batches."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitpe_interp.analysis.measure import batch_info
from vitpe_interp.config import Size
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.draws import content_ids
from vitpe_interp.metrics.activation import N_GROUPS, BatchInfo, Stage
from vitpe_interp.metrics.base import Metric
from vitpe_interp.metrics.probes.fitted import FittedProbe
from vitpe_interp.metrics.probes.scoring import unseen_rows
from vitpe_interp.model.inputs import start_run
from vitpe_interp.streaming import pixel_batches
from vitpe_interp.vit import HookedViT


class Inputs:
    """Pixels or images behind one interface.

    Attributes:
        images: For metrics. With pixels, distinct stand-ins that have their number and no labels.
        draw_ids: What each image's random draws depend on: as in a direct call for pixels, and
            as in `measure` for images.
    """

    def __init__(self, model: HookedViT, given: Any, size: Size | None) -> None:
        self.model, self.size = model, size
        self.pixels = given if isinstance(given, Tensor) and given.is_floating_point() else None
        if self.pixels is None:
            self.images, self.layout = load_images(given), model.cfg.layout_at(size)
            self.draw_ids = torch.arange(len(self.images), device=model.device)
        else:
            if size is not None:
                raise ValueError("size= is for images. These are pixels, which have their size.")
            run = start_run(model, given, {})
            self.draw_ids, self.layout = content_ids(run.given), run.layout
            noise = np.random.default_rng(0).integers(0, 256, (len(given), 8, 8, 3), np.uint8)
            self.images = replace(load_images(noise), description="a tensor of pixels")

    def __len__(self) -> int:
        return len(self.images)

    def scorable(self, metric: Metric) -> np.ndarray:
        """The indices of the images, less any that `metric` was fitted on."""
        if not isinstance(metric, FittedProbe):
            return np.arange(len(self))
        unseen = unseen_rows(self.images, torch.arange(len(self)), metric.fitted_on).numpy()
        if not len(unseen):
            raise NotApplicableError(
                "No image is left to score the probe on: it was fitted or tuned on every one."
            )
        return unseen

    def batches(
        self, order: np.ndarray, batch_size: int, stage: Stage
    ) -> Iterator[tuple[Tensor, BatchInfo]]:
        device = self.model.device
        if self.pixels is None:
            for x, batch in pixel_batches(
                self.model, self.images, batch_size, order, size=self.size
            ):
                yield x, batch_info(self.images, batch, stage, device)
        else:
            for rows in torch.as_tensor(order).split(batch_size):
                ids = rows.to(device)
                yield (
                    self.pixels[rows.to(self.pixels.device)],
                    BatchInfo(ids, ids % N_GROUPS, None, stage),
                )
