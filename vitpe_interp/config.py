"""What a model is: its architecture, its position scheme, and how it expects its images."""

from collections.abc import Mapping, Sequence
from dataclasses import FrozenInstanceError, asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from vitpe_interp.errors import require_choice, require_positive
from vitpe_interp.field_types import normalise_fields, plain
from vitpe_interp.habits import advice, no_attribute
from vitpe_interp.token_layout import TokenLayout

Size = int | Sequence[int]
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
Nonlinearity = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
Pooling = Literal["class", "mean", "class_and_mean", "distilled", "attention", "merger"]
RopeStyle = Literal["naver", "dinov3", "eva", "perception", "qwen", "pixtral"]

_ADDED_LATER = {"added_later": True}  # at its default, such a field leaves stored hashes alone


def height_width(size: Size) -> tuple[int, int]:
    """One number stands for a square."""
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"A size is one number or (height, width), not {size!r}.")
    require_positive(height=sides[0], width=sides[1])
    return int(sides[0]), int(sides[1])


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize, centre crop and normalisation, in that order.

    Attributes:
        resize: One number is the short side, keeping the aspect; a pair is (height, width).
        cover: With a pair, keep the aspect and cover that size, instead of stretching to it.
        crop: (height, width) of the centre crop, if there is one.
        interpolation: Pillow's filter for the resize.
        crop_offset: How half of an odd margin is rounded: transformers floors, timm rounds.
        overhang: Centre the crop as if it had this many more (rows, columns), at its bottom and
            right: the pixels that a patch projection leaves over.
        mean: Subtracted from each channel of pixels in [0, 1].
        std: What each channel is then divided by.
    """

    resize: Size
    cover: bool = False
    crop: Sequence[int] | None = None
    interpolation: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = (
        "bicubic"
    )
    crop_offset: Literal["floor", "round"] = "round"
    overhang: Sequence[int] = field(default=(0, 0), metadata=_ADDED_LATER)
    mean: Sequence[float] = (0.5, 0.5, 0.5)
    std: Sequence[float] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if self.crop is not None:
            object.__setattr__(self, "crop", height_width(plain(self.crop)))
        normalise_fields(self)
        height_width(self.resize)
        if len(self.overhang) != 2 or min(self.overhang) < 0:
            raise ValueError(f"overhang is (rows, columns), each 0 or more, not {self.overhang}.")
        if len(self.mean) != 3 or len(self.std) != 3 or 0 in self.std:
            raise ValueError("mean and std need a value for each of 3 channels, and no std is 0.")


@dataclass(frozen=True, kw_only=True)
class HookedViTConfig:
    """The architecture of a `HookedViT`. The defaults give a 0.8M-parameter model for CIFAR-10.

    Attributes:
        image_size: The native size in pixels: one number, or (height, width).
        patch_size: The side of a patch in pixels.
        d_model: Width of the residual stream.
        n_layers: Number of blocks.
        n_heads: Attention heads in a block. They divide `d_model` between them.
        d_mlp: Width of an MLP's hidden layer.
        n_classes: Number of logits. With 0 the model returns its pooled features.
        pos_encoding: The name of a position scheme, or several names to combine them.
        prefix_position: Whether prefix tokens have a learned additive position, or zeros.
        causal: Hide later patches, in raster order, and all prefix tokens from each patch.
        window: Patches read only those in their own square of this side, counted in patches from
            the top left. Prefix tokens read, and are read by, all.
        global_layers: The blocks that have no windows.
        table_grid: The grid at which learned tables are stored, if not the native one.
        table_antialias: Whether a table is resized with antialiasing, as timm does.
        table_interpolation: How the `learned` table is resized.
        table_align_corners: Whether its corner cells then stay the corner cells.
        table_init_std: The deviation of a new additive table.
        sincos_style: `interleaved` alternates sines and cosines, row first. `mae` has the sines
            and then the cosines, column first.
        rope_style: Whose pairing of channels and coordinates the rotary schemes follow.
        rope_base: The base of the rotary frequencies.
        rope_grid: A grid whose extent rotary coordinates are scaled to, at every image size.
        max_offset: Where `relative` (default 2) and `relative_bias` (default none) clip offsets.
        alibi_slopes: One slope a head, in place of 2^(-8h/H).
        class_token: Whether there is a class token.
        distillation_token: Whether DeiT's distillation token follows it.
        n_registers: Number of register tokens, which follow those.
        pooling: What the head reads: the class token, the mean of the patches, both side by
            side, (`distilled`) the class and distillation tokens side by side, (`attention`) what
            one learned query reads from all the tokens, as in SigLIP, or (`merger`) the mean of
            what an MLP makes of each square of patches, as in Qwen.
        n_pool_heads: The heads of attention pooling, if not `n_heads`.
        d_pool_mlp: Width of the hidden layer of an MLP after attention pooling. 0 for none.
        merge_size: The side of a merger's squares, in patches. It must divide every grid.
        d_merged: Width of a merger's output, if not `d_model`.
        pool_before_norm: Pool first and apply `ln_final` to the pooled vector.
        d_projection: Width of a linear map of the pooled features, such as CLIP's image
            embedding, which the head then reads. 0 for none.
        norm: The kind of every norm: LayerNorm, or RMSNorm, which does not centre and has no bias.
        ln_patch: Whether a norm follows the patch projection, before position is added.
        ln_attn: Whether a norm of all heads' `z` together precedes attention's output map.
        ln_mlp: Whether a norm of the hidden layer precedes an MLP's output map.
        ln_pre: Whether a LayerNorm precedes block 0.
        ln_final: Whether a LayerNorm follows the last block.
        ln_eps: The epsilon of every LayerNorm.
        activation: The MLP's nonlinearity.
        gated_mlp: Multiply the activation by a second projection (SwiGLU, with `silu`).
        layer_scale: Whether attention and MLP outputs have a learned gain a channel.
        final_norm_folded: Whether `folded` has moved the final norm's gain into the map after it.
        dropout: Applied to the embedding and to what blocks write, in training only.
        preprocessing: By default, cover `image_size`, crop the centre and scale to [-1, 1].
        why_no_preprocessing: Set where a checkpoint's preprocessing is not known, which is then
            refused and not guessed. Setting `preprocessing` clears it.
        cosine_head: Whether the head reads its features scaled to unit length, as CLIP's does.
        class_names: The name of each logit.
        problem_type: What the head was trained for, in transformers' words. Only the default
            has logits for a softmax.
        provenance: Free-form JSON: where the weights came from, or how they were trained.
    """

    image_size: Size = 32
    patch_size: int = 4
    d_model: int = 128
    n_layers: int = 6
    n_heads: int = 4
    d_mlp: int = 256
    n_classes: int = 10

    pos_encoding: str | Sequence[str] = "learned"
    prefix_position: Literal["learned", "zero"] = "learned"
    causal: bool = False
    window: int | None = field(default=None, metadata=_ADDED_LATER)
    global_layers: Sequence[int] = field(default=(), metadata=_ADDED_LATER)
    table_grid: Size | None = None
    table_antialias: bool = False
    table_interpolation: Literal["bicubic", "bilinear"] = field(
        default="bicubic", metadata=_ADDED_LATER
    )
    table_align_corners: bool = field(default=False, metadata=_ADDED_LATER)
    table_init_std: float = 0.2
    sincos_style: Literal["interleaved", "mae"] = field(
        default="interleaved", metadata=_ADDED_LATER
    )
    rope_style: RopeStyle = "naver"
    rope_base: float = 100.0
    rope_grid: Size | None = field(default=None, metadata=_ADDED_LATER)
    max_offset: int | None = None
    alibi_slopes: Sequence[float] | None = None

    class_token: bool = True
    distillation_token: bool = False
    n_registers: int = 0
    pooling: Pooling = "class"
    n_pool_heads: int | None = field(default=None, metadata=_ADDED_LATER)
    d_pool_mlp: int = field(default=0, metadata=_ADDED_LATER)
    merge_size: int = field(default=1, metadata=_ADDED_LATER)
    d_merged: int | None = field(default=None, metadata=_ADDED_LATER)
    pool_before_norm: bool = False
    d_projection: int = 0
    norm: Literal["layer", "rms"] = field(default="layer", metadata=_ADDED_LATER)
    ln_patch: bool = field(default=False, metadata=_ADDED_LATER)
    ln_attn: bool = field(default=False, metadata=_ADDED_LATER)
    ln_mlp: bool = field(default=False, metadata=_ADDED_LATER)
    ln_pre: bool = False
    ln_final: bool = True
    ln_eps: float = 1e-6
    activation: Nonlinearity = "gelu"
    gated_mlp: bool = False
    layer_scale: bool = False
    final_norm_folded: bool = field(default=False, repr=False, metadata=_ADDED_LATER)
    dropout: float = 0.0

    preprocessing: Preprocessing | None = field(default=None, repr=False)
    why_no_preprocessing: str | None = field(default=None, repr=False, metadata=_ADDED_LATER)
    cosine_head: bool = field(default=False, repr=False, metadata=_ADDED_LATER)
    class_names: Sequence[str] | None = field(default=None, repr=False)
    problem_type: ProblemType = field(
        default="single_label_classification", repr=False, metadata=_ADDED_LATER
    )
    provenance: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        normalise_fields(self)
        if self.preprocessing is not None:
            object.__setattr__(self, "why_no_preprocessing", None)
        sizes = ("patch_size", "d_model", "n_layers", "n_heads", "d_mlp", "merge_size")
        given = {
            name: getattr(self, name) for name in (*sizes, "window", "n_pool_heads", "d_merged")
        }
        require_positive(**{name: size for name, size in given.items() if size is not None})
        height_width(self.rope_grid or 1)
        self.grid_of(*height_width(self.image_size))
        schemes, slopes, names = self.schemes, self.alibi_slopes, self.class_names
        if self.d_model % self.n_heads:
            raise ValueError(f"n_heads={self.n_heads} does not divide d_model={self.d_model}.")
        if min(self.n_classes, self.n_registers, self.max_offset or 0) < 0:
            raise ValueError("n_classes, n_registers and max_offset cannot be negative.")
        if min(self.d_projection, self.d_pool_mlp) < 0:
            raise ValueError("d_projection and d_pool_mlp cannot be negative.")
        if not set(self.global_layers) <= set(range(self.n_layers if self.window else 0)):
            raise ValueError("global_layers needs a window, and layers from 0 to n_layers - 1.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must lie in [0, 1), not {self.dropout}.")
        if not (self.ln_eps >= 0 and self.rope_base > 0):
            raise ValueError("ln_eps cannot be negative, and rope_base must be above 0.")
        if len(set(schemes)) < len(schemes):
            raise ValueError(f"pos_encoding={self.pos_encoding!r} names a scheme twice.")
        self._check_pooling()
        if slopes is not None and len(slopes) != self.n_heads:
            raise ValueError(f"Got {len(slopes)} alibi_slopes for {self.n_heads} heads.")
        if names is not None and len(names) != self.n_classes:
            raise ValueError(f"Got {len(names)} class_names for {self.n_classes} classes.")

    def _check_pooling(self) -> None:
        if self.pooling in ("class", "class_and_mean", "distilled") and not self.class_token:
            raise ValueError(f"pooling={self.pooling!r} needs a class token. Use pooling='mean'.")
        if self.pooling == "distilled" and not self.distillation_token:
            raise ValueError("pooling='distilled' needs distillation_token=True.")
        if self.pooling != "attention" and (self.n_pool_heads or self.d_pool_mlp):
            raise ValueError("n_pool_heads and d_pool_mlp need pooling='attention'.")
        if self.pooling != "merger" and (self.merge_size > 1 or self.d_merged):
            raise ValueError("merge_size and d_merged need pooling='merger'.")
        if self.pooling == "merger" and self.pool_before_norm:
            raise ValueError("A merger follows the final norm, so pool_before_norm must be False.")
        if self.d_model % (self.n_pool_heads or 1):
            raise ValueError(f"n_pool_heads={self.n_pool_heads} does not divide d_model.")

    @property
    def d_head(self) -> int:
        return self.d_model // self.n_heads

    # TransformerLens's names.
    n_ctx = property(lambda self: self.layout.n_tokens, doc="The tokens at the native size.")
    d_vocab_out = property(lambda self: self.n_classes, doc="`n_classes`.")
    act_fn = property(lambda self: self.activation, doc="`activation`.")
    eps = property(lambda self: self.ln_eps, doc="`ln_eps`.")
    normalization_type = property(lambda self: {"layer": "LN", "rms": "RMS"}[self.norm])
    model_name = property(lambda self: self.provenance.get("source", "custom"))

    if not TYPE_CHECKING:  # to which every name would then exist

        def __getattr__(self, name):
            raise no_attribute("model.cfg", name)

    @property
    def size_step(self) -> int:
        """The number of pixels that must divide an image's height and width."""
        return self.patch_size * self.merge_size

    def window_in(self, layer: int) -> int | None:
        """The side of the windows of block `layer`, if it has any."""
        return None if layer % self.n_layers in self.global_layers else self.window

    @property
    def n_prefix(self) -> int:
        """Tokens before the patches: class, distillation, registers."""
        return self.layout.n_prefix

    @property
    def layout(self) -> TokenLayout:
        """Which token is which, at the native size."""
        return TokenLayout(self.grid, self.class_token, self.distillation_token, self.n_registers)

    @property
    def schemes(self) -> tuple[str, ...]:
        """The names of the position schemes; empty for `none`."""
        names = [self.pos_encoding] if isinstance(self.pos_encoding, str) else self.pos_encoding
        return tuple(name for name in names if name != "none")

    @property
    def grid(self) -> tuple[int, int]:
        """(rows, columns) of patches at the native size."""
        return self.grid_of(*height_width(self.image_size))

    @property
    def stored_grid(self) -> tuple[int, int]:
        """(rows, columns) of the learned tables."""
        return self.grid if self.table_grid is None else height_width(self.table_grid)

    @property
    def transform(self) -> Preprocessing:
        """`preprocessing`, or its default. Where it is not known, this raises a `ValueError`."""
        if self.why_no_preprocessing is not None:
            raise ValueError(
                f"This model's preprocessing is not known. {self.why_no_preprocessing} Load it "
                "with preprocessing=, as a vi.Preprocessing or an image processor of transformers."
            )
        height, width = height_width(self.image_size)
        resize = height if height == width else (height, width)
        return self.preprocessing or Preprocessing(resize=resize, cover=True, crop=(height, width))

    def transform_to(self, size: Size | None) -> Preprocessing:
        """`transform`; or, given a size, one that stretches the whole picture to it."""
        if size is None:
            return self.transform
        self.grid_of(*height_width(size))
        return replace(self.transform, resize=height_width(size), cover=False, crop=None)

    def layout_at(self, size: Size | None) -> TokenLayout:
        """Which token is which in images of this size. None is the native size."""
        return self.layout if size is None else self.layout.on(self.grid_of(*height_width(size)))

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """A copy with other preprocessing, for the same weights.

        Args:
            preprocessing: It must yield one size, which the patch size divides.

        Returns:
            A config whose `image_size` is that size. Its tables keep their stored grid.
        """
        stretches = isinstance(preprocessing.resize, Sequence) and not preprocessing.cover
        if preprocessing.crop is None and not stretches:
            raise ValueError(
                "This preprocessing keeps each image's aspect, so sizes would differ. Add a crop."
            )
        size = height_width(preprocessing.crop or preprocessing.resize)
        if size == height_width(self.image_size):
            return replace(self, preprocessing=preprocessing)
        return replace(
            self, preprocessing=preprocessing, image_size=size, table_grid=self.stored_grid
        )

    def grid_of(self, height: int, width: int) -> tuple[int, int]:
        """(rows, columns) of patches in an image of this size."""
        patch, step = self.patch_size, self.size_step
        if height % step or width % step or not height or not width:
            near = [max(1, round(side / step)) * step for side in (height, width)]
            what = "patch size" if step == patch else "merged patch size"
            raise ValueError(
                f"The {what} {step} does not divide an image of {height}×{width} pixels. "
                f"The nearest size that works is {near[0]}×{near[1]}."
            )
        return height // patch, width // patch

    def to_dict(self) -> dict[str, Any]:
        """The config as values that JSON can hold."""
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. An unknown key is an error."""
        for key in values:
            require_choice("model setting", key, [spec.name for spec in fields(cls)])
        values = dict(values)
        if values.get("preprocessing") is not None:
            values["preprocessing"] = Preprocessing(**values["preprocessing"])
        return cls(**values)


def _refuse_assignment(cfg: HookedViTConfig, name: str, value: object) -> None:
    way = advice("model.cfg", name) or " dataclasses.replace makes one for a new model."
    raise FrozenInstanceError(f"A config is frozen, so {name!r} cannot be set.{way}")


HookedViTConfig.__setattr__ = _refuse_assignment  # type: ignore[assignment]
