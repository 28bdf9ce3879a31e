"""Conditional position (CPVT; Chu et al., 2023): a convolution whose padding shows the border."""

import einops
from torch import nn

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.model.position.scheme import Positions, PositionScheme, Stream, Table


class Conv(PositionScheme, name="conv"):
    """After block 0, adds a zero-padded depthwise 3×3 convolution of the patch grid."""

    reads_positions = False

    def __init__(self, cfg: HookedViTConfig) -> None:
        super().__init__(cfg)
        self.conv = nn.Conv2d(cfg.d_model, cfg.d_model, 3, padding=1, groups=cfg.d_model)

    def acts_in(self, layer: int) -> bool:
        return layer == 0

    def stream(self, at: Positions, resid: Stream) -> Table:
        patches = resid[:, self.cfg.n_prefix :]
        image = einops.rearrange(patches, "b (row col) d -> b d row col", row=at.grid[0])
        added: Table = einops.rearrange(self.conv(image), "b d row col -> b (row col) d")
        return added
