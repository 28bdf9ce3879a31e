"""`Debias`: projecting position out of the patch features that a model gives."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self, final

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp import storage
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.data.preprocess import normalize
from vitpe_interp.errors import NotApplicableError, require_choice, require_positive
from vitpe_interp.hooks.draws import Draws
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.interventions.bias import (
    BiasStatistics,
    principal_directions,
    random_offsets,
)
from vitpe_interp.interventions.fitted import Eraser, ErasingEdit, output_site
from vitpe_interp.interventions.identity import ModelIdentity
from vitpe_interp.interventions.saving import AFFINE_FILE
from vitpe_interp.interventions.subspace import require_finite
from vitpe_interp.model.call import CallOptions
from vitpe_interp.model.network import Pixels
from vitpe_interp.precision import precise
from vitpe_interp.region import rolled
from vitpe_interp.streaming import default_batch_size, pixel_batches, progress_bar
from vitpe_interp.vit import HookedViT, require_model

BLACK_RANK = 20
_ROUNDING = 1e-5  # features of unit length that differ by less are the same
_MIN_PAIRS = 50  # of rolls. Fewer photos than that are each used several times.


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class Debias(ErasingEdit):
    """Project the directions that carry position out of `model.patch_features`, on any grid.

    The class token and the registers stay as they are. So do the logits, unless the model's
    pooling reads the patches: it then reads the fixed ones.

    Attributes:
        rank: How many directions go. With 0, no bias was found and the features stay as they are.
        method: How they were found.

    Example:
        ```python
        fix = vi.Debias.fit(model, "photos/")
        model.patch_features(x, interventions=fix)
        fix.save("fix/")
        ```
    """

    rank: int
    method: str = "photos"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank != (held := len(self._eraser.read)):
            raise ValueError(
                f"This fix holds {held} directions, not {self.rank}. Fit it with rank=."
            )

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        model: HookedViT,
        images: Any = None,
        *,
        method: Literal["photos", "black"] | str = "photos",
        rank: int | None = None,
        size: Size | None = None,
        interventions: Interventions = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Find the directions. Memory does not grow with the number of images.

        Args:
            model: The model.
            images: Anything that `load_images` takes; about 100 are enough. By default, crops of
                a few built-in photos.
            method: `"photos"` runs each photo at two random offsets, and takes what changes in the
                features of the same content. `"black"` is the projection of INSID3 (arXiv
                2603.28480): the top directions of one black image's features. It takes no images.
            rank: The number of directions. By default `"photos"` takes those that hold on photos
                that they were not found on, and `"black"` takes 20.
            size: As in `measure`. The fix applies at every size all the same.
            interventions: The condition that it will be added to.
            batch_size: By default, one that suits the model and the device.
            seed: Fixes the offsets.

        Returns:
            The fix. `fix.control()` projects out as many random directions.
        """
        require_model(model)
        require_choice("method", method, ("photos", "black"))
        site, layers = output_site(model)
        (name,), layout = model.points.sites(site, layers), model.cfg.layout_at(size)
        rank = BLACK_RANK if rank is None and method == "black" else rank
        _require_room(rank, layout.n_patches, model.cfg.d_model)
        if method == "black":
            if images is not None:
                raise ValueError("method='black' takes no images. Leave them out.")
            directions = _of_black_image(model, layout.grid, interventions)
            mean = directions.new_zeros(model.cfg.d_model)  # the published map is linear
        else:
            found = _of_photos(model, load_images(images), size, interventions, batch_size, seed)
            directions = found.clear_directions() if rank is None else found.directions()
            mean = found.mean
        directions = directions[:rank].contiguous()
        mean, directions = (part.float().to(model.device) for part in (mean, directions))
        return cls(
            site=site,
            layers=layers,
            grid=layout.grid,
            width=model.cfg.d_model,
            fitted={name: Eraser(mean, directions, directions)},
            fitted_to=ModelIdentity.of(model, [name]),
            rank=len(directions),
            method=method,
        )

    @property
    def _eraser(self) -> Eraser:
        eraser: Eraser = next(iter(self.fitted.values()))
        return eraser

    @property
    def directions(self) -> Float[Tensor, "rank d_model"]:
        """The orthonormal directions that go, as (rank, d_model), the strongest first."""
        return self._eraser.read.clone()

    @property
    def weight(self) -> Float[Tensor, "d_model d_model"]:
        """The fix is `features @ weight.T + bias`. This has shape (d_model, d_model)."""
        directions = precise(self._eraser.read)
        kept = torch.eye(self.width).to(directions) - directions.T @ directions
        return kept.float().to(self._eraser.read.device)

    @property
    def bias(self) -> Float[Tensor, " d_model"]:
        """Of shape (d_model,). It puts back the features' mean along the directions that go."""
        mean, directions, _ = self._eraser
        return (directions * (directions * mean).sum(1, keepdim=True)).sum(0)

    def _exports(self) -> dict[str, bytes]:
        return {AFFINE_FILE: storage.tensor_bytes({"weight": self.weight, "bias": self.bias})}

    def __repr__(self) -> str:
        method = "" if self.method == "photos" else f", method={self.method!r}"
        control = "" if self.control_seed is None else f", control_seed={self.control_seed}"
        return f"Debias(rank={self.rank}{method}{control})"


