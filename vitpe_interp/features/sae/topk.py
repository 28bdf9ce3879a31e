"""`SAE`: the TopK sparse autoencoder."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, Self, final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.cache.recorder import Device
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images, require_held_out
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import require_positive
from vitpe_interp.features.sae.buffer import CAPACITY, TokenBuffer
from vitpe_interp.features.sae.files import read_folder, write_folder
from vitpe_interp.features.sae.quality import Quality, evaluate
from vitpe_interp.features.sae.site import Tokens, origin, require_origin
from vitpe_interp.features.sae.sparse import top_k
from vitpe_interp.features.sae.splice import Autoencoder, Codes, Vectors
from vitpe_interp.features.sae.trainer import default_lr, train
from vitpe_interp.hooks.intervention import Edits, Interventions
from vitpe_interp.interventions.identity import ModelIdentity
from vitpe_interp.matmul import linear
from vitpe_interp.memory import require_memory
from vitpe_interp.model.call import resolve
from vitpe_interp.precision import widened
from vitpe_interp.storage import StrPath
from vitpe_interp.vit import HookedViT, require_model

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 256


@final
@dataclass(frozen=True, eq=False)
class SAE(Autoencoder):
    """A sparse autoencoder, which writes each token as a sum of at most `k` features.

    The codes are `TopK(ReLU((x - b_dec) @ W_enc + b_enc))`, and they decode to
    `codes @ W_dec + b_dec`. As an intervention it adds the points `sae_acts`, `sae_recons` and
    `sae_error` to its layer, and the output does not move until one of them is edited.

    Attributes:
        weights: `W_enc` of shape (d_in, d_sae), `b_enc`, `W_dec` of (d_sae, d_in) and `b_dec`.
        k: The most features that fire on one token.
        site: The point that it reads, such as `"resid_pre"`.
        layer: The layer of that point, if it lies in a block.
        tokens: `"patches"`, or `"all"` if it encodes the class token and the registers too.
        name: The start of its points' names, as in `sae_acts`.
        quality: What `fit` measured on the held-out images.
        provenance: The model, point and settings of the fit. SAELens calls it `metadata`.

    Example:
        ```python
        sae = vi.SAE.fit(model, images, site="resid_pre", layer=2, k=64, expansion=5)
        _, cache = model.run_with_cache(x, interventions=sae)
        cache["sae_acts", 2]  # batch, patch, d_sae
        model(x, interventions=sae + vi.Ablate("sae_acts", layers=2, units=[17]))
        ```
    """

    weights: Mapping[str, Tensor] = field(repr=False)
    k: int
    site: str
    layer: int | None = None
    _: KW_ONLY
    tokens: Tokens = "patches"
    name: str = "sae"
    quality: Quality | None = field(default=None, init=False)  # so that no changed copy keeps it
    provenance: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @torch.inference_mode(False)  # gradients could not pass through weights made in that mode
    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        d_sae, d_in = (*shapes.get("W_dec", ()), -1, -1)[:2]
        axes = {"W_enc": (d_in, d_sae), "b_enc": (d_sae,), "W_dec": (d_sae, d_in), "b_dec": (d_in,)}
        if shapes != axes:
            raise ValueError(
                "The weights are W_enc (d_in, d_sae), b_enc (d_sae), W_dec (d_sae, d_in) and "
                f"b_dec (d_in), and these are {shapes}."
            )
        if not all(weight.isfinite().all() for weight in self.weights.values()):
            raise ValueError("The autoencoder's weights are not all finite.")
        _require_k(self.k, d_sae)
        own = {name: weight.detach().float().clone() for name, weight in self.weights.items()}
        own["W_enc"] = own["W_enc"].T.contiguous().T  # the layout that `linear` takes uncopied
        object.__setattr__(self, "weights", own)
        object.__setattr__(self, "k", int(self.k))

    @classmethod
    @torch.inference_mode(False)
    def fit(
        cls,
        model: HookedViT,
        images: Any,
        site: str = "resid_pre",
        layer: int | None = None,
        *,
        k: int = 32,
        expansion: int = 4,
        steps: int = 2000,
        batch_size: int = 1024,
        lr: float | None = None,
        held_out: Any = None,
        name: str = "sae",
        tokens: Tokens = "patches",
        reuse: int = 4,
        augment: bool = True,
        capacity: int = CAPACITY,
        interventions: Interventions = None,
        size: Size | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Train one on the tokens of `images`, which stream through a `TokenBuffer`.

        Args:
            model: The model.
            images: Anything that `load_images` takes. Too few tokens for the features are refused.
            site: Any point with a token axis, by its short or full name.
            layer: The layer of a short name.
            k: The most features that fire on one token.
            expansion: The number of features, as a multiple of the site's width.
            steps: How many batches to train on.
            batch_size: The tokens in a batch.
            lr: Adam's peak learning rate. By default it follows from the width and the steps.
            held_out: The images that `quality` comes from, which are never trained on: a share of
                `images`, or other images. By default a tenth of `images`, and 256 at most.
            name: The start of its points' names, if another autoencoder in its layer has `sae`.
            tokens: As in `TokenBuffer`, like `reuse`, `augment`, `capacity`, `interventions` and
                `size`.
            seed: Fixes the held-out images, the order and the crops, and so the result.
            progress: Show a progress bar.

        Returns:
            The autoencoder on the model's device, with directions of norm 1 and its `quality`.
        """
        require_model(model)
        require_positive(expansion=expansion, steps=steps)
        if lr is not None and not 0 < lr < math.inf:
            raise ValueError(f"lr must be a number above 0, not {lr!r}.")
        fitting, scoring = _split(load_images(images), held_out, seed)
        dealing: dict[str, Any] = {"batch_size": batch_size, "capacity": capacity, "reuse": reuse}
        reading: dict[str, Any] = {"tokens": tokens, "interventions": interventions, "size": size}
        buffer = TokenBuffer(
            model, fitting, site, layer, augment=augment, seed=seed, **dealing, **reading
        )
        d_sae, point = int(expansion * buffer.width), buffer.point
        _require_room(buffer, d_sae, k)
        # What would stop the scoring must show now, and not when the training is done.
        blank = {"W_enc": (buffer.width, 1), "b_enc": (1,), "W_dec": (1, buffer.width)}
        zeros = {key: torch.zeros(shape) for key, shape in blank.items()}
        trial = cls(zeros | {"b_dec": zeros["W_dec"][0]}, 1, site, point.block, name=name)
        resolve(model, [interventions, trial])
        deque(scoring, maxlen=0)
        lr = lr or default_lr(buffer.width, steps)
        with closing(buffer):
            weights = train(buffer, d_sae, k, steps, lr, progress)
        counts = {"n_images": len(fitting), "steps": steps, "seed": seed, **dealing}
        settings = {name: int(count) for name, count in counts.items()}
        provenance = origin(model, point) | {"fit": settings | {"lr": float(lr)}}
        provenance["fit"] |= {"augment": bool(buffer.augment), "condition": repr(interventions)}
        sae = cls(weights, k, site, point.block, tokens=tokens, name=name, provenance=provenance)
        return sae._scored(evaluate(sae, model, scoring, interventions, size, progress))

    def _scored(self, quality: Quality | None) -> Self:
        object.__setattr__(self, "quality", quality)
        return self

    @classmethod
    def load(
        cls,
        folder: StrPath,
        *,
        site: str | None = None,
        layer: int | None = None,
        device: Device = None,
    ) -> Self:
        """Read a folder from `save`, or a TopK autoencoder that SAELens saved.

        Args:
            folder: It holds cfg.json and sae_weights.safetensors.
            site: Where it reads, with `layer`, if the folder's `hook_name` is missing or is not
                one of our names.
            device: The CPU by default. Elsewhere than the model's, each call copies the weights.

        Example:
            ```python
            sae = vi.SAE.load("sae/", device=model.device)
            ```
        """
        fields = read_folder(folder, site, layer)
        fields["weights"] = {name: weight.to(device) for name, weight in fields["weights"].items()}
        quality = fields.pop("quality")
        try:
            return cls(**fields)._scored(quality)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot load the autoencoder in {folder}. {error}") from error

    def save(self, folder: StrPath) -> None:
        """Write it in SAELens's format, for `SAE.load` and `sae_lens.SAE.load_from_disk`.

        Args:
            folder: Created if need be. An earlier save of ours in it is replaced.
        """
        write_folder(folder, self)

    @property
    def W_enc(self) -> Float[Tensor, "d_in d_sae"]:
        """The direction that each feature reads, as (d_in, d_sae)."""
        return self.weights["W_enc"]

    @property
    def b_enc(self) -> Float[Tensor, " d_sae"]:
        """Each feature's bias."""
        return self.weights["b_enc"]

    @property
    def W_dec(self) -> Float[Tensor, "d_sae d_in"]:
        """The direction that each feature writes, as (d_sae, d_in)."""
        return self.weights["W_dec"]

    @property
    def b_dec(self) -> Float[Tensor, " d_in"]:
        """The token that a code of zeros stands for."""
        return self.weights["b_dec"]

    @property
    def d_in(self) -> int:
        return self.W_dec.shape[1]

    @property
    def d_sae(self) -> int:
        return self.W_dec.shape[0]

    def encode(self, tokens: Vectors) -> Codes:
        """The codes of (..., d_in) `tokens`, as (..., d_sae). All but `k` of each are zero."""
        self._require_width(tokens.shape[-1], "the input")
        x = widened(tokens).reshape(-1, self.d_in)
        scores = linear(x - self.b_dec.to(x), self.W_enc.to(x).T, self.b_enc.to(x))
        features = top_k(scores.detach(), self.k)
        codes = torch.zeros_like(scores).scatter(1, features, scores.gather(1, features).relu())
        return codes.view(*tokens.shape[:-1], self.d_sae)

    def decode(self, codes: Codes) -> Vectors:
        """The tokens that (..., d_sae) `codes` stand for, as (..., d_in)."""
        if codes.shape[-1] != self.d_sae:
            raise ValueError(f"A code has {self.d_sae:,} features, not {codes.shape[-1]:,}.")
        codes = widened(codes)
        return linear(codes, self.W_dec.to(codes).T, self.b_dec.to(codes))

    @cached_property
    def _fitted_to(self) -> ModelIdentity | None:
        stored = self.provenance.get("fitted_to")
        return ModelIdentity.from_json(stored) if stored else None

    def resolve(self, model: HookedViT) -> Edits:
        edits = super().resolve(model)
        if self._fitted_to is not None:
            require_origin(
                self._fitted_to, self.provenance["hook_name"], model, self.site_of(model)
            )
        return edits

    def _reconstruction(self, tokens: Vectors, codes: Codes) -> Vectors:
        return self.decode(codes)

    def _change(self, tokens: Vectors, codes: Codes, edited: Codes) -> Vectors:
        return linear(edited - codes, self.W_dec.to(codes).T)


