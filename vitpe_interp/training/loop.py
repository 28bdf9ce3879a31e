"""`train`: epochs of steps, evaluation, and the record of how a model was made."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.data.images import Images
from vitpe_interp.data.labels import match_classes
from vitpe_interp.data.load import load_images
from vitpe_interp.data.preprocess import normalize
from vitpe_interp.devices import seeded
from vitpe_interp.distributed import gather, is_main, world
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.fingerprint import fingerprint, hooks_fingerprint, settings_of
from vitpe_interp.hooks.intervention import Interventions, flatten
from vitpe_interp.interventions.saving import Fitted
from vitpe_interp.model.call import resolve
from vitpe_interp.storage import StrPath
from vitpe_interp.training.augment import random_crop
from vitpe_interp.training.feed import Feed
from vitpe_interp.training.gpu import accelerated
from vitpe_interp.training.history import history_table
from vitpe_interp.training.recipe import Recipe
from vitpe_interp.training.resume import Checkpoint, scheme_code
from vitpe_interp.training.step import MixedPrecision, Step
from vitpe_interp.vit import HookedViT

_STEPS_BETWEEN_CHECKS = 25  # reading the loss waits for the GPU


def train(
    model: HookedViT,
    images: Any,
    *,
    eval_images: Any = None,
    interventions: Interventions = None,
    checkpoint: StrPath | None = None,
    progress: bool = True,
    **recipe_fields: Any,
) -> pd.DataFrame:
    """Train `model` in place, on its device, and record the run in `model.cfg.provenance`.

    Example:
        ```python
        model = vi.new_model(vi.HookedViTConfig(pos_encoding="rope"), seed=0)
        test_images = vi.load_images("cifar10", split="test")
        history = vi.train(model, "cifar10", eval_images=test_images, checkpoint="runs/rope")
        ```

    Args:
        model: Its parameters that require a gradient are trained. If its classes have names, the
            images' are matched to them; if not, it takes the images' names. See `with_new_head`.
        images: Labelled images, or anything that `load_images` opens.
        eval_images: Scored after each epoch, with no intervention. They never affect the training.
        interventions: Applied at every step, with fresh draws. `PermuteTokens()` gives RPT.
        checkpoint: A folder for the run's state. The same call resumes from it; another call is
            refused. If the run stops early, `model` gets its first weights back, ready for that.
        progress: Show a progress bar.
        recipe_fields: Any fields of `Recipe`, such as `epochs`, `batch_size` and `seed`.

    Returns:
        A row an epoch: `epoch` (from 1), `loss`, `train_accuracy`, `eval_accuracy`, `lr` (Muon's,
        at the last step), `seconds` (without evaluation) and `images_per_second`.
    """
    asked, edits = Recipe.from_dict(recipe_fields), flatten(interventions)
    images = load_images(images)
    eval_images = None if eval_images is None else load_images(eval_images)
    cfg = replace(model.cfg, class_names=_class_names(model.cfg, images))
    _require_trainable(model)
    resolve(model, edits)
    # Training moves the weights, so a fitted edit checks only those that it starts from.
    edits = tuple(edit.for_any_model() if isinstance(edit, Fitted) else edit for edit in edits)
    recipe = _fitted(asked, images, model.device)

    with ExitStack() as stack:
        weights, saver = model.state_dict(), None
        if checkpoint is not None:
            folder = stack.enter_context(Checkpoint.reserve(checkpoint))
            settings = {
                **settings_of(recipe),
                **settings_of(replace(cfg, provenance={})),
                **scheme_code(cfg),
                "images": images.fingerprint,
                "eval_images": None if eval_images is None else eval_images.fingerprint,
                "interventions": [f"{type(edit).__name__} {fingerprint(edit)}" for edit in edits],
            }
            if scopes := model.scopes.active():
                settings["hooks"] = hooks_fingerprint(scopes)
            saver = Checkpoint(folder, settings, weights)
            stack.enter_context(_undone_on_failure(model))
        held_out = None if eval_images is None else Feed(eval_images, cfg, model.device)
        feed = Feed(images, cfg, model.device)
        step = Step(model, recipe, edits, cropped=feed.streams, n_images=len(images))
        stack.enter_context(_training_mode(model))
        run_step = stack.enter_context(accelerated(step))
        rows = [] if saver is None else saver.restore(step.optimizer.state)

        n_restored, n_steps = len(rows), math.ceil(len(images) / recipe.batch_size)
        bar = tqdm(
            desc="train",
            total=recipe.epochs * n_steps,
            initial=n_restored * n_steps,
            unit="step",
            disable=not (progress and is_main()),
        )
        stack.enter_context(bar)
        for epoch in range(n_restored, recipe.epochs):
            started, is_last = time.perf_counter(), epoch + 1 == recipe.epochs
            loss, accuracy = _run_epoch(step, run_step, feed, epoch, n_steps, bar.update)
            seconds = time.perf_counter() - started
            # The last score is the one recorded, so it is that of the model as it will be used.
            dtype = torch.float32 if is_last else recipe.dtype(model.device)
            score = math.nan if held_out is None else _accuracy(model, held_out, dtype)
            lr = recipe.muon_lr * step.lr_factor.item()
            speed = n_steps * recipe.batch_size / seconds
            rows.append([epoch + 1, loss, accuracy, score, lr, seconds, speed])
            bar.set_postfix({"loss": loss} | ({} if held_out is None else {"eval": score}))
            if saver is not None:
                saver.save(step.optimizer.state, rows, is_last)

    history = history_table(rows)
    provenance: dict[str, Any] = {
        "recipe": asdict(recipe),
        "data": _described(images),
        "eval_data": None if eval_images is None else _described(eval_images),
        "interventions": [repr(edit) for edit in edits],
        "scopes": [repr(scope) for scope in model.scopes.active()],
        "accuracy": None if eval_images is None else float(history["eval_accuracy"].iloc[-1]),
        "hardware": hardware(model.device),
    }
    changed = n_restored < recipe.epochs or (saver is not None and saver.was_ahead)
    if earlier := cfg.provenance if changed else cfg.provenance.get("started_from"):
        provenance["started_from"] = dict(earlier)
    model.cfg = replace(cfg, provenance=provenance)
    return history


def hardware(device: torch.device) -> str:
    """A phrase for what this run computes on."""
    name = f"{platform.machine()} {device.type.upper()}, threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    return name if world()[1] == 1 else f"{world()[1]} × {name}"


def _described(images: Images) -> str:
    return f"{len(images):,} images from {images.description}"


def count_classes(images: Images) -> int:
    """How many logits a model needs to train on `images`."""
    if images.labels is None:
        raise ValueError(
            f"Training needs labels, and {(~images.labelled).sum():,} of the {_described(images)} "
            "have none. Use class folders, load_images(..., labels=), or images[images.labelled]."
        )
    return len(images.classes) if images.classes else int(images.labels.max()) + 1


def _class_names(cfg: HookedViTConfig, images: Images) -> Sequence[str] | None:
    """The names of the logits after training. A head that has names keeps them."""
    needed = count_classes(images)
    way_out = "For other classes, train vi.with_new_head(model, classes)."
    if cfg.n_classes == needed == 1:
        raise ValueError(f"Training needs two classes, and the {_described(images)} have one.")
    if cfg.problem_type != HookedViTConfig.problem_type:
        raise ValueError(
            f"train fits a softmax, and this head is for {cfg.problem_type}. {way_out}"
        )
    if cfg.class_names and images.classes:
        try:
            match_classes(images, cfg.class_names, cfg.n_classes)
        except NotApplicableError as error:
            raise NotApplicableError(f"{error} {way_out}") from None
    elif needed > cfg.n_classes or (images.classes and needed != cfg.n_classes):
        raise ValueError(
            f"The {_described(images)} have {needed} classes, and the model has "
            f"{cfg.n_classes}. Build it with n_classes={needed}. {way_out}"
        )
    return cfg.class_names or images.classes


def _require_trainable(model: HookedViT) -> None:
    if any(weight.dtype != torch.float32 for weight in model.parameters()):
        raise ValueError("Training keeps the weights in fp32. Call model.float() first.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("Every parameter is frozen. Call model.requires_grad_() first.")


def _fitted(recipe: Recipe, images: Images, device: torch.device) -> Recipe:
    """The recipe as it will really run on these images, this device and these processes."""
    n_processes = world()[1]
    return replace(
        recipe,
        batch_size=math.ceil(min(recipe.batch_size, len(images)) / n_processes) * n_processes,
        augment=recipe.augment if images.augmentable else 0.0,
        precision="bf16" if recipe.dtype(device) == torch.bfloat16 else "fp32",
    )


def _run_epoch(
    step: Step,
    run_step: Callable[..., None],
    feed: Feed,
    epoch: int,
    n_steps: int,
    tick: Callable[[], object],
) -> tuple[float, float]:
    """The mean loss and accuracy of one pass. The first images of its order fill the last batch."""
    recipe, model, (rank, n_processes) = step.recipe, step.model, world()
    rng = np.random.default_rng([recipe.seed, epoch])
    order = np.resize(rng.permutation(len(feed.images)), n_steps * recipe.batch_size)
    crop = partial(random_crop, epoch=epoch, recipe=recipe, cfg=model.cfg)
    own = order[rank::n_processes].copy()
    batches = feed(own, recipe.batch_size // n_processes, crop if recipe.augment else None)
    step.totals.zero_()
    with seeded(model.device, int(rng.integers(2**62)) + rank):  # for dropout
        for index, batch in enumerate(batches, 1):
            number = epoch * n_steps + index - 1
            step.number.fill_(number)
            step.lr_factor.fill_(recipe.lr_factor(number, recipe.epochs * n_steps))
            run_step(*batch)
            tick()
            if index % _STEPS_BETWEEN_CHECKS == 0 or index == n_steps:
                _require_finite(step, epoch)
    loss, accuracy = np.mean(gather(step.totals.tolist()), axis=0) / n_steps
    return float(loss), float(accuracy)


def _require_finite(step: Step, epoch: int) -> None:
    # The weights too: the update after the last finite loss must never be saved or returned.
    size = torch.nn.utils.get_total_norm(step.model.parameters())
    if not (step.totals[0] + size).isfinite():
        raise ValueError(
            f"The loss or the weights became NaN or infinite in epoch {epoch + 1}. Lower muon_lr "
            f"({step.recipe.muon_lr}) and adamw_lr ({step.recipe.adamw_lr}), or check any hooks."
        )


@torch.no_grad()
def _accuracy(model: HookedViT, feed: Feed, dtype: torch.dtype) -> float:
    rank, n_processes = world()
    forward, correct = MixedPrecision(model, dtype), torch.zeros((), device=model.device)
    own = np.arange(rank, len(feed.images), n_processes)
    model.eval()
    with torch.compiler.set_stance("force_eager"):  # too short to repay a compilation
        for pixels, _, labels in feed(own, 128 if model.device.type == "cpu" else 512):
            if len(labels):
                correct += (forward(normalize(pixels, feed.prep)).argmax(1) == labels).sum()
    model.train()
    return sum(gather(correct.item())) / len(feed.images)


@contextmanager
def _training_mode(model: HookedViT) -> Iterator[None]:
    was_training = model.training
    model.train().zero_grad()
    try:
        with torch.enable_grad():
            yield
    finally:
        model.train(was_training).zero_grad()


@contextmanager
def _undone_on_failure(model: HookedViT) -> Iterator[None]:
    first = {name: weight.to("cpu", copy=True) for name, weight in model.state_dict().items()}
    try:
        yield
    except BaseException:
        model.load_state_dict(first)
        raise
