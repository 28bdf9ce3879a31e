"""The linear map of every layer."""

from contextvars import ContextVar

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.matmul import linear
from vitpe_interp.precision import widened

# Off while a whole model is built, which then loads its weights or draws them in a fixed order.
draws_weights = ContextVar("draws_weights", default=True)


class Linear(nn.Module):
    """Computes in the precision of its weight."""

    def __init__(self, d_in: int, d_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(d_out, d_in))
        self.bias = nn.Parameter(torch.zeros(d_out))
        if draws_weights.get():
            self.draw()

    def draw(self, std: float = 0.02) -> None:
        nn.init.trunc_normal_(self.weight, std=std)

    def forward(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        if not torch.is_autocast_enabled(x.device.type):
            x = x.to(self.weight.dtype)
        return linear(x, self.weight, self.bias)


class CosineHead(Linear):
    """A `Linear` of its input scaled to unit length."""

    def forward(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        return super().forward(F.normalize(widened(x), dim=-1))
