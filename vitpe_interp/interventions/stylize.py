"""Style transfer by adaptive instance normalisation (AdaIN; Huang and Belongie, 2017).

The original encodes with VGG-19. Here the encoder is the start of a ResNet-18, and the decoder
is trained by scripts/train_stylize_decoder.py.
"""

from functools import cache
from pathlib import Path
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.devices import fp32_convolutions
from vitpe_interp.storage import read_tensors

ENCODER_NAME = "resnet18.a1_in1k"
DECODER_FILE = Path(__file__).with_name("stylize_decoder.safetensors")
N_FEATURES = 128
# Features take about 10 times the memory of their pixels, so a large batch is restyled in parts.
_PIXELS_AT_ONCE = 2**18

Pixels = Float[Tensor, "batch 3 height width"]
Features = Float[Tensor, "batch feature rows columns"]
Moments = Float[Tensor, "batch 2 feature 1 1"]


@final
class Encoder(nn.Module):
    """Pixels in [0, 1] to the features of ResNet-18's stem and first stage, at half the size.

    The max-pool between the two is left out, since what it drops cannot be decoded.
    """

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        import timm

        super().__init__()
        resnet: Any = timm.create_model(ENCODER_NAME, pretrained=True)
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1)
        self.stage = resnet.layer1
        # Zeros around the image would be encoded as an edge.
        resnet.conv1.padding_mode = "replicate"
        expected = resnet.pretrained_cfg
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(expected[name]).view(3, 1, 1))
        self.eval().requires_grad_(False)

    @fp32_convolutions()
    def forward(self, pixels: Pixels) -> Features:
        shallow = self.stem((pixels - self.mean) / self.std)
        return torch.cat([shallow, self.stage(shallow)], dim=1)


@final
class Decoder(nn.Module):
    """The encoder's features to pixels. `mean` and `std` standardise each feature."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        width = 64
        self.register_buffer("mean", torch.zeros(N_FEATURES, 1, 1))
        self.register_buffer("std", torch.ones(N_FEATURES, 1, 1))
        self.read = nn.Conv2d(N_FEATURES, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(width, width, 3, padding=1),
            )
            for _ in range(2)
        )
        self.write = nn.Conv2d(width, 3 * 2 * 2, 3, padding=1)

    @fp32_convolutions()
    def forward(self, features: Features) -> Pixels:
        stream = self.read((features - self.mean) / self.std)
        for block in self.blocks:
            stream = stream + block(stream)
        return F.pixel_shuffle(self.write(stream), 2).float() / 4 + 0.5


def moments(features: Features) -> Moments:
    """The mean and the deviation of each feature over each image."""
    features = features.float()
    mean = features.mean(dim=(2, 3), keepdim=True)
    variance = (features - mean).square().mean(dim=(2, 3), keepdim=True)
    return torch.stack([mean, (variance + 1e-5).sqrt()], dim=1)


def adain(
    content: Features, style: Moments, alpha: float | Float[Tensor, "batch 1 1 1"]
) -> Features:
    """Give `content` the moments of `style`, and blend that with `content` by `alpha`."""
    mean, std = moments(content).unbind(1)
    style_mean, style_std = style.unbind(1)
    gain = 1 + alpha * (style_std / std - 1)
    shift = mean + alpha * (style_mean - mean) - gain * mean
    return torch.addcmul(shift, content, gain)


@cache
def networks(device: torch.device) -> tuple[Encoder, Decoder]:
    """The pretrained pair, frozen, in fp32."""
    # Loading must not move the caller's generator, nor cache weights that autograd refuses.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        decoder = Decoder().requires_grad_(False)
        decoder.load_state_dict(read_tensors(DECODER_FILE))
        return Encoder().to(device), decoder.to(device)


def restyle(pixels: Pixels, styles: Moments, alpha: float) -> Pixels:
    """Encode each image, move its features toward its style's moments, and decode."""
    encoder, decoder = networks(pixels.device)
    height, width = pixels.shape[2:]
    count = max(1, _PIXELS_AT_ONCE // (height * width))
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    parts = [
        decoder(adain(encoder(part), style, alpha))
        for part, style in zip(pixels.split(count), styles.split(count), strict=True)
    ]
    return torch.cat(parts)[:, :, :height, :width].clamp(0, 1)  # an odd side comes back 1 longer
