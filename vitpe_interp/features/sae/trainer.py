"""Training a TopK autoencoder. Only the encoder's forward product is dense."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.features.sae.sparse import ByFeature, combine, top_k
from vitpe_interp.matmul import linear

Rows = Float[Tensor, "token width"]


def train(batches: Iterator[Rows], d_sae: int, k: int, steps: int, lr: float) -> dict[str, Tensor]:
    sample = next(batches)
    while len(sample) < d_sae:
        sample = torch.cat([sample, next(batches)])
    centre = sample.mean(0)
    W_dec = F.normalize(sample[:d_sae] - centre, dim=1)
    scale = (sample - centre).norm(dim=1).median()
    W_enc, b_enc = 0.1 * W_dec, W_dec.new_zeros(d_sae)
    optimizer = torch.optim.Adam([W_enc, b_enc, W_dec], lr)
    for _ in range(steps):
        x = (next(batches) - centre) / scale
        scores = linear(x, W_enc, b_enc)
        features = top_k(scores, k)
        values = scores.gather(1, features).relu()
        error = combine(features, values, W_dec) - x
        slopes = (W_dec[features] @ error[..., None])[..., 0] * (values > 0)
        grouped = ByFeature.of(features, d_sae)
        W_dec.grad, W_enc.grad = grouped.collect(values, error), grouped.collect(slopes, x)
        b_enc.grad = grouped.collect(slopes, x.new_ones(len(x), 1))[:, 0]
        optimizer.step()
        W_dec /= W_dec.norm(dim=1, keepdim=True)
    return {"W_enc": W_enc.T, "b_enc": b_enc * scale, "W_dec": W_dec, "b_dec": centre}
