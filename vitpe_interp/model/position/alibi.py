"""ALiBi (Press et al., 2022) in two dimensions: a fixed penalty on distance."""

import torch

from vitpe_interp.model.position.scheme import Heads, Pairs, Positions, PositionScheme


class Alibi(PositionScheme, name="alibi"):
    """The bias is -slope · Euclidean distance, with slope 2^(-8h/H) for head h = 1 … H."""

    has_axes = True

    def bias(self, at: Positions, q: Heads, k: Heads) -> Pairs:
        n_heads = self.cfg.n_heads
        slopes = self.cfg.alibi_slopes or [2 ** (-8 * (h + 1) / n_heads) for h in range(n_heads)]
        # Filled on the device, since a CUDA graph cannot copy from the host.
        slope = torch.stack([at.gain.new_full((1, 1), value) for value in slopes])
        d_row, d_column = at.offsets()[:, None].unbind(-1)
        row_gain, column_gain = at.axis_gain[..., None, None].unbind()
        squared = (row_gain * d_row).square() + (column_gain * d_column).square()
        # The floor gives zero distance a gradient of zero, not NaN.
        return -slope * squared.clamp(min=1e-30).sqrt()
