"""Putting an autoencoder inside the forward pass, so that its features can be read and edited."""

import copy
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, final

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from vitpe_interp.config import Size
from vitpe_interp.errors import require_choice
from vitpe_interp.features.sae.quality import Quality, evaluate
from vitpe_interp.features.sae.site import Tokens, site_point, token_view
from vitpe_interp.hooks.intervention import Edits, Intervention, Interventions
from vitpe_interp.hooks.names import READOUT
from vitpe_interp.hooks.point import Hook, HookPoint
from vitpe_interp.precision import widened
from vitpe_interp.vit import HookedViT

Vectors = Float[Tensor, "*batch d_in"]
Codes = Float[Tensor, "*batch d_sae"]


class _SplicedPoint(HookPoint):
    """A point that knows which autoencoder fires it."""

    owner: "Autoencoder"


class Autoencoder(Intervention):
    """What `SAE` and `Splice` share: the points that they add, and the edit that fires them.

    The site goes on as `sae_recons + sae_error`. The error is what the unedited codes leave
    unexplained, so the sum is the site's own value until one of the points is edited.
    """

    site: str
    layer: int | None
    tokens: Tokens
    name: str

    @property
    @abstractmethod
    def d_in(self) -> int:
        """The width of the tokens that it reads."""

    @property
    @abstractmethod
    def d_sae(self) -> int:
        """The number of its features."""

    @property
    @abstractmethod
    def W_dec(self) -> Float[Tensor, "d_sae d_in"]:
        """The direction that each feature writes."""

    @abstractmethod
    def encode(self, tokens: Vectors) -> Codes: ...

    @abstractmethod
    def decode(self, codes: Codes) -> Vectors: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.site, str):
            raise TypeError(f"site is a point's name, such as 'resid_pre', not {self.site!r}.")
        if self.layer is None and (block := re.match(r"blocks\.(\d+)\.", self.site)):
            object.__setattr__(self, "layer", int(block[1]))
        require_choice("tokens", self.tokens, ("patches", "all"))
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(f"name is one word, such as 'mlp_sae', not {self.name!r}.")

    def without_error(self) -> Intervention:
        """This splice with its error term zeroed, so that the reconstruction replaces the site.

        Example:
            ```python
            model(x, interventions=sae.without_error())
            ```
        """
        return self + ZeroError(self)

    def evaluate(
        self,
        model: HookedViT,
        images: Any,
        *,
        interventions: Interventions = None,
        size: Size | None = None,
    ) -> Quality:
        """How well it reconstructs the tokens of `images`, and what the model makes of that.

        Args:
            model: The model.
            images: Anything that `load_images` takes. Use images that it was not fitted on.
            interventions: A condition under which to read the tokens.
            size: As in `measure`.

        Returns:
            A `Quality`, with `fvu`, `fvu_no_outliers`, `dead`, `active` and `top1_agreement`.

        Example:
            ```python
            sae.evaluate(model, "other_photos/", interventions=vi.PermuteTokens()).fvu
            ```
        """
        return evaluate(self, model, images, interventions, size)

    def site_of(self, model: HookedViT) -> HookPoint:
        """The point of `model` that it reads."""
        return site_point(model.points, self.site, self.layer)

    def points(self, model: HookedViT) -> Mapping[str, HookPoint]:
        site = self.site_of(model)
        module = site.name.partition(".")[0]
        outside = f"{module}." if module in READOUT else ""
        place = outside if site.block is None else f"blocks.{site.block}."
        axis = "token" if self.tokens == "all" and site.axis("patch") is None else "patch"
        points = {
            "acts": _SplicedPoint(f"batch {axis} d_sae", d_sae=self.d_sae),
            "recons": _SplicedPoint(f"batch {axis} d_in", d_in=self.d_in),
            "error": _SplicedPoint(f"batch {axis} d_in", d_in=self.d_in),
        }
        for point in points.values():
            point.owner = self
        return {f"{place}hook_{self.name}_{kind}": point for kind, point in points.items()}

    def resolve(self, model: HookedViT) -> Edits:
        site, names = self.site_of(model), list(self.points(model))
        if site.axis("key") is None:  # else the width depends on the grid, which a pass gives
            self._require_width(site.width(model.cfg.layout), site.name)
        added = (scope.points.get(names[0]) for scope in model.scopes.active())
        if any(getattr(point, "owner", self) is not self for point in added):
            raise ValueError(
                f"Two autoencoders would both add {names[0]}. Give one another name, with "
                "name='other' in SAE.fit or dataclasses.replace, which adds hook_other_acts."
            )
        return [(site.name, partial(self._splice, names))]

    def _require_width(self, width: int, what: str) -> None:
        if width != self.d_in:
            raise ValueError(
                f"This autoencoder reads tokens of width {self.d_in}, and {what} has width {width}."
            )

    def _splice(self, names: list[str], x: Tensor, hook: Hook) -> None:
        run, (acts, recons, error) = hook.run, names
        hooked = [run.hooks[name] for name in names if name in run.hooks]
        if not hooked or hooked[0].has_fired:  # in a sum that holds it twice, it acts once
            return
        chosen = token_view(x, hook, run.layout, self.tokens)
        # A copy, since `x` is edited in place below, and the gradient may need it as it is now.
        tokens = widened(chosen).flatten(2).clone()
        codes = self.encode(tokens)
        edited = run.fire(acts, codes)
        change: Tensor | float = 0.0
        if acts in run.hooks and run.hooks[acts].acts:
            change = self._change(tokens, codes, edited)
        if recons in run.hooks or error in run.hooks:
            plain = self._reconstruction(tokens, codes)
            residual = tokens - plain
            change = run.fire(recons, plain + change) - plain
            change = change + (run.fire(error, residual) - residual)
        # Adding only the change, which is exactly zero with no edit, keeps every bit of the output.
        if isinstance(change, Tensor):
            chosen.copy_((tokens + change).view(chosen.shape))

    def _reconstruction(self, tokens: Vectors, codes: Codes) -> Vectors:
        """What the unedited `codes` of `tokens` decode to."""
        # One that normalises its input keeps the scale from `encode` for a single `decode`.
        return self.decode(self.encode(tokens))

    def _change(self, tokens: Vectors, codes: Codes, edited: Codes) -> Vectors:
        """What the reconstruction of `tokens` gains when their `codes` become `edited`."""
        return self.decode(edited) - self._reconstruction(tokens, codes)


