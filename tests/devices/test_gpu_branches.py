"""What only a CUDA machine reaches, with stand-ins for CUDA."""

import runpy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils import _triton

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from vitpe_interp import distributed
from vitpe_interp.devices import can_compile
from vitpe_interp.training import gpu

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize("has_triton", [False, True])
@pytest.mark.parametrize("interventions", [(), (vi.AblatePE(),)])
def test_training_compiles_only_with_triton(has_triton, interventions, monkeypatch):
    monkeypatch.setattr(_triton, "has_triton", lambda: has_triton)
    monkeypatch.setattr(torch, "compile", lambda function, **_: "compiled")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(gpu, "is_replayable", lambda step: False)
    model = SimpleNamespace(device=CUDA, compile_blocks=False, scopes=small_model().scopes)
    step = SimpleNamespace(model=model, interventions=interventions, augment=None, forward=None)
    with gpu.accelerated(step):
        assert bool(step.augment) == bool(step.forward or model.compile_blocks) == has_triton
    assert not can_compile(CPU)


def test_stylize_convolves_in_full_fp32_and_leaves_the_setting():
    settings, seen = torch.backends.cudnn.conv, set()

    def note(module, inputs):
        if isinstance(module, torch.nn.Conv2d):
            seen.add(settings.fp32_precision)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        small_model()(pixels(), interventions=vi.Stylize(styles=noise_images(1)))
    assert seen == {"ieee"}
    assert settings.fp32_precision == "tf32"


@pytest.fixture
def rank_five(monkeypatch):
    """The sixth process on a machine with four GPUs. Returns what torch was asked for."""
    asked = SimpleNamespace(on_first_use=[], gpus=[], backends=[])
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "5")
    stand_ins = {
        torch.cuda: {
            "is_available": lambda: True,
            "device_count": lambda: 4,
            "set_device": asked.gpus.append,
            "_lazy_call": asked.on_first_use.append,
        },
        dist: {
            "init_process_group": asked.backends.append,
            "new_group": lambda backend: asked.backends.append(backend),
            "get_rank": lambda: 5,
            "get_world_size": lambda: 8,
        },
    }
    for module, functions in stand_ins.items():
        for name, function in functions.items():
            monkeypatch.setattr(module, name, function)
    monkeypatch.setattr("atexit.register", lambda function: None)
    return asked


@pytest.mark.parametrize(("current", "chosen"), [(0, [1]), (2, [])])
def test_a_process_takes_its_own_gpu_once_cuda_is_used(rank_five, current, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    runpy.run_path(distributed.__file__)
    assert rank_five.gpus == []
    for call in rank_five.on_first_use:
        call()
    assert rank_five.gpus == chosen


@pytest.mark.parametrize(
    ("device", "has_nccl", "backends"),
    [(CPU, True, ["gloo"]), (CUDA, True, ["gloo", "nccl"]), (CUDA, False, ["gloo"])],
)
def test_only_gradients_on_cuda_use_nccl(rank_five, device, has_nccl, backends, monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert distributed.world() == (5, 8)
    distributed.gradient_group.__wrapped__(device)
    assert (rank_five.backends, rank_five.gpus) == (backends, [])
