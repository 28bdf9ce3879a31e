"""Training a TopK autoencoder (Gao et al., 2024). Only the encoder's own product is dense."""

from collections.abc import Iterator
from itertools import islice

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.devices import fastest_float
from vitpe_interp.features.sae.buffer import Rows
from vitpe_interp.features.sae.sparse import ByFeature, combine, top_k
from vitpe_interp.matmul import linear
from vitpe_interp.metrics.regional import OUTLIER_RATIO
from vitpe_interp.streaming import progress_bar

_WARMUP, _COOLDOWN = 0.02, 0.7  # shares of the steps, over which the learning rate rises and falls
_ENCODER_RATE, _BIAS_RATE = 0.5, 0.1  # relative to the decoder's learning rate
_RARE = 0.01  # a feature that fires this much less often than the average one is restarted
_N_RESTARTS, _LAST_RESTART = 12, 0.6  # the rest of the steps let restarted features settle
_MIN_STEPS_TO_JUDGE = 20


class Trainer:
    """An autoencoder's weights and their optimiser.

    It works on tokens that are centred, and scaled to a median norm of 1, so that one learning
    rate suits every site. The gradients are written out, to keep them as sparse as the code.

    Args:
        sample: At least `d_sae` tokens. The features start as their directions.
        dtype: Of the products. The weights and the optimiser are in fp32.
    """

    def __init__(self, sample: Rows, d_sae: int, k: int, dtype: torch.dtype) -> None:
        self.k, self.dtype = k, dtype
        self.centre, self.scale = _centre_and_scale(sample)
        x = self._standardised(sample)
        self.W_dec = F.normalize(x[:d_sae], dim=1)
        self.W_enc = self.W_dec.clone()  # a row for each feature, like the decoder
        self.b_enc, self.b_dec = x.new_zeros(d_sae), x.new_zeros(x.shape[1])
        # Features that start alike all fire together, and their sum would overshoot.
        others = F.normalize(x[-1024:], dim=1)
        guess = combine(*self._encode(others.to(dtype)), self.W_dec.to(dtype)).float()
        self.W_enc *= (guess * others).sum() / guess.square().sum()
        groups = [
            {"params": [self.W_dec], "rate": 1.0},
            {"params": [self.W_enc], "rate": _ENCODER_RATE},
            {"params": [self.b_enc, self.b_dec], "rate": _BIAS_RATE},
        ]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        self.firings = x.new_zeros(d_sae)  # since the last restart

    def _standardised(self, tokens: Rows) -> Rows:
        return (tokens - self.centre).div_(self.scale)

    def _encode(self, x: Rows) -> tuple[Int[Tensor, "token k"], Float[Tensor, "token k"]]:
        scores = linear(x, self.W_enc.to(self.dtype), self.b_enc.to(self.dtype))
        # Positive floats have the order of their bits, and integers are compared faster.
        features = top_k(scores.view(torch.int16 if scores.itemsize == 2 else torch.int32), self.k)
        return features, scores.gather(1, features).relu_()

    def set_gradients(self, tokens: Rows) -> Rows:
        """Differentiate half the squared error of `tokens`, and return their weighted errors."""
        x = self._standardised(tokens)
        features, values = self._encode(inputs := x.to(self.dtype))
        with torch.enable_grad():
            leaf = values.clone().requires_grad_()
            decoded = combine(features, leaf, self.W_dec.to(self.dtype))
        # An outlier counts as if it had been shrunk to the limit, or a few would drown the rest.
        excess = (x.norm(dim=1, keepdim=True) / OUTLIER_RATIO).clamp_(min=1)
        errors = (self.b_dec - x).add_(decoded).div_(excess.square())
        rounded, fired = errors.to(self.dtype), values.sign()
        slopes = torch.autograd.grad(decoded, leaf, rounded)[0] * fired
        code = ByFeature.of(features, len(self.W_dec))
        self.W_dec.grad, self.b_dec.grad = code.collect(values, rounded).float(), errors.sum(0)
        self.W_enc.grad = code.collect(slopes, inputs).float()
        self.b_enc.grad = code.total(slopes.float())
        self.firings += code.total(fired.float())
        return errors

    def update(self, lr: float) -> None:
        """Take one step along the gradients, and give each direction a norm of 1 again."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["rate"]
        self.optimizer.step()
        F.normalize(self.W_dec, dim=1, out=self.W_dec)

    def restart_rare_features(self, errors: Rows) -> None:
        """Point the features that have hardly fired at what the others explain worst."""
        is_rare = self.firings < _RARE * self.firings.mean()
        rare = is_rare.nonzero()[: len(errors), 0]
        worst = errors.norm(dim=1).topk(len(rare)).indices
        self.W_dec[rare] = F.normalize(-errors[worst], dim=1)
        self.W_enc[rare] = self.W_dec[rare] * self.W_enc[~is_rare].norm(dim=1).median()
        self.b_enc[rare] = self.b_enc[~is_rare].median()
        self.firings.zero_()

    def weights(self) -> dict[str, Tensor]:
        """As `SAE` holds them: for raw tokens, and with `b_dec` subtracted before the encoder."""
        return {
            "W_enc": self.W_enc.detach().T,
            "b_enc": self.scale * (self.b_enc + self.W_enc @ self.b_dec),
            "W_dec": self.W_dec.detach(),
            "b_dec": self.centre + self.scale * self.b_dec,
        }


def _centre_and_scale(sample: Rows) -> tuple[Float[Tensor, " width"], Float[Tensor, ""]]:
    """The mean of the tokens that are no outliers, and the median distance from it."""
    distances = (sample - sample.median(0).values).norm(dim=1)
    if not distances.any():
        raise ValueError("Every token at this site is the same, so there is nothing to fit.")
    centre = sample[distances <= OUTLIER_RATIO * distances[distances > 0].median()].mean(0)
    return centre, (sample - centre).norm(dim=1)[distances > 0].median()


def default_lr(width: int, steps: int) -> float:
    """A step moves a unit vector's entries by a like share at any width; long runs need less."""
    return float(0.2 / (width * max(250, steps) / 1000) ** 0.5)


@torch.no_grad()
def train(
    batches: Iterator[Rows], d_sae: int, k: int, steps: int, lr: float, progress: bool
) -> dict[str, Tensor]:
    """The weights of an autoencoder after `steps` of `batches`. A few more batches start it."""
    with progress_bar(steps, "Fitting", progress, unit="step") as bar:
        first = next(batches)
        sample = torch.cat([first, *islice(batches, (d_sae + 1024) // len(first))])
        trainer = Trainer(sample, d_sae, k, fastest_float(sample.device))
        period = max(_MIN_STEPS_TO_JUDGE, int(_LAST_RESTART * steps / _N_RESTARTS))
        for step in range(1, steps + 1):
            errors = trainer.set_gradients(next(batches))
            rising, falling = step / (_WARMUP * steps), (steps + 1 - step) / (_COOLDOWN * steps)
            trainer.update(lr * min(rising, 1, falling))
            if step % period == 0 and step <= _LAST_RESTART * steps:
                trainer.restart_rare_features(errors)
            bar.update()
    return trainer.weights()
