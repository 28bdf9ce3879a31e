"""`vi.train` beside a plain eager fp32 AdamW loop on a stock PyTorch ViT."""

import statistics
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import vitpe_interp as vi
from benchmarks.timing import floor, header, row

EPOCHS = 4  # the first is left out, and the rest give a median


class PlainViT(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.embed = nn.Conv2d(3, cfg.d_model, cfg.patch_size, cfg.patch_size)
        self.token = nn.Parameter(torch.zeros(1, 1, cfg.d_model))
        self.table = nn.Parameter(0.2 * torch.randn(1 + cfg.grid[0] * cfg.grid[1], cfg.d_model))
        block = nn.TransformerEncoderLayer(
            cfg.d_model, cfg.n_heads, cfg.d_mlp, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, cfg.n_layers, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.LayerNorm(cfg.d_model), nn.Linear(cfg.d_model, cfg.n_classes))

    def forward(self, x):
        patches = self.embed(x).flatten(2).mT
        stream = torch.cat([self.token.expand(len(x), -1, -1), patches], 1) + self.table
        return self.head(self.blocks(stream)[:, 0])


def plain_speed(pixels, labels, batch_size, device):
    model = PlainViT(vi.HookedViTConfig()).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    x = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    y = torch.from_numpy(labels).to(device)
    speeds = []
    for _ in range(EPOCHS):
        started = time.perf_counter()
        for ids in torch.randperm(len(x), device=device).split(batch_size):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x[ids]), y[ids])
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the GPU
        speeds.append(len(x) / (time.perf_counter() - started))
    return statistics.median(speeds[1:])


def training(images, device):
    """The 0.8M model on random pixels at batch 512. Only `vi.train` augments them."""
    n_images, batch_size = 1_536 if device == "cpu" else 51_200, vi.Recipe.batch_size
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (n_images, 32, 32, 3), dtype=np.uint8)
    labels = rng.integers(0, 10, n_images)
    noise = vi.load_images(pixels, labels=labels)

    header("Training", "img/s", "Ratio")
    plain = plain_speed(pixels, labels, batch_size, device)
    row("Plain fp32 AdamW loop, learned", f"{plain:,.0f}", "")
    for scheme in ("learned", "rope", "relative", "alibi"):
        model = vi.new_model(vi.HookedViTConfig(pos_encoding=scheme)).to(device)
        history = vi.train(model, noise, epochs=EPOCHS, batch_size=batch_size, progress=False)
        speed = history["images_per_second"][1:].median()
        title = f"`vi.train` in {model.cfg.provenance['recipe']['precision']}, {scheme}"
        row(title, f"{speed:,.0f}", f"{speed / plain:.2f}×")
    model, x = vi.HookedViT(vi.HookedViTConfig()).to(device), torch.zeros(1, 3, 32, 32)
    rate = 1 / floor(lambda: model(x).sum().backward())
    print(f"\nMatrix products alone would allow {rate:,.0f} img/s with learned position in fp32.")
