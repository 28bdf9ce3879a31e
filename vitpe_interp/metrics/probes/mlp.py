"""The probe of NoPos (Haviv et al., 2022): D → 2D → classes, fitted on a bounded sample."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.matmul import linear
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Tally
from vitpe_interp.metrics.probes.readout import Readout
from vitpe_interp.metrics.probes.task import Task, inverse_deviation
from vitpe_interp.precision import precise

LEARNING_RATE = 2e-3
BATCH_TOKENS = 256
STEPS_BETWEEN_CHECKS = 50
MAX_CHECKS = 100
PATIENCE = 5  # checks in a row at which the validation loss fell by less than MIN_GAIN
MIN_GAIN = 1e-3
MAX_VALIDATION_TOKENS = 4096


def keep_tokens(
    tally: Tally,
    activation: Activation,
    labels: Int[Tensor, "2 batch patch"],
    per_image: float,
    seed: int,
) -> None:
    """Keep a random `per_image` tokens of each image, a number that may be fractional.

    An image's id alone fixes its share and its draw, so batch size and rank play no part.
    """
    ids, n_patches = activation.batch.ids.cpu(), labels.shape[-1]
    quota = ((ids.double() + 1) * per_image).floor() - (ids.double() * per_image).floor()
    draws = activation.hook.run.draws.integers(seed, "probe sample", n_patches).cpu()
    chosen = draws.argsort(stable=True) < quota[:, None]
    key = (activation.batch.stage, activation.hook.block)
    for name, values in (
        ("tokens", activation.patches.float()),
        ("labels", labels.permute(1, 2, 0)),
    ):
        tally.kept.setdefault((key, name), []).append(values[chosen.to(values.device)].cpu())
    tally.kept.setdefault((key, "ids"), []).append(ids[:, None].expand_as(chosen)[chosen])


def _sample(
    tally: Tally, stage: str, layer: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The kept tokens and their two labels, in order of image and slot."""
    tokens, labels, ids = (
        torch.cat(tally.kept.pop(((stage, layer), name))) for name in ("tokens", "labels", "ids")
    )
    if len(ids) == 0:
        raise ValueError(f"budget_mb leaves room for no token of the {stage} images. Raise it.")
    order = ids.argsort(stable=True)
    return tokens[order].to(device), labels[order].to(device)


def fit_mlp(
    tally: Tally, layer: int | None, task: Task, seed: int, device: torch.device
) -> list[Readout]:
    """The probe and its control, from what `keep_tokens` kept."""
    tokens, labels = _sample(tally, "fit", layer, device)
    held, held_labels = _sample(tally, "validation", layer, device)
    generator = torch.Generator().manual_seed(seed)
    few = torch.randperm(len(held), generator=generator)[:MAX_VALIDATION_TOKENS].to(device)
    variance, mean = torch.var_mean(precise(tokens), 0, correction=0)
    centre, scale = (x.float().to(device) for x in (mean, inverse_deviation(mean, variance)))
    tokens, held = tokens.sub_(centre).mul_(scale), (held[few] - centre) * scale
    readouts = []
    for label, held_label in zip(labels.T, held_labels[few].T, strict=True):
        hidden, hidden_bias, *output = _train(tokens, label, held, held_label, task, generator)
        readouts.append(Readout(centre, output[0], output[1], hidden * scale, hidden_bias))
    return readouts


def _train(
    tokens: Float[Tensor, "token width"],
    labels: Int[Tensor, " token"],
    held: Float[Tensor, "held width"],
    held_labels: Int[Tensor, " held"],
    task: Task,
    generator: torch.Generator,
) -> list[Tensor]:
    """The two weights and biases at the check with the lowest validation loss."""
    width = tokens.shape[1]
    weights = []
    for n_out, n_in in ((2 * width, width), (task.n_classes, 2 * width)):
        weight = torch.randn(n_out, n_in, generator=generator) / math.sqrt(3 * n_in)
        weights += [part.to(tokens).requires_grad_() for part in (weight, torch.zeros(n_out))]

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(linear(linear(x, *weights[:2]).relu(), *weights[2:]), y)

    optimiser = torch.optim.Adam(weights, LEARNING_RATE)
    best, lowest, stalled = weights, math.inf, 0
    for _ in range(MAX_CHECKS):
        shape = (STEPS_BETWEEN_CHECKS, BATCH_TOKENS)
        for rows in torch.randint(len(tokens), shape, generator=generator).to(tokens.device):
            optimiser.zero_grad()
            with torch.enable_grad():
                loss(tokens[rows], labels[rows]).backward()
            optimiser.step()
        current = loss(held, held_labels).item()
        stalled = 0 if current < lowest - MIN_GAIN else stalled + 1
        if current < lowest:
            best, lowest = [part.detach().clone() for part in weights], current
        if stalled == PATIENCE:
            break
    return best
