"""Autoencoders and tokens that the tests share."""

import torch
from torch.nn import functional as F

import vitpe_interp as vi


def random_sae(site="resid_pre", layer=1, d_in=32, d_sae=96, k=6, seed=0, **settings):
    """One with every weight random, since zero biases and unit norms hide errors."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"W_enc": (d_in, d_sae), "b_enc": (d_sae,), "W_dec": (d_sae, d_in), "b_dec": (d_in,)}
    weights = {
        name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()
    }
    return vi.SAE(weights, k, site, layer, **settings)


def dense_codes(tokens, W_enc, b_enc, b_dec, k):
    """The textbook formula."""
    scores = ((tokens - b_dec) @ W_enc + b_enc).relu()
    return scores * (scores >= scores.topk(k).values[..., -1:])


def planted_directions(n_features=64, width=32):
    return F.normalize(torch.randn(n_features, width, generator=torch.Generator().manual_seed(0)))


def planted_tokens(directions, n_tokens, generator, k=3):
    """Each is an offset plus `k` of the `directions`, with weights from 1 to 2."""
    chosen = torch.rand(n_tokens, len(directions), generator=generator).topk(k).indices
    weights = 1 + torch.rand(n_tokens, k, 1, generator=generator)
    return 5 + (weights * directions[chosen]).sum(1)
