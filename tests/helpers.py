"""Small models and inputs that many tests share."""

import os
import socket
import subprocess
import sys

import numpy as np
import torch

import vitpe_interp as vi

SCHEMES = [
    "none",
    "learned",
    "factorized",
    "sincos",
    "sincos_1d",
    "rope",
    "rope_mixed",
    "relative_bias",
    "relative",
    "alibi",
    "conv",
    "semantic",
    "manifold",
]

_NO_CLASS_TOKEN = {"class_token": False, "pooling": "mean"}
# The options that set these families apart, for `small_model`.
ENCODERS = {
    "siglip": _NO_CLASS_TOKEN | {"pooling": "attention", "d_pool_mlp": 40},
    "aimv2": _NO_CLASS_TOKEN | {"norm": "rms", "gated_mlp": True, "ln_patch": True},
    "eva02": {
        "pos_encoding": ("learned", "rope"),
        "rope_style": "eva",
        "rope_grid": 5,
        "gated_mlp": True,
        "ln_attn": True,
        "ln_mlp": True,
    },
    "qwen": _NO_CLASS_TOKEN
    | {"pos_encoding": ("learned", "rope"), "rope_style": "qwen", "window": 2, "global_layers": [1]}
    | {"pooling": "merger", "d_merged": 24},
    "windows with a class token": {"window": 2, "pos_encoding": ("learned", "relative")},
}


def small_model(pos_encoding="learned", seed=0, **settings):
    """A model on a 3×4 grid with every parameter random, since zeros and unit gains hide errors."""
    sizes = {"image_size": (12, 16), "d_model": 32, "n_layers": 3, "n_heads": 2, "d_mlp": 48}
    cfg = vi.HookedViTConfig(pos_encoding=pos_encoding, **{**sizes, "n_classes": 5, **settings})
    model = vi.HookedViT(cfg).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith(("weight", "gain"))
            parameter.copy_(is_gain + 0.2 * torch.randn(parameter.shape, generator=generator))
    return model


def pixels(n=3, size=(12, 16), seed=1):
    return torch.randn(n, 3, *size, generator=torch.Generator().manual_seed(seed))


def noise_images(n=40, size=(12, 16), n_classes=5, seed=2):
    rng = np.random.default_rng(seed)
    array = rng.integers(0, 256, (n, *size, 3), dtype=np.uint8)
    return vi.load_images(array, labels=rng.integers(0, n_classes, n))


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def torchrun(*arguments):
    """Run two processes that talk over loopback, and return what they printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
