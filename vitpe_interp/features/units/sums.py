"""What is kept of the units at one point, as the images go by."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.features.units.evidence import Bets
from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.precision import precise

N_PHOTOS = 6  # for each unit

_Image = Float[Tensor, "cell unit"]


class _Maps:
    """Each unit's mean in each cell. Images are taken one by one, so that each stays in cache."""

    def __init__(self, first: Activation) -> None:
        like, self.grid = first.patches[0], first.grid
        what = f"Keeping the maps of {first.hook.name}"
        require_memory(6 * like.nbytes, like.device, what, "Ask for fewer layers.")
        self.total, self.n_images = torch.zeros_like(like), 0

    def add(self, activation: Activation) -> None:
        for patches, image in zip(activation.patches, activation.batch.ids, strict=True):
            self.total += patches
            self.n_images += 1
            self._add(patches, image)

    def _add(self, patches: _Image, image: Tensor) -> None:
        raise NotImplementedError

    def on_grid(self, values: _Image) -> Float[Tensor, "unit rows columns"]:
        return values.cpu().T.reshape(-1, *self.grid)

    def maps(self) -> Float[Tensor, "unit rows columns"]:
        return self.on_grid(self.total / self.n_images)


class IntactSums(_Maps):
    """The maps, and each unit's strongest photos: at most one from each of the `groups`."""

    def __init__(self, first: Activation, groups: np.ndarray) -> None:
        super().__init__(first)
        self.peaks = self.total.new_zeros(N_PHOTOS, self.total.shape[1])
        self.photos = torch.full_like(self.peaks, -1, dtype=torch.long)
        self._groups = torch.as_tensor(groups).to(self.peaks.device)

    def _add(self, patches: _Image, image: Tensor) -> None:
        peak = torch.maximum(patches.amax(0), -patches.amin(0))
        is_rival = (self._groups[self.photos] == self._groups[image[None]]) & (self.photos >= 0)
        slot = self.peaks.masked_fill(is_rival, -1).min(0, keepdim=True).indices
        held = self.peaks.gather(0, slot)
        self.photos.scatter_(0, slot, self.photos.gather(0, slot).where(held >= peak, image))
        self.peaks.scatter_(0, slot, torch.maximum(held, peak))

    def strongest(self) -> tuple[np.ndarray, np.ndarray]:
        """The photos' indices (-1 for none) and their peak magnitudes, as (unit, photo), sorted."""
        peaks, order = self.peaks.cpu().T.sort(descending=True, stable=True)
        return self.photos.cpu().T.gather(1, order).numpy(), peaks.numpy()


class PermutedSums(_Maps):
    """The maps, the bets on them, and each unit's size."""

    def __init__(self, first: Activation) -> None:
        super().__init__(first)
        self.bets = Bets(self.total)
        self._moments = precise(self.total.new_zeros(3, self.total.shape[1]))
        self._gains = precise(self.total.new_zeros(()))

    def add_gains(self, gains: Float[Tensor, " batch"]) -> None:
        self._gains += precise(gains).sum()

    @property
    def gain(self) -> float:
        """The mean of what `add_gains` was given."""
        return float(self._gains) / self.n_images

    def _add(self, patches: _Image, image: Tensor) -> None:
        mean = patches.mean(0)
        centred = patches - mean
        squares = (centred * centred).sum(0)
        self.bets.settle(centred, squares, mean)
        firing = torch.gt(patches, 0, out=centred).mean(0)
        self._moments += precise(torch.stack([squares / len(patches), mean.square(), firing]))

    def statistics(self) -> np.ndarray:
        """Rows of: the map's variance, that within an image, the mean square, and firing."""
        within, squared_mean, firing = np.asarray(self._moments.cpu()) / self.n_images
        raw = np.asarray(self.maps()).var((1, 2), dtype=np.float64)
        # A mean over n images keeps 1/n of the variance that is not the map's.
        of_map = ((self.n_images * raw - within) / (self.n_images - 1)).clip(0, within)
        return np.stack([of_map, within, within + squared_mean, firing])
