"""Train the decoder that `Stylize` ships with, on any folder of a few hundred photos.

    python scripts/train_stylize_decoder.py PHOTOS

Every tenth photo is held out, and the reconstruction error on those is printed at the end.
"""

import argparse
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torchvision.transforms import v2
from tqdm import trange

import vitpe_interp as vi
from vitpe_interp.interventions.stylize import DECODER_FILE, Decoder, Encoder, adain, moments
from vitpe_interp.storage import tensor_bytes

STEPS = 9000
RECONSTRUCTION_WEIGHT, STYLE_WEIGHT, SMOOTHNESS_WEIGHT = 30.0, 60.0, 0.5


def sample(photos, step):
    """By turns, details at their own scale, and whole photos shrunk to the size of CIFAR."""
    count, crop = (
        (8, v2.RandomResizedCrop(32, scale=(0.3, 1))) if step % 3 == 0 else (4, v2.RandomCrop(64))
    )
    crops = torch.stack([crop(photo) for photo in random.sample(photos, count)])
    # Shuffled channels give colours that are rare in photos and common in styles.
    crops = crops[:, torch.randperm(3)] if step % 2 else crops
    return (crops / 255).contiguous(memory_format=torch.channels_last)


def loss(encoder, decoder, pixels):
    """Reconstruct each image, and restyle it as its neighbour in the batch."""
    content = encoder(pixels)
    alpha = (2 * torch.rand(len(pixels), 1, 1, 1)).clamp(max=1)
    target = adain(content, moments(content).roll(1, 0), alpha)
    restored, styled = decoder(torch.cat([content, target])).chunk(2)
    reached = encoder(styled)
    reconstruction = (restored - pixels).square().mean(dim=(1, 2, 3)).sqrt().mean()
    content_error = ((reached - target) / decoder.std).square().mean()
    style_error = ((moments(reached) - moments(target)) / decoder.std).square().mean()
    roughness = styled.diff(dim=2).abs().mean() + styled.diff(dim=3).abs().mean()
    out_of_range = F.l1_loss(styled, styled.detach().clamp(0, 1))
    return (
        RECONSTRUCTION_WEIGHT * reconstruction
        + content_error
        + STYLE_WEIGHT * style_error
        + SMOOTHNESS_WEIGHT * roughness
        + out_of_range
    )


def train(encoder, photos, steps):
    decoder = Decoder().to(memory_format=torch.channels_last)
    features = torch.cat([encoder(sample(photos, 1)) for _ in range(32)])
    decoder.mean.copy_(features.mean(dim=(0, 2, 3)).view(-1, 1, 1))
    # Some of the stem's channels are always zero.
    decoder.std.copy_(features.std(dim=(0, 2, 3)).clamp(min=0.1).view(-1, 1, 1))

    # Muon takes matrices, so it is given flat views of the kernels and of their gradients.
    def flat(kernel):
        return kernel.detach().permute(0, 2, 3, 1).view(len(kernel), -1)

    kernels = {p: flat(p) for p in decoder.parameters() if p.ndim == 4}
    optimisers = [
        torch.optim.Muon(kernels.values(), lr=0.01, weight_decay=0.02, momentum=0.9),
        torch.optim.Adam([p for p in decoder.parameters() if p.ndim == 1], lr=1e-3),
    ]
    schedules = [torch.optim.lr_scheduler.LinearLR(o, 1, 0, steps) for o in optimisers]
    for step in trange(steps, mininterval=10):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(encoder, decoder, sample(photos, step))
        decoder.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(decoder.parameters(), 1.0)
        for kernel, matrix in kernels.items():
            matrix.grad = flat(kernel.grad)
        for stepper in (*optimisers, *schedules):
            stepper.step()
    return decoder


@torch.no_grad()
def psnr(encoder, decoder, photos, size):
    """The mean PSNR, in dB, of the reconstructions of `photos` at `size` pixels."""
    fit = v2.Compose([v2.Resize(size), v2.CenterCrop(size)])
    batches = (fit(photo)[None] / 255 for photo in photos)
    errors = [F.mse_loss(decoder(encoder(x)).clamp(0, 1), x) for x in batches]
    return -10 * torch.stack(errors).log10().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="anything that load_images takes")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--out", type=Path, default=DECODER_FILE)
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    read = v2.Compose([v2.Resize(256), v2.PILToTensor()])
    photos = [read(photo) for photo in vi.load_images(args.photos)]
    encoder = Encoder().to(memory_format=torch.channels_last)
    decoder = train(encoder, [photo for i, photo in enumerate(photos) if i % 10], args.steps)
    args.out.write_bytes(tensor_bytes(decoder.half().state_dict()))
    for size in (224, 32):
        decibels = psnr(encoder, decoder.float(), photos[::10], size)
        print(f"Held-out PSNR at {size} px: {decibels:.1f} dB")


if __name__ == "__main__":
    main()
