"""`vitpe-interp train`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from vitpe_interp.config import HookedViTConfig

_VALIDATION_SHARE = 0.1
_CHECKPOINT, _HISTORY = "checkpoint", "history.csv"


def train(
    data: str,
    /,
    *,
    out: Path = Path("trained"),
    split: str | None = None,
    limit: int | None = None,
    labels: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    eval_data: str | None = None,
    eval_split: str | None = None,
    eval_labels: str | None = None,
    scheme: str = "learned",
    permute: Annotated[bool, Parameter(negative=())] = False,
    image_size: int = HookedViTConfig.image_size,  # type: ignore[assignment]
    patch_size: int = HookedViTConfig.patch_size,
    d_model: int = HookedViTConfig.d_model,
    n_layers: int = HookedViTConfig.n_layers,
    n_heads: int = HookedViTConfig.n_heads,
    d_mlp: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    muon_lr: float | None = None,
    adamw_lr: float | None = None,
    augment: float | None = None,
    precision: str | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> None:
    """Train a ViT from scratch. Run the same command again to resume.

    Args:
        data: shapes, cifar10, cifar100, class folders, or Parquet files.
        out: The folder for the model, history.csv and the checkpoint.
        split: The split of DATA to train on.
        limit: Use a sample of this many images of DATA.
        labels: A table of files and their labels; or folders, index or none.
        pixel_range: The values of black and of white in images of more than 8 bits.
        eval_data: Images to score after each epoch. With neither this nor --eval-split, a tenth
            of the training images is held out.
        eval_split: The split to score: of --eval-data, or else of DATA.
        eval_labels: As --labels, which is the default, for the images to score.
        scheme: The position scheme, such as none, sincos or rope. Join several with +.
        permute: Shuffle the patches afresh at every step (RPT).
        image_size: The side of an image in pixels.
        patch_size: The side of a patch in pixels.
        d_model: Width of the residual stream.
        n_layers: Number of blocks.
        n_heads: Attention heads in a block.
        d_mlp: Width of an MLP. By default twice --d-model.
        epochs: Passes over the images. By default 100.
        batch_size: Images in a step. By default 512.
        muon_lr: Peak learning rate of the blocks' matrices. By default 0.02.
        adamw_lr: Peak learning rate of the other parameters. By default 0.002.
        augment: Strength of the augmentation, from 0 to 1. By default 1.
        precision: bf16 or fp32. By default bf16 where the processor has it.
        seed: Fixes the first weights, the order of the images and the augmentation.
        device: Such as cpu or cuda.
    """
    from vitpe_interp import storage
    from vitpe_interp.data.images import require_held_out
    from vitpe_interp.data.load import load_images
    from vitpe_interp.distributed import is_main, local_device
    from vitpe_interp.interventions.tokens import PermuteTokens
    from vitpe_interp.training import loop
    from vitpe_interp.training.untrained import new_model

    given = {
        "epochs": epochs,
        "batch_size": batch_size,
        "muon_lr": muon_lr,
        "adamw_lr": adamw_lr,
        "augment": augment,
        "precision": precision,
    }
    target = local_device(device)
    with storage.claim(out) as out:
        if is_main():
            _require_nothing_to_lose(out)
        load = partial(load_images, pixel_range=pixel_range)
        images = load(data, split=split, limit=limit, labels=labels)
        n_classes = loop.count_classes(images)
        if eval_data is None and eval_split is None:
            images, eval_images = images.split(_VALIDATION_SHARE)
        else:
            eval_images = load(eval_data or data, split=eval_split, labels=eval_labels or labels)
            require_held_out(eval_images, images)
        cfg = HookedViTConfig(
            pos_encoding=scheme.split("+") if "+" in scheme else scheme,
            image_size=image_size,
            patch_size=patch_size,
            d_model=d_model,
            n_layers=n_layers,
            n_heads=n_heads,
            d_mlp=2 * d_model if d_mlp is None else d_mlp,
            n_classes=n_classes,
        )
        model = new_model(cfg, seed).to(target)
        history = loop.train(
            model,
            images,
            eval_images=eval_images,
            interventions=PermuteTokens(seed) if permute else None,
            checkpoint=out / _CHECKPOINT,
            progress=True,
            seed=seed,
            **{name: value for name, value in given.items() if value is not None},
        )
        model.save_pretrained(out)
        storage.write_files(out, {_HISTORY: storage.csv_text(history)})
    if is_main():
        record = model.cfg.provenance
        print(f"{record['accuracy']:.1%} right on {record['eval_data']}. Saved to {out}.")


def _require_nothing_to_lose(out: Path) -> None:
    """The model and the history in `out` are replaced only if the checkpoint holds them too."""
    from vitpe_interp import storage
    from vitpe_interp.checkpoints.native import require_replaceable
    from vitpe_interp.training.resume import holds_history, holds_weights

    require_replaceable(out)
    weights, history = out / "model.safetensors", out / _HISTORY
    if weights.exists() and not holds_weights(out / _CHECKPOINT, weights):
        raise FileExistsError(f"{out} already holds a model. Choose another folder with --out.")
    if history.exists() and not holds_history(out / _CHECKPOINT, history):
        raise storage.foreign_file_error(history)
