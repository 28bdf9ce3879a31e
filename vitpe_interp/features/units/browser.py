"""Running the model again on the photos where some units are strongest, to show them there."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from vitpe_interp.features.passes import read_passes
from vitpe_interp.features.units.kinds import KINDS
from vitpe_interp.features.units.source import Source
from vitpe_interp.hooks.intervention import Composed, flatten
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.viz.viewer.picture import rearranged
from vitpe_interp.viz.viewer.units import UnitsPage
from vitpe_interp.viz.viewer.view import View

_PIXELS = "hook_input"
# Another batch size rounds differently, which can move a peak or drop one feature from a token's
# top k. A changed model moves many, so a view is refused only for such a share of its peaks.
_MOVED, _TOO_MANY = 0.1, 0.1


@torch.no_grad()
def browse(
    source: Source,
    rows: pd.DataFrame,
    names: list[str],
    maps: Mapping[str, np.ndarray],
    photos: np.ndarray,
    peaks: np.ndarray,
    progress: bool,
) -> View:
    """The view of `rows`, given their points, maps, and strongest photos as (unit, photo)."""
    page, found = UnitsPage(rows, maps, photos), np.zeros_like(peaks)
    numbers, points, pixels = rows["unit"].to_numpy(), np.array(names), list[torch.Tensor]()

    def read(activation: Activation) -> None:
        if activation.hook.name == _PIXELS:
            pixels[:] = activation.tensor
            return
        origins = activation.hook.run.origins
        for row, photo in enumerate(activation.batch.ids.tolist()):
            if pixels:
                picture = rearranged(pixels[row], source.model.cfg, origins[row])
                page.add_picture(photo, _short(source.images.names[photo]), picture)
            units, ranks = np.nonzero((photos == photo) & (points == activation.hook.name)[:, None])
            values = np.asarray(activation.patches[row, :, numbers[units].tolist()].cpu()).T
            found[units, ranks] = np.abs(values).max(1)
            for unit, own in zip(units.tolist(), values, strict=True):
                page.add_activation(unit, photo, own)
        pixels.clear()

    again = source.passing([_PIXELS, *names], "the intact run")
    read_passes(
        {again: read}, source.images, size=source.size, progress=progress, order=page.needed
    )
    if (np.abs(found - peaks) > _MOVED * peaks).sum() > _TOO_MANY * (photos >= 0).sum():
        raise ValueError(
            "These units no longer fire as find_units saw them: the model, its hooks or open "
            "scopes, or the images have changed since. Undo that, or call find_units again."
        )
    model = source.model.cfg.provenance.get("source", repr(source.model))
    edits = flatten(
        [source.interventions, *(s.interventions for s in source.model.scopes.active())]
    )
    under = f", under {Composed(edits)!r}" if edits else ""
    caption = (
        f"{len(rows):,} {source.noun}s at {source.site} of {model}{under}, on "
        f"{len(source.images):,} images from {source.images.description}"
    )
    return page.view(source.noun, KINDS, caption.encode(errors="replace").decode())


def _short(name: str) -> str:
    """A file goes by its own name and its folder's, since a saved page is passed around."""
    return "/".join(Path(name).parts[-2:]) if Path(name).is_absolute() else name
