"""`audit`: how much position leaks into the patch features under each condition, with no labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp import distributed
from vitpe_interp.analysis.condition import Condition, in_running_order, run_batch
from vitpe_interp.analysis.measure import checked_conditions, show_images, stages
from vitpe_interp.analysis.measurement import Measurement
from vitpe_interp.analysis.result import Result
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images, units_of
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.draws import Draws
from vitpe_interp.hooks.intervention import Composed, Interventions
from vitpe_interp.interventions.bias import random_offsets
from vitpe_interp.interventions.fitted import output_site
from vitpe_interp.metrics.accuracy import Accuracy
from vitpe_interp.metrics.activation import BatchInfo
from vitpe_interp.metrics.base import Metric, Setup
from vitpe_interp.metrics.probes.probe import PositionProbe
from vitpe_interp.region import rolled
from vitpe_interp.repair.kept import Kept
from vitpe_interp.repair.matching import Correspondence, FirstView, SamePlace, SecondView
from vitpe_interp.repair.pairs import Chains, with_copies_together
from vitpe_interp.vit import HookedViT, require_model


@torch.inference_mode(False)  # metrics are checked by version counters, which it drops
@torch.no_grad()
def audit(
    model: HookedViT,
    images: Any,
    conditions: Mapping[str, Interventions] | None = None,
    *,
    size: Size | None = None,
    per_image: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    progress: bool = True,
) -> Result:
    """Test `model.patch_features` for positional bias, and measure what each condition keeps.

    Each photo takes five passes, which conditions that edit only the output share. The rows are:

    - `shift_match`: the share of patches whose nearest patch by cosine, in a crop of the same photo
      a quarter of the side away, is their own content.
    - `flip_match`: the same in the photo's mirror image.
    - `same_place_excess`: between two unrelated photos, each rolled by a random offset, the share
      whose nearest patch is within one cell of their own place, less chance. With no bias it is 0.
    - `probe_r2`, `probe_accuracy` and `probe_distance`: `PositionProbe` on the rolled photos.
    - `variance_kept`: the features' variance over that under the first condition.
    - `neighbour_agreement`: the share of a photo's 5 nearest photos, by their mean patch feature,
      that are the same as under the first condition.
    - `accuracy` and `fragility`, if the images have labels that the model knows.

    Args:
        model: The model.
        images: Anything that `load_images` takes, and other photos than a fix was fitted on.
        conditions: Interventions by name; by default `{"raw": []}`.
        size: As in `measure`, like `batch_size`, `skip_unreadable` and `progress`.
        per_image: Keep each image's shift, flip, probe and accuracy in `Result.per_image`.
        seed: Fixes the offsets, the pairs of photos, and the split of the images for the probe.

    Returns:
        A `Result`, whose `compare` gives paired differences. `about["left_out"]` says why accuracy
        or the probe is missing, if one is.

    Example:
        ```python
        fitting, held_out = vi.load_images("photos/").split(0.5)
        fix = vi.Debias.fit(model, fitting)
        vi.audit(model, held_out, {"raw": [], "fixed": fix}).compare("fixed", "raw")
        ```
    """
    require_model(model)
    images = with_copies_together(load_images(images))
    require_auditable(model, images, size)
    chosen = checked_conditions({"raw": []} if conditions is None else conditions)
    job = _Audit(model, images, chosen, seed, size)
    mine = job.chains.share(*distributed.world())
    stream = (batch_size, size, per_image, skip_unreadable, progress)
    return job.result(show_images({None: job}, images, mine, *stream), per_image)


def require_auditable(model: HookedViT, images: Images, size: Size | None) -> None:
    """Raise unless the grid and the number of photos leave something to test."""
    rows, columns = model.cfg.layout_at(size).grid
    if min(rows, columns) < 3:
        raise NotApplicableError(
            f"An audit needs a grid of 3×3 patches or more, and this one is {rows}×{columns}."
        )
    if len(np.unique(units_of(images))) < 2:
        raise NotApplicableError("An audit needs 2 or more unrelated photos to pair, and got 1.")


class _Audit(Measurement):
    """The same conditions on five views of each photo. Its base class runs the photo as it is."""

    def __init__(
        self,
        model: HookedViT,
        images: Images,
        conditions: Mapping[str, Composed],
        seed: int,
        size: Size | None,
    ) -> None:
        setup = Setup(model, images, next(iter(conditions)), tuple(conditions), seed, size)
        self.seed, self.grid = seed, setup.layout.grid
        site, layers = output_site(model)
        at: dict[str, Any] = {"site": site, "layers": layers}
        left_out, accuracy, probe = {}, [Accuracy()], [PositionProbe(**at)]
        try:
            accuracy[0].start(setup)
        except NotApplicableError as error:
            left_out["Accuracy"], accuracy = str(error), []
        try:
            staged = stages(images, True, seed)
        except NotApplicableError as error:
            left_out["The probe"], probe, staged = str(error), [], stages(images, False, seed)
        self.chains = Chains.of(images, staged, seed)

        self.shift = down, right = [max(1, side // 4) for side in self.grid]
        cells = torch.arange(setup.layout.n_patches).view(self.grid)
        flip = Correspondence("flip_match", cells.ravel(), cells.flip(1).ravel())
        upper, lower = cells[down:, right:], cells[:-down, :-right]  # the overlap, in each crop
        shift = Correspondence("shift_match", upper.ravel(), lower.ravel())
        of_plain = [FirstView(test=flip, **at), Kept(**at), *accuracy]
        super().__init__(model, images, of_plain, conditions, seed, size)
        of_views: list[list[Metric]] = [
            [FirstView(test=shift, **at)],
            [SecondView(test=shift, **at)],
            [SecondView(test=flip, **at)],
            [SamePlace(chains=self.chains, **at), *probe],
        ]
        views = [
            [
                Condition(replace(setup, condition=n, interventions=c), c.parts, metrics)
                for n, c in conditions.items()
            ]
            for metrics in of_views
        ]
        self._views = list(map(in_running_order, views))
        self.conditions = [
            each for own in zip(*views, self.conditions, strict=True) for each in own
        ]
        self._about |= {"metrics": ["audit"], "left_out": left_out}

    def update(self, x: Tensor, batch: BatchInfo) -> None:
        super().update(x, batch)
        patch, (height, width) = self.model.cfg.patch_size, x.shape[2:]
        down, right = (patch * cells for cells in self.shift)
        # Two crops of the enlarged photo, so that both have the size that is being audited.
        enlarged = F.interpolate(x, (height + down, width + right), mode="bicubic")
        offsets = random_offsets(Draws(batch.ids), self.seed, self.grid)
        views = (
            enlarged[..., :height, :width],
            enlarged[..., down:, right:],
            x.flip(-1),
            rolled(x, offsets * patch, (1, 2)),
        )
        for conditions, view in zip(self._views, views, strict=True):
            run_batch(conditions, view, batch, len(self.images))
