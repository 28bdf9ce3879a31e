"""From another library's state dict to ours, by a table of where it keeps each part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from vitpe_interp.config import HookedViTConfig, Preprocessing, height_width
from vitpe_interp.precision import widened

Weights = dict[str, Tensor]


def unsupported(option: str, value: object) -> ValueError:
    """The error for an option that changes the computation in a way that we do not implement."""
    return ValueError(f"{option}={value!r} is not supported.")


def with_own_preprocessing(cfg: HookedViTConfig, own: Preprocessing) -> HookedViTConfig:
    """`cfg` with its checkpoint's preprocessing, less an edge that is narrower than a patch."""
    height, width = height_width(own.crop or own.resize)
    over = height % cfg.patch_size, width % cfg.patch_size
    read = height - over[0], width - over[1]
    if any(over) and read == height_width(cfg.image_size):
        own = replace(own, crop=read, overhang=over)
    return cfg.with_preprocessing(own)


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def listed(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class Stored:
    """A state dict that checks what is taken from it, and knows what was not."""

    def __init__(self, tensors: Mapping[str, Tensor], absent: Sequence[str]) -> None:
        self.left = dict(tensors)
        self.absent = absent

    def take(self, key: str, *shape: int) -> Tensor:
        if key not in self.left:
            if matches(key, self.absent):
                return torch.zeros(shape)
            raise ValueError(f"The weight {key} is missing.")
        tensor = self.left.pop(key)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise ValueError(
                f"The weight {key} is {tensor.dtype} of shape {tuple(tensor.shape)}, where the "
                f"config calls for floating point of shape {shape}."
            )
        return tensor.detach().cpu()

    def affine(self, names: Sequence[str], *shape: int) -> tuple[Tensor, Tensor]:
        """The weight and bias of one module, or of several that share the rows between them."""
        rows = shape[0] // len(names)
        stems = [name if name.endswith("_") else f"{name}." for name in names]  # `in_proj_weight`
        weights = [self.take(f"{stem}weight", rows, *shape[1:]) for stem in stems]
        biases = [self.take(f"{stem}bias", rows) for stem in stems]
        return (weights[0] if len(names) == 1 else torch.cat(weights)), torch.cat(biases)


@dataclass(frozen=True, kw_only=True)
class PoolLayout:
    """A family's name for each part of its attention pooling.

    Attributes:
        qkv: One fused projection of the query, keys and values.
        q: Without that, the query's own projection, if it has one.
        kv: And that of the keys and values, fused or apart.
    """

    query: str
    qkv: str = ""
    q: str = ""
    kv: tuple[str, ...] = ()
    out: str
    ln: str = ""
    up: str = ""
    down: str = ""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A family's name for each of our parts. Parts that a config does not have are not read.

    Attributes:
        n_frames: How many equal frames a patch projection made for video takes an image as.
        block: What precedes the names from `ln1` to `gains`, with `{}` for the layer.
        qkv: One fused projection, or three.
        up: One projection; in a gated MLP the activated one and the linear one, fused or apart.
        table_skips_registers: Whether the position table has no rows for the registers.
        merger: The two maps of a merger.
        head: One head, or DeiT's two, whose logits are averaged.
        position: Reads the weights of position schemes other than `learned`.
        absent: Patterns of the biases that the model does not have. They become zeros.
        unused: Patterns of the keys that play no part in what we compute.
    """

    patch_embed: str
    n_frames: int | None = None
    ln_patch: str = ""
    class_token: str = ""
    distillation_token: str = ""
    registers: str = ""
    token_axes: tuple[int, ...] = (1, 1)
    table: str = ""
    table_axes: tuple[int, ...] = (1,)
    table_skips_registers: bool = False
    ln_pre: str = ""

    block: str
    ln1: str
    qkv: tuple[str, ...]
    ln_attn: str = ""
    out: str
    ln2: str
    up: tuple[str, ...]
    ln_mlp: str = ""
    down: str
    gains: tuple[str, ...] = ()

    ln_final: str = ""
    pool: PoolLayout | None = None
    merger: tuple[str, ...] = ()
    head: tuple[str, ...] = ()
    projection: str = ""
    position: Callable[[HookedViTConfig, Stored], Weights] | None = None
    absent: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


def convert(cfg: HookedViTConfig, layout: Layout, tensors: Mapping[str, Tensor]) -> Weights:
    """Our state dict. A key that is missing, misshapen or left over is an error."""
    stored = Stored(tensors, layout.absent)
    weights = _embedding(cfg, layout, stored)
    for layer in range(cfg.n_layers):
        block = _block(cfg, layout, stored, layout.block.format(layer))
        weights |= {f"blocks.{layer}.{key}": tensor for key, tensor in block.items()}
    weights |= _readout(cfg, layout, stored)
    if layout.position is not None:
        weights |= layout.position(cfg, stored)
    if extra := [key for key in stored.left if not matches(key, layout.unused)]:
        raise ValueError(f"The architecture has no place for these weights: {listed(extra)}.")
    return weights


def _module(name: str, parameters: Iterable[Tensor]) -> Weights:
    return dict(zip((f"{name}.weight", f"{name}.bias"), parameters, strict=True))


def _norm(cfg: HookedViTConfig, stored: Stored, ours: str, theirs: str, width: int = 0) -> Weights:
    width = width or cfg.d_model
    if cfg.norm == "rms":
        return {f"{ours}.weight": stored.take(f"{theirs}.weight", width)}
    return _module(ours, stored.affine([theirs], width))


def _embedding(cfg: HookedViTConfig, layout: Layout, stored: Stored) -> Weights:
    width, patch = cfg.d_model, cfg.patch_size
    frames = () if layout.n_frames is None else (layout.n_frames,)
    kernel, bias = stored.affine([layout.patch_embed], width, 3, *frames, patch, patch)
    still = widened(kernel).sum(2) if frames else kernel
    weights = _module("patch_embed", (still.flatten(1), bias))
    if cfg.ln_patch:
        weights |= _norm(cfg, stored, "ln_patch", layout.ln_patch)

    tokens = [torch.empty(0, width, dtype=kernel.dtype)]
    if cfg.class_token:
        tokens.append(stored.take(layout.class_token, *layout.token_axes, width))
    if cfg.distillation_token:
        tokens.append(stored.take(layout.distillation_token, *layout.token_axes, width))
    if cfg.n_registers:
        tokens.append(stored.take(layout.registers, 1, cfg.n_registers, width))
    weights["prefix_tokens"] = torch.cat([token.reshape(-1, width) for token in tokens])

    if "learned" in cfg.schemes:
        n_skipped = cfg.n_registers if layout.table_skips_registers else 0
        n_prefix = cfg.n_prefix - n_skipped if cfg.prefix_position == "learned" else 0
        n_rows = n_prefix + cfg.stored_grid[0] * cfg.stored_grid[1]
        table = stored.take(layout.table, *layout.table_axes, n_rows, width).reshape(-1, width)
        rows = [table[:n_prefix], table.new_zeros(n_skipped, width), table[n_prefix:]]
        weights["position.schemes.learned.table"] = torch.cat(rows)
    if cfg.ln_pre:
        weights |= _norm(cfg, stored, "ln_pre", layout.ln_pre)
    return weights


def _block(cfg: HookedViTConfig, layout: Layout, stored: Stored, prefix: str) -> Weights:
    width, hidden = cfg.d_model, cfg.d_mlp

    def affine(names: Sequence[str], *shape: int) -> tuple[Tensor, Tensor]:
        return stored.affine([prefix + name for name in names], *shape)

    weights = {
        **_norm(cfg, stored, "ln1", prefix + layout.ln1),
        **_module("attn.qkv", affine(layout.qkv, 3 * width, width)),
        **_module("attn.out", affine([layout.out], width, width)),
        **_norm(cfg, stored, "ln2", prefix + layout.ln2),
        **_module("mlp.down", affine([layout.down], width, hidden)),
    }
    ours = ["mlp.up", "mlp.linear"] if cfg.gated_mlp else ["mlp.up"]
    weight, bias = affine(layout.up, len(ours) * hidden, width)
    for name, *parameters in zip(ours, weight.split(hidden), bias.split(hidden), strict=True):
        weights |= _module(name, parameters)
    if cfg.ln_attn:
        weights |= _norm(cfg, stored, "attn.ln", prefix + layout.ln_attn)
    if cfg.ln_mlp:
        weights |= _norm(cfg, stored, "mlp.ln", prefix + layout.ln_mlp, hidden)
    if cfg.layer_scale:
        for name, theirs in zip(("attn_gain", "mlp_gain"), layout.gains, strict=True):
            weights[name] = stored.take(prefix + theirs, width)
    return weights


def _attention_pool(cfg: HookedViTConfig, layout: PoolLayout, stored: Stored) -> Weights:
    width, hidden = cfg.d_model, cfg.d_pool_mlp
    query = stored.take(layout.query, 1, 1, width).flatten()
    q = stored.affine([layout.q], width, width) if layout.q else None
    if layout.qkv:
        weight, bias = stored.affine([layout.qkv], 3 * width, width)
        q, kv = (weight[:width], bias[:width]), (weight[width:], bias[width:])
    else:
        kv = stored.affine(layout.kv, 2 * width, width)
    if q is not None:  # the query is the same for every image, so it is projected once, here
        query = widened(q[0]) @ widened(query) + q[1]
    weights = {"pool.query": query} | _module("pool.kv", kv)
    weights |= _module("pool.out", stored.affine([layout.out], width, width))
    if hidden:
        weights |= _norm(cfg, stored, "pool.ln", layout.ln)
        weights |= _module("pool.up", stored.affine([layout.up], hidden, width))
        weights |= _module("pool.down", stored.affine([layout.down], width, hidden))
    return weights


def _readout(cfg: HookedViTConfig, layout: Layout, stored: Stored) -> Weights:
    weights: Weights = {}
    if cfg.ln_final:
        weights |= _norm(cfg, stored, "ln_final", layout.ln_final)
    if cfg.pooling == "attention":
        assert layout.pool is not None
        weights |= _attention_pool(cfg, layout.pool, stored)
    width = cfg.d_model * (2 if cfg.pooling == "class_and_mean" else 1)
    if cfg.pooling == "merger":
        hidden, width = cfg.merge_size**2 * cfg.d_model, cfg.d_merged or cfg.d_model
        weights |= _module("pool.up", stored.affine(layout.merger[:1], hidden, hidden))
        weights |= _module("pool.down", stored.affine(layout.merger[1:], width, hidden))
    if cfg.pooling == "distilled":
        # The mean of two heads is one head on the two tokens side by side. With no heads, the
        # features are the mean of the two tokens.
        heads = [
            stored.affine([name], cfg.n_classes, width)
            if cfg.n_classes
            else (torch.eye(width), torch.zeros(width))
            for name in layout.head
        ]
        weight, bias = torch.cat([w for w, _ in heads], 1), widened(heads[0][1]) + heads[1][1]
        weights |= _module("head" if cfg.n_classes else "projection", (weight / 2, bias / 2))
    elif cfg.n_classes:
        weights |= _module("head", stored.affine(layout.head, cfg.n_classes, width))
    elif cfg.d_projection:
        weights |= _module(
            "projection", stored.affine([layout.projection], cfg.d_projection, width)
        )
    return weights