def _require_room(rank: int | None, n_patches: int, width: int) -> None:
    if n_patches == 1:
        raise NotApplicableError("The model sees an image as one patch, which has no position.")
    if rank is not None:
        require_positive(rank=rank)
        if rank > (most := min(n_patches, width) - 1):
            raise NotApplicableError(
                f"{n_patches} patches of width {width} give a rank of at most {most}, not {rank}. "
                "Pass a lower rank."
            )


def _features(
    model: HookedViT, x: Pixels, options: CallOptions
) -> Float[Tensor, "batch rows columns d_model"]:
    features = model.patch_features(x, **options)
    if features.shape[1:3] != model.cfg.grid_of(*x.shape[2:]):
        raise NotApplicableError("An intervention resizes the images. Give fit a size= instead.")
    require_finite(features, "the output")
    return features


def _of_black_image(
    model: HookedViT, grid: tuple[int, int], interventions: Interventions
) -> Float[Tensor, "direction d_model"]:
    black = torch.zeros(1, 3, *(side * model.cfg.patch_size for side in grid), dtype=torch.uint8)
    x = normalize(black, model.cfg.transform)
    features = F.normalize(precise(_features(model, x, {"interventions": interventions})), dim=-1)
    cells = features.flatten(0, 2)
    if cells.std(0).norm() < _ROUNDING:
        raise NotApplicableError(
            "The patches of a black image all have the same features in this model, so they give "
            "no direction. Fit on photos."
        )
    return principal_directions(cells)


def _of_photos(
    model: HookedViT,
    images: Images,
    size: Size | None,
    interventions: Interventions,
    batch_size: int | None,
    seed: int,
) -> BiasStatistics:
    layout, n_rounds = model.cfg.layout_at(size), math.ceil(_MIN_PAIRS / len(images))
    batch_size = default_batch_size(model, layout) if batch_size is None else batch_size
    found = BiasStatistics(layout.grid, model.cfg.d_model, model.device)
    with progress_bar(n_rounds * len(images), "Fitting") as bar:
        for done in range(n_rounds):
            for x, batch in pixel_batches(model, images, batch_size, size=size):
                options: CallOptions = {"interventions": interventions, "image_ids": batch.ids}
                options["rows"] = BatchRows(batch.ids, len(images))
                offsets, features = [], []
                for step in (2 * done, 2 * done + 1):  # each of which has its own random draws
                    offsets.append(random_offsets(Draws(batch.ids, step), seed, layout.grid))
                    moved = rolled(x, offsets[-1] * model.cfg.patch_size, (1, 2))
                    features.append(_features(model, moved, options | {"step": step}))
                found.add(features[0], features[1], offsets[1] - offsets[0])
                bar.update(len(x))
    return found