def _split(images: Images, held_out: Any, seed: int) -> tuple[Images, Images]:
    """The images to train on, and those to score."""
    if held_out is None:
        held_out = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(images))
    if isinstance(held_out, Real):
        return images.split(float(held_out), seed)
    scoring = load_images(held_out)
    require_held_out(scoring, images)
    # The few that real splits share, and other crops of the same photos, are not trained on.
    held = {hash(scoring.source.content(row)) for row in scoring.rows.tolist()}
    is_shared = np.array([hash(images.source.content(row)) in held for row in images.rows.tolist()])
    if images.groups is not None and scoring.groups is not None:
        is_shared |= np.isin(images.groups, scoring.groups) & (
            images.description == scoring.description
        )
    if is_shared.all():
        raise ValueError(
            "Every training image is a crop or copy of a held-out one. Divide them with "
            "images.split, which keeps those together."
        )
    return images[~is_shared], scoring


def _require_k(k: int, d_sae: int) -> None:
    require_positive(k=k)
    if k > d_sae:
        raise ValueError(f"k is {k:,}, and there are only {d_sae:,} features.")


def _require_room(buffer: TokenBuffer, d_sae: int, k: int) -> None:
    """Refuse a fit that has too few tokens or too little memory, before any image is read."""
    _require_k(k, d_sae)
    if buffer.n_tokens < d_sae:
        raise ValueError(
            f"Too few tokens: the {len(buffer.images):,} images that are not held out give "
            f"{buffer.n_tokens:,}, and {d_sae:,} features could learn them by heart. Use more "
            "images, or a smaller expansion."
        )
    # Two matrices, each with its gradients and Adam's two moments; then the scores of a batch.
    n_bytes = 4 * d_sae * (12 * buffer.width + 2 * buffer.batch_size)
    what = f"Fitting {d_sae:,} features of width {buffer.width:,}"
    require_memory(n_bytes, buffer.model.device, what, "Use a smaller expansion or batch_size.")