@final
@dataclass(frozen=True, eq=False)
class ZeroError(Intervention):
    """Zeroes the error term of one autoencoder, where the name `sae_error` could mean several."""

    autoencoder: Autoencoder = field(repr=False)

    def resolve(self, model: HookedViT) -> Edits:
        _, _, error = self.autoencoder.points(model)
        return [(error, lambda residual, hook: torch.zeros_like(residual))]


@final
@dataclass(frozen=True, eq=False)
class Splice(Autoencoder):
    """Any object with `encode` and `decode`, as an intervention that works like an `SAE`.

    Args:
        autoencoder: Its `encode` maps (..., d_in) to (..., d_sae), and its `decode` maps back.
            SAELens's architectures all do. Tokens are moved to the device of its parameters.
        site: The point that it reads: a short name such as `"resid_pre"`, or a full one.
        layer: The layer of a short name.
        tokens: `"patches"`, or `"all"` to encode the class token and the registers too.
        name: The start of its points' names, as in `sae_acts`.
        width: That of the tokens, if it has neither a `d_in` nor a `W_dec` of (d_sae, d_in).

    Example:
        ```python
        jump_relu = vi.Splice(sae_lens.SAE.load_from_disk("jump_relu/"), "resid_pre", layer=2)
        model(x, interventions=jump_relu + vi.Ablate("sae_acts", layers=2, units=[17]))
        ```
    """

    autoencoder: Any
    site: str
    layer: int | None = None
    _: KW_ONLY
    tokens: Tokens = "patches"
    name: str = "sae"
    width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(callable(getattr(self.autoencoder, f, None)) for f in ("encode", "decode")):
            kind = type(self.autoencoder).__name__
            raise TypeError(f"An autoencoder needs `encode` and `decode`, which {kind} lacks.")
        if hasattr(getattr(self.autoencoder, "cfg", None), "d_out"):
            raise ValueError(
                "A transcoder decodes to another site than it reads, so it has no splice."
            )

    @property
    def d_in(self) -> int:
        width = self.width or getattr(self.autoencoder, "d_in", None)
        if width is None and not hasattr(self.autoencoder, "W_dec"):
            raise ValueError("Say how wide the tokens are that this autoencoder reads: width=768.")
        return int(width or self.autoencoder.W_dec.shape[-1])

    @cached_property
    def d_sae(self) -> int:
        with torch.no_grad():
            return self.encode(self._plain_token()).shape[-1]

    @property
    @torch.no_grad()
    def W_dec(self) -> Float[Tensor, "d_sae d_in"]:
        """What each feature adds to the reconstruction when it is 1, as (d_sae, d_in).

        It comes from `decode`, since some architectures rescale the matrix that they store.
        """
        token, chunks = self._plain_token(), torch.arange(self.d_sae).split(256)
        return torch.cat([self._written(token.expand(1, len(c), -1), c[None])[0] for c in chunks])

    def gain(self, tokens: Vectors) -> Float[Tensor, "*batch"]:
        """The factor on `W_dec` for each of (..., d_in) `tokens`: 1, unless it normalises them."""
        own, plain = (
            self._written(x, x.new_zeros(x.shape[:-1], dtype=torch.long)).norm(dim=-1)
            for x in (tokens, self._plain_token().to(tokens))
        )
        return torch.nan_to_num(own / plain.squeeze(), 1)

    def _written(self, tokens: Vectors, features: Int[Tensor, "*batch"]) -> Vectors:
        """What one feature adds to each token's reconstruction when it is 1."""
        with_it, without = (
            # `encode` comes first each time; see `_reconstruction`.
            self.decode(
                torch.zeros_like(self.encode(tokens)).scatter(-1, features[..., None], value)
            )
            for value in (1.0, 0.0)
        )
        return with_it - without

    def _plain_token(self) -> Float[Tensor, "1 1 d_in"]:
        """One of mean 0 and deviation 1, which an autoencoder that normalises leaves as it is."""
        ramp = torch.linspace(-1, 1, self.d_in)
        return (ramp / ramp.std())[None, None]

    def encode(self, tokens: Vectors) -> Codes:
        """The codes of (..., d_in) `tokens`, as (..., d_sae), on their device."""
        self._require_width(tokens.shape[-1], "the input")
        codes = self._flat().encode(self._moved(tokens))
        if not isinstance(codes, Tensor):
            raise TypeError(f"`encode` must return the codes alone, not a {type(codes).__name__}.")
        return codes.to_dense().to(tokens)

    def decode(self, codes: Codes) -> Vectors:
        """The tokens that (..., d_sae) `codes` stand for, as (..., d_in), on their device."""
        tokens: Tensor = self._flat().decode(self._moved(codes))
        self._require_width(tokens.shape[-1], "what it decodes to")
        return tokens.to(codes)

    def _flat(self) -> Any:
        """The autoencoder, for heads laid side by side. One of SAELens may expect them apart."""
        if not getattr(self.autoencoder, "hook_z_reshaping_mode", False):
            return self.autoencoder
        flat = copy.copy(self.autoencoder)
        flat.turn_off_forward_pass_hook_z_reshaping()
        return flat

    def _moved(self, x: Tensor) -> Tensor:
        is_module = isinstance(self.autoencoder, nn.Module)
        return x.to(next(self.autoencoder.parameters(), x)) if is_module else x
