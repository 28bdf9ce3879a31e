from functools import partial

import pytest
import skimage.data
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision.models import ViT_B_16_Weights
from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings

import vitpe_interp as vi
from tests.checkpoints.oracles import NATIVE, TOLERANCE, WIDE, randomised, worst_error
from tests.helpers import pixels


def vit(size=16, patch=4, **options):
    norm = partial(nn.LayerNorm, eps=1e-2)
    return randomised(VisionTransformer(size, patch, 2, 2, 32, 48, norm_layer=norm, **options))


def on_any_grid(module, x):
    """Its `forward`, which takes only squares, with the table resized in the same way."""
    patches, table = module.conv_proj(x), module.encoder.pos_embedding
    cells = table[:, 1:].mT.unflatten(-1, (4, 4))
    cells = F.interpolate(cells, patches.shape[2:], mode="bicubic", align_corners=True)
    first = (module.class_token + table[:, :1]).expand(len(x), -1, -1)
    stream = torch.cat([first, (patches + cells).flatten(2).mT], 1)
    return module.heads(module.encoder.ln(module.encoder.layers(stream))[:, 0])


@pytest.mark.parametrize("heads", [None, nn.Linear(32, 3), nn.Identity()])
def test_agrees_with_torchvision(heads):
    module, larger = vit(num_classes=5), vit(24, num_classes=5)
    if heads is not None:
        module.heads = larger.heads = heads
    larger.load_state_dict(interpolate_embeddings(24, 4, module.state_dict()))
    model = vi.HookedViT.from_model(module)
    assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE
    assert worst_error(model, larger, pixels(2, (24, 24))) < TOLERANCE
    assert worst_error(model, module, pixels(2, WIDE), on_any_grid) < TOLERANCE


@pytest.mark.parametrize("weights", list(ViT_B_16_Weights))
def test_its_weights_tell_the_preprocessing_and_the_classes(weights):
    module, image = vit(weights.meta["min_size"][0], 16), Image.fromarray(skimage.data.chelsea())
    assert "ViT_B_16_Weights" in vi.HookedViT.from_model(module).cfg.why_no_preprocessing
    for given in (weights.transforms(), weights):
        model = vi.HookedViT.from_model(module, preprocessing=given)
        expected = weights.transforms()(image)
        torch.testing.assert_close(model.preprocess(image)[0], expected, atol=1e-5, rtol=0)
    assert model.cfg.class_names[0] == "tench"


def test_what_is_not_implemented_is_refused_by_name():
    with pytest.raises(ValueError, match="representation_size=8 is not supported"):
        vi.HookedViT.from_model(vit(representation_size=8))
    module = vit()
    module.encoder.layers[1].ln_2.eps = 0.5
    with pytest.raises(ValueError, match="More than one LayerNorm eps"):
        vi.HookedViT.from_model(module)
    module.heads = nn.Sequential(nn.Linear(32, 3), nn.Softmax(-1))
    with pytest.raises(ValueError, match=r"heads\.0='Linear' is not supported"):
        vi.HookedViT.from_model(module)
