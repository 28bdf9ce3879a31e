"""Models to train: a new one, or a trained one with a new head."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.devices import seeded
from vitpe_interp.errors import require_positive
from vitpe_interp.model.rebuilding import require_as_configured
from vitpe_interp.vit import HookedViT


def new_model(cfg: HookedViTConfig, seed: int = 0) -> HookedViT:
    """An untrained model.

    Args:
        cfg: The architecture.
        seed: It alone decides the weights.

    Returns:
        The model, on the CPU.
    """
    with seeded(torch.device("cpu"), seed):
        return HookedViT(cfg)


def with_new_head(model: HookedViT, classes: Sequence[str] | int, seed: int = 0) -> HookedViT:
    """A copy of `model` with an untrained head, to train on other classes.

    Example:
        ```python
        tuned = vi.with_new_head(vi.HookedViT.from_pretrained("cifar10-rope"), pets.classes)
        vi.train(tuned, pets)
        ```

    Args:
        model: It is left as it is. The copy has neither its head or projection, nor its hooks.
        classes: The name of each logit, or their number if the labels have no names.
        seed: It alone decides the new head's weights.

    Returns:
        The copy, in fp32 on the same device. Frozen parameters stay frozen, and the head is not.
    """
    names = classes if isinstance(classes, Sequence) else None
    n_classes = len(classes) if isinstance(classes, Sequence) else classes
    require_positive(classes=n_classes)
    provenance = {"new_head_seed": seed, "started_from": dict(model.cfg.provenance)}
    cfg = replace(
        model.cfg, n_classes=n_classes, class_names=names, d_projection=0, provenance=provenance
    )
    cfg = replace(cfg, problem_type=HookedViTConfig.problem_type, cosine_head=False)
    require_as_configured(model, "with_new_head copies", but=("head", "projection"))
    copy, trained = new_model(cfg, seed), model.state_dict(keep_vars=True)
    for name, tensor in copy.state_dict(keep_vars=True).items():
        if not name.startswith("head."):
            tensor.detach().copy_(trained[name].detach())
            tensor.requires_grad_(trained[name].requires_grad)
    return copy.to(model.device).train(model.training)
