"""`SAE`: the TopK sparse autoencoder."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self, final

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.data.load import load_images
from vitpe_interp.features.sae.buffer import TokenBuffer
from vitpe_interp.features.sae.quality import Quality
from vitpe_interp.features.sae.site import Tokens
from vitpe_interp.features.sae.sparse import top_k
from vitpe_interp.features.sae.splice import Autoencoder, Codes, Vectors
from vitpe_interp.features.sae.trainer import train
from vitpe_interp.matmul import linear
from vitpe_interp.precision import widened
from vitpe_interp.vit import HookedViT


@final
@dataclass(frozen=True, eq=False)
class SAE(Autoencoder):
    """A sparse autoencoder that writes each token as a sum of at most k features."""

    weights: Mapping[str, Tensor] = field(repr=False)
    k: int
    site: str
    layer: int | None = None
    _: KW_ONLY
    tokens: Tokens = "patches"
    name: str = "sae"
    quality: Quality | None = None

    @classmethod
    def fit(
        cls,
        model: HookedViT,
        images: Any,
        site: str = "resid_pre",
        layer: int | None = None,
        *,
        k: int = 32,
        expansion: int = 4,
        steps: int = 1000,
        batch_size: int = 1024,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        fitting, held_out = load_images(images).split(0.1, seed)
        buffer = TokenBuffer(model, fitting, site, layer, batch_size=batch_size, reuse=4, seed=seed)
        sae = cls(train(buffer, expansion * buffer.width, k, steps, 1e-3), k, site, layer)
        return replace(sae, quality=sae.evaluate(model, held_out))

    @property
    def W_dec(self) -> Float[Tensor, "d_sae d_in"]:
        return self.weights["W_dec"]

    @property
    def d_in(self) -> int:
        return self.W_dec.shape[1]

    @property
    def d_sae(self) -> int:
        return self.W_dec.shape[0]

    def encode(self, tokens: Vectors) -> Codes:
        self._require_width(tokens.shape[-1], "the input")
        x = widened(tokens).reshape(-1, self.d_in)
        W_enc, b_enc, b_dec = (self.weights[name].to(x) for name in ("W_enc", "b_enc", "b_dec"))
        scores = linear(x - b_dec, W_enc.T, b_enc)
        features = top_k(scores.detach(), self.k)
        codes = torch.zeros_like(scores).scatter_(1, features, scores.gather(1, features).relu())
        return codes.view(*tokens.shape[:-1], self.d_sae)

    def decode(self, codes: Codes) -> Vectors:
        codes = widened(codes)
        return linear(codes, self.W_dec.to(codes).T, self.weights["b_dec"].to(codes))
