"""How good an autoencoder is, on images that it was not fitted on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor

from vitpe_interp.config import Size
from vitpe_interp.data.load import load_images
from vitpe_interp.features.sae.site import token_view
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.interventions.subspace import require_finite
from vitpe_interp.metrics.regional import OUTLIER_RATIO
from vitpe_interp.model.call import Call, CallOptions, with_points_of
from vitpe_interp.precision import precise
from vitpe_interp.streaming import default_batch_size, pixel_batches, progress_bar
from vitpe_interp.vit import HookedViT

if TYPE_CHECKING:
    from vitpe_interp.features.sae.splice import Autoencoder


@final
@dataclass(frozen=True)
class Quality:
    """What `evaluate` finds, and what `SAE.fit` reports of its held-out images.

    Attributes:
        fvu: The fraction of variance unexplained: the squared error of the reconstructions, over
            the tokens' squared distance from their mean. 0 is perfect, and the mean alone scores 1.
        fvu_no_outliers: The same, without the tokens whose norm is over 3 times their image's
            median. A few of those can hold nearly all the variance, and so flatter `fvu`.
        dead: The share of the features that fire on none of these tokens.
        active: The mean number of features that fire on a token, often called L0.
        top1_agreement: The share of the images whose top class stays the same when the
            reconstruction replaces the site. None for a model with no classes.
        n_images: The number of images that all of these come from.
    """

    fvu: float
    fvu_no_outliers: float
    dead: float
    active: float
    top1_agreement: float | None
    n_images: int

    def __repr__(self) -> str:
        shown = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in vars(self).items()}
        return f"Quality({', '.join(f'{name}={value}' for name, value in shown.items())})"


class _Variance:
    """Sums over tokens, from which comes their fraction of variance unexplained."""

    def __init__(self) -> None:
        self.count = 0
        self.sum = self.squares = self.errors = torch.zeros((), dtype=torch.float64)

    def add(self, tokens: Tensor, errors: Tensor) -> None:
        self.count += len(tokens)
        self.sum = self.sum + tokens.sum(0)
        self.squares = self.squares + tokens.square().sum()
        self.errors = self.errors + errors.square().sum()

    @property
    def unexplained(self) -> float:
        return float(self.errors / (self.squares - self.sum.square().sum() / self.count))


@torch.no_grad()
def evaluate(
    sae: "Autoencoder",
    model: HookedViT,
    images: Any,
    interventions: Interventions,
    size: Size | None,
    progress: bool = True,
) -> Quality:
    """See `SAE.evaluate`."""
    images, has_classes = load_images(images), model.head is not None
    with with_points_of(model, interventions):
        site, (acts, recons, error) = sae.site_of(model), sae.points(model)
        kept = [site, *sae.points(model).values()]
    seen: dict[str, Tensor] = {}
    every, typical = _Variance(), _Variance()
    firings: Any = 0
    n_agreeing = 0

    def keep(x: Tensor, hook: Hook) -> None:
        seen[hook.name] = token_view(x, hook, hook.run.layout, sae.tokens).flatten(2)

    batch_size = default_batch_size(model, model.cfg.layout_at(size), kept)
    with progress_bar(len(images), "Scoring", progress) as bar:
        for x, batch in pixel_batches(model, images, batch_size, size=size):
            options: CallOptions = {"image_ids": batch.ids}
            options["rows"] = BatchRows(batch.ids, len(images))
            call = Call(model, x, options | {"interventions": [interventions, sae]})
            if edited := [
                e.name for e in call.edits if e.owner and e.name in (acts, recons, error)
            ]:
                raise ValueError(f"{edited[0]} is edited, so the error would not be its own.")
            logits = call.read(dict.fromkeys([site.name, acts, error], keep), output=has_classes)
            tokens, errors = precise(seen[site.name]), precise(seen[error])
            require_finite(errors, site.name)
            norms = tokens.norm(dim=-1)
            median = norms.median(1, keepdim=True).values
            is_typical = (norms <= OUTLIER_RATIO * median) | (median == 0)
            every.add(tokens.flatten(0, 1), errors.flatten(0, 1))
            typical.add(tokens[is_typical], errors[is_typical])
            firings = firings + seen[acts].count_nonzero((0, 1))
            if logits is not None:
                swap = [interventions, sae.without_error()]
                swapped = Call(model, x, options | {"interventions": swap}).execute()
                n_agreeing += int((swapped.argmax(-1) == logits.argmax(-1)).sum())
            bar.update(len(x))
    return Quality(
        fvu=every.unexplained,
        fvu_no_outliers=typical.unexplained,
        dead=int((firings == 0).sum()) / sae.d_sae,
        active=int(firings.sum()) / every.count,
        top1_agreement=n_agreeing / len(images) if has_classes else None,
        n_images=len(images),
    )
