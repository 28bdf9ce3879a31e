"""One training step: augment, forward, backward, update. The same on every device."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, final

import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from vitpe_interp.data.preprocess import normalize
from vitpe_interp.distributed import gradient_group, world
from vitpe_interp.hooks.draws import Draws
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.model.call import CallOptions
from vitpe_interp.training.augment import N_DRAWS, augment
from vitpe_interp.training.optimizer import Optimizer
from vitpe_interp.training.recipe import Recipe
from vitpe_interp.vit import HookedViT

# On the CPU a batch goes through in parts, with about this many of the MLP's hidden values for each
# thread. Their activations stay in cache, where a whole batch's would come fresh from the system.
_VALUES_PER_THREAD = 2**19 + 2**15


@final
class MixedPrecision(nn.Module):
    """`model`, computing in `dtype` while its weights and their gradients stay in fp32."""

    def __init__(self, model: HookedViT, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, x: Tensor, **options: Any) -> Float[Tensor, "batch classes"]:
        mixed, narrow = self.dtype != torch.float32, {}
        if mixed and x.is_cpu:
            # Autocast alone keeps the stream in fp32, and eager casts around each product are slow.
            narrow = {
                name: weight.to(self.dtype)
                for name, weight in self.model.named_parameters()
                if not name.startswith("position.")
            }
        with torch.autocast(x.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            logits: Tensor = (
                functional_call(self.model, narrow, x, options, tie_weights=False)
                if narrow
                else self.model(x, **options)
            )
        return logits.float()


@final
class Step:
    """Trains `model` on one batch. All that varies is a tensor, so a CUDA graph can replay it.

    Attributes:
        number: The number of the step, which the caller sets.
        lr_factor: The share of the peak learning rates, which the caller sets.
        totals: The sums of each step's loss and accuracy, which the caller clears.
    """

    def __init__(
        self,
        model: HookedViT,
        recipe: Recipe,
        interventions: tuple[Intervention, ...],
        cropped: bool,
        n_images: int,
    ) -> None:
        self.model, self.recipe = model, recipe
        self.interventions, self.cropped, self.n_images = interventions, cropped, n_images
        self.optimizer = Optimizer(model, recipe)
        self.number = torch.zeros((), dtype=torch.int64, device=model.device)
        self.lr_factor = torch.zeros((), device=model.device)
        self.totals = torch.zeros(2, device=model.device)
        self.augment: Callable[..., tuple[Tensor, Tensor]] = augment
        self.forward: Callable[..., Tensor] = MixedPrecision(model, recipe.dtype(model.device))
        self.no_sync: Callable[[], Any] = nullcontext
        if world()[1] > 1:
            shared = DistributedDataParallel(
                self.forward,
                process_group=gradient_group(model.device),
                find_unused_parameters=True,
            )
            self.forward, self.no_sync = shared, shared.no_sync

    def __call__(
        self,
        pixels: UInt8[Tensor, "batch 3 height width"],
        ids: Int[Tensor, " batch"],
        labels: Int[Tensor, " batch"],
    ) -> None:
        cfg, recipe, n_images = self.model.cfg, self.recipe, len(pixels)
        x = pixels.float().div_(255)
        targets = x.new_zeros(n_images, cfg.n_classes).scatter_(1, labels[:, None], 1.0)
        if recipe.augment:
            draws = Draws(ids, self.number).uniform(recipe.seed, "augment", N_DRAWS)
            x, targets = self.augment(x, targets, draws, recipe.augment, recipe.mixup, self.cropped)
        x = normalize(x, cfg.transform)

        hidden_values = n_images * (cfg.n_prefix + cfg.grid[0] * cfg.grid[1]) * cfg.d_mlp
        part_values = _VALUES_PER_THREAD * torch.get_num_threads()
        n_parts = min(n_images, -(-hidden_values // part_values)) if x.is_cpu else 1
        parts = zip(*(t.tensor_split(n_parts) for t in (x, ids, labels, targets)), strict=True)
        for index, (part, part_ids, part_labels, part_targets) in enumerate(parts, 1):
            with nullcontext() if index == n_parts else self.no_sync():
                logits = self._logits(part, part_ids)
                loss = F.cross_entropy(
                    logits, part_targets, reduction="sum", label_smoothing=recipe.label_smoothing
                )
                (loss / n_images).backward()
            correct = (logits.argmax(1) == part_labels).sum()
            self.totals += torch.stack([loss.detach(), correct]) / n_images
        self.optimizer.step(self.lr_factor)
        self.model.zero_grad()

    def _logits(self, x: Tensor, ids: Tensor) -> Tensor:
        options: CallOptions = {}  # a call with no keywords is the one that compiles whole
        if self.interventions:
            options = {"interventions": self.interventions, "image_ids": ids, "step": self.number}
        if self.interventions or self.model.scopes.active():
            options["rows"] = BatchRows(ids, self.n_images)
        return self.forward(x, **options)
