"""Live modules: wrappers come off, and what a copy would lose is refused."""

import types

import pytest
import timm.utils
import torch
from torch import nn

import vitpe_interp as vi
from tests.checkpoints.oracles import NATIVE, TOLERANCE, timm_model, transformers_model, worst_error
from tests.helpers import pixels

WRAPPERS = {
    "compiled": torch.compile,
    "parallel": nn.DataParallel,
    "both": lambda module: torch.compile(nn.DataParallel(module)),
    "averaged": torch.optim.swa_utils.AveragedModel,
    "timm's average": timm.utils.ModelEmaV3,
    "timm's first average": timm.utils.ModelEma,
}


@pytest.fixture(params=["timm", "transformers"])
def module(request):
    if request.param == "timm":
        return timm_model("vit_tiny_patch16_224")
    return transformers_model("ViTForImageClassification")


def first_linear(module):
    return next((path, part) for path, part in module.named_modules() if type(part) is nn.Linear)


def assert_copied(wrapped, module):
    assert worst_error(vi.HookedViT.from_model(wrapped), module, pixels(2, NATIVE)) < TOLERANCE


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_comes_off(wrapper, module):
    wrapped = WRAPPERS[wrapper](module)
    assert_copied(wrapped, module.cpu())


def test_distributed_data_parallel(module):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert_copied(nn.parallel.DistributedDataParallel(module), module)
    finally:
        torch.distributed.destroy_process_group()


def test_a_users_wrapper_is_refused_with_the_part_to_pass(module):
    class Normalising(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

    with pytest.raises(ValueError, match=r"Normalising is not supported\. Its part `module`"):
        vi.HookedViT.from_model(Normalising())
    with pytest.raises(ValueError, match=r"Sequential is not supported\. Its part `1`"):
        vi.HookedViT.from_model(nn.Sequential(nn.Tanh(), module))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_pytorch_hook_is_refused_until_it_is_removed(register, module):
    wrapped, (path, linear) = nn.DataParallel(module), first_linear(module)
    for part, named in [(linear, path), (module, "module"), (wrapped, "module")]:
        refused = pytest.raises(ValueError, match=f"{named} has a PyTorch hook")
        with getattr(part, register)(lambda *_: None), refused:
            vi.HookedViT.from_model(wrapped)
    assert_copied(wrapped, module.cpu())


def test_what_transformers_leaves_behind_is_no_edit():
    module = transformers_model("ViTModel")
    module(pixels(2, NATIVE), output_hidden_states=True)
    module.enable_input_require_grads()
    module.compile()
    model = vi.HookedViT.from_model(module)
    assert worst_error(model, transformers_model("ViTModel"), pixels(2, NATIVE)) < TOLERANCE


def test_a_replaced_method_is_refused_until_it_is_restored(module):
    path, linear = first_linear(module)
    original, linear.forward = linear.forward, torch.tanh
    with pytest.raises(ValueError, match=f"{path} has its `forward` replaced"):
        vi.HookedViT.from_model(module)
    linear.forward = original
    assert_copied(module, module)


def test_a_replaced_method_other_than_forward():
    module = timm_model("vit_tiny_patch16_224")
    module._pos_embed = types.MethodType(lambda self, x: x, module)
    with pytest.raises(ValueError, match="`_pos_embed` replaced"):
        vi.HookedViT.from_model(module)


def test_a_part_of_the_users_own_class(module):
    class Rounding(nn.Linear):
        pass

    path, linear = first_linear(module)
    linear.__class__ = Rounding
    with pytest.raises(ValueError, match=f"{path} is .*Rounding"):
        vi.HookedViT.from_model(module)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (timm_model, "vit_small_patch16_rope_224"),
        (timm_model, "vit_small_patch16_rope_mixed_224"),
        (timm_model, "vit_small_patch16_dinov3_qkvb"),
        (transformers_model, "DINOv3ViTModel"),
        (transformers_model, "CLIPVisionModel"),
    ],
)
def test_an_edit_to_any_buffer_outside_the_state_dict_is_refused(build, name):
    buffers = dict(build(name).named_buffers()).keys() - build(name).state_dict().keys()
    assert buffers
    for path in buffers:
        module = build(name)
        module.get_buffer(path).add_(1)
        with pytest.raises(ValueError, match=f"buffer {path} is not what its settings give"):
            vi.HookedViT.from_model(module)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        assert vi.HookedViT.from_model(build(name).to(dtype)).dtype == dtype
