"""Whether a unit keeps to the same cells from image to image, as a bet that chance cannot win.

Before each image, a unit stakes a share of its wealth on its map there resembling the sum of its
earlier maps, and wins or loses in proportion to their cosine. If the cells are interchangeable, as
shuffled ones are, that cosine has mean zero. The final wealth then has mean 1: it is an e-value.

That holds whatever the activations' distribution, and however cells go together inside an image,
as those of one attention window do. No image can do more than double the wealth, so one huge
activation proves nothing.
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.precision import precise

# The wealth is split equally among these stakes. Small ones win on weak effects in many images.
_STAKES = (0.1, 0.5, 0.95)
_ROUNDING = 1e-4  # a map that varies by less than this share of its level holds only rounding
_TINY = 1e-30  # fp32 cannot be trusted with a sum of squares below this

_PerUnit = Float[Tensor, " unit"]


class Bets:
    """The wealth of each unit at one point.

    Attributes:
        shapes: The sum of each unit's maps, each centred and scaled to length 1, as (cell, unit).
    """

    def __init__(self, like: Float[Tensor, "cell unit"]) -> None:
        self.shapes = torch.zeros_like(like)
        self._squared_length = precise(like.new_zeros(like.shape[1]))
        self._stakes = self._squared_length.new_tensor(_STAKES)[:, None]
        self._log_wealth = self._stakes * self._squared_length

    def settle(
        self, centred: Float[Tensor, "cell unit"], squares: _PerUnit, mean: _PerUnit
    ) -> None:
        """Bet on one image, given its maps less their `mean`, and their sums of `squares`."""
        varies = squares > (len(centred) * (_ROUNDING * mean).square()).clamp_min(_TINY)
        scale = squares.rsqrt().where(varies, 0)
        overlap = precise((self.shapes * centred).sum(0) * scale)
        # A length under 1 is left by maps that cancel. Dividing by it would bet on rounding.
        cosine = (overlap * self._squared_length.clamp_min(1).rsqrt()).clamp(-1, 1)
        self._log_wealth += (self._stakes * cosine).log1p()
        self._squared_length += 2 * overlap + precise(varies)
        self.shapes.addcmul_(centred, scale)

    def log_e_values(self) -> np.ndarray:
        """The natural logarithm of each unit's wealth, which began at 1."""
        return (self._log_wealth.logsumexp(0) - math.log(len(_STAKES))).numpy(force=True)


def q_values(log_e_values: np.ndarray) -> np.ndarray:
    """For each unit, the lowest false discovery rate at which it is a discovery.

    This is Benjamini and Hochberg's procedure on 1/e, which for e-values holds under any
    dependence between the units (Wang and Ramdas, 2022).
    """
    order, n_units = np.argsort(log_e_values), len(log_e_values)  # from the least evidence up
    rates = np.exp(-log_e_values[order].clip(min=0)) * n_units / np.arange(n_units, 0, -1)
    return np.asarray(np.minimum.accumulate(rates)[np.argsort(order)].clip(max=1))


def fewest_images(n_units: int, rate: float) -> int:
    """How many images one perfectly positional unit among `n_units` needs, to be discovered."""
    return 1 + math.ceil(math.log(len(_STAKES) * n_units / rate, 1 + max(_STAKES)))
