import copy

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import relative_error, small_model
from vitpe_interp.training.optimizer import Optimizer, orthogonalize


@pytest.mark.parametrize("shape", [(48, 16), (16, 48)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalize_keeps_singular_vectors_and_evens_out_the_values(shape, dtype):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-6, 1, 1e3])[:, None, None]
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    values = u.mT @ orthogonalize(matrices, dtype) @ vh.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert ((diagonal > 0.6) & (diagonal < 1.25)).all()
    assert (values - diagonal.diag_embed()).abs().max() < 0.05


def test_updates_match_torchs_own_muon_and_adamw():
    model = small_model("relative_bias")
    first, twin = copy.deepcopy(model), copy.deepcopy(model)
    ours = Optimizer(model, vi.Recipe(precision="fp32"))
    rest = dict(twin.named_parameters())
    matrices = [rest.pop(n) for n, w in list(rest.items()) if "blocks" in n and w.ndim == 2]
    tables = [rest.pop(n) for n in list(rest) if n.startswith("position")]
    linear = [rest.pop("patch_embed.weight"), rest.pop("head.weight")]
    groups = [
        {"params": tables, "lr": 0.01},
        {"params": linear, "weight_decay": 0.05},
        {"params": list(rest.values())},
    ]
    theirs = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.05),
        torch.optim.AdamW(groups, lr=0.001, betas=(0.9, 0.95), weight_decay=0),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight, same in zip(model.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn(weight.shape, generator=generator)
            same.grad = weight.grad.clone()
        ours.step(torch.tensor(0.5))
        for optimizer in theirs:
            optimizer.step()
    for name, start in first.state_dict().items():
        moved, expected = model.state_dict()[name] - start, twin.state_dict()[name] - start
        # torch's Muon always iterates in bf16.
        tolerance = 0.06 if "blocks" in name and start.ndim == 2 else 1e-3
        assert relative_error(moved, expected) < tolerance, name


def test_the_schedule_rises_holds_and_falls():
    factors = [vi.Recipe(warmup=0.2, cooldown=0.5).lr_factor(step, 10) for step in range(10)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])
    assert vi.Recipe(warmup=0, cooldown=0).lr_factor(0, 1) == 1
