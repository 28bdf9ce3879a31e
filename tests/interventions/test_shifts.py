import io
import pickle

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import skimage.data
import torch
from PIL import Image

import vitpe_interp as vi
from vitpe_interp.interventions import stylize

PREP = vi.Preprocessing(resize=32, mean=(0.48, 0.45, 0.4), std=(0.23, 0.22, 0.3))
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in (PREP.mean, PREP.std))
SHIFTS = [vi.JPEG(), vi.GaussianBlur(), vi.GaussianNoise(), vi.Stylize(1), vi.Resize((16, 24))]


def tiny(patch_size=4):
    sizes = {"d_model": 8, "n_layers": 1, "n_heads": 1, "d_mlp": 8, "patch_size": patch_size}
    return vi.HookedViT(vi.HookedViTConfig(image_size=8 * patch_size, preprocessing=PREP, **sizes))


def photos(height=32, width=48, names=("astronaut", "chelsea", "coffee", "rocket")):
    images = (Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names)
    return [image.resize((width, height)) for image in images]


def tensor(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def shifted(shift, pixels, model=None, **options):
    """What the model sees, on the scale of [0, 1]."""
    x = (pixels - MEAN) / STD
    _, cache = (model or tiny()).run_with_cache(x, "hook_input", interventions=shift, **options)
    return cache["hook_input"].float() * STD + MEAN


def psnr(a, b):
    return -10 * (a - b).square().mean(dim=(1, 2, 3)).log10().mean()


@pytest.mark.parametrize("quality", [1, 5, 90])
def test_jpeg_matches_a_file_written_by_pillow(quality):
    files = [io.BytesIO() for _ in range(4)]
    for photo, file in zip(photos(), files, strict=True):
        photo.save(file, "JPEG", quality=quality)
    expected = tensor([Image.open(file) for file in files])
    torch.testing.assert_close(shifted(vi.JPEG(quality), tensor(photos())), expected)


@pytest.mark.parametrize("sigma", [0, 0.4, 2.5, 20, 300])
def test_blur_matches_scipy(sigma):
    pixels = tensor(photos())
    expected = scipy.ndimage.gaussian_filter(pixels.numpy(), (0, 0, sigma, sigma), truncate=8)
    np.testing.assert_allclose(shifted(vi.GaussianBlur(sigma), pixels), expected, atol=1e-5)


def test_noise_is_normal_independent_and_clipped():
    grey = torch.full((4, 3, 64, 64), 0.5)
    noise = shifted(vi.GaussianNoise(0.05), grey, image_ids=range(4)) - grey
    assert scipy.stats.kstest(noise.flatten() / 0.05, "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(noise.reshape(12, -1)) - np.eye(12)).max() < 0.07
    loud = shifted(vi.GaussianNoise(1), grey)
    assert [loud.min(), loud.max()] == pytest.approx([0, 1], abs=1e-6)


@pytest.mark.parametrize("kind", [vi.GaussianNoise, vi.Stylize])
def test_draws_follow_seed_id_and_step_and_not_the_batch(kind):
    pixels, ids = tensor(photos()), [7, 8, 9, 10]
    whole = shifted(kind(0.5), pixels, image_ids=ids)
    alone = shifted(kind(0.5), pixels[2:3], image_ids=[9])
    torch.testing.assert_close(alone, whole[2:3], atol=1e-4, rtol=0)
    for other in (
        shifted(kind(0.5, seed=1), pixels, image_ids=ids),
        shifted(kind(0.5), pixels, image_ids=ids, step=1),
        shifted(kind(0.5), pixels, image_ids=range(4)),
    ):
        assert psnr(other[None].flatten(1, 2), whole[None].flatten(1, 2)) < 35


@pytest.mark.parametrize("size", [(16, 16), (12, 20), (64, 56)])
def test_resize_matches_pillow(size):
    pixels = tensor(photos())
    planes = [Image.fromarray(plane.numpy()).resize(size[::-1]) for plane in pixels.flatten(0, 1)]
    got = shifted(vi.Resize(list(size)), pixels).flatten(0, 1)
    np.testing.assert_allclose(got, np.stack(planes).clip(0, 1), atol=1e-5)


def test_resize_names_the_nearest_size():
    with pytest.raises(ValueError, match="nearest size that works is 32×32"):
        shifted(vi.Resize(33), tensor(photos()))


@pytest.mark.parametrize("alpha", [0, 0.1, 1])
def test_adain_follows_its_definition(alpha):
    content, style = torch.randn(2, 2, 5, 9, 7, generator=torch.Generator().manual_seed(0))
    style = 3 * style + 2
    scale, centre = torch.std_mean(style, dim=(2, 3), correction=0, keepdim=True)
    full = torch.nn.functional.instance_norm(content) * scale + centre
    got = stylize.adain(content, stylize.moments(style), alpha)
    torch.testing.assert_close(got, torch.lerp(content, full, alpha), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(224, 224), (32, 32), (35, 49)])
def test_alpha_zero_nearly_gives_the_input_through_the_decoder(size):
    pixels = tensor(photos(*size))
    assert (
        33 < psnr(shifted(vi.Stylize(0), pixels, tiny(7 if size[0] % 7 == 0 else 4)), pixels) < 60
    )


def test_alpha_zero_nearly_gives_cifar_back(data_dir):
    pixels = tensor(list(vi.load_images(data_dir / "cifar10-jpeg", split="test", limit=64)))
    assert psnr(shifted(vi.Stylize(0), pixels), pixels) > 35


@pytest.mark.parametrize("name", ["grass", "immunohistochemistry", "hubble_deep_field"])
def test_alpha_one_takes_the_statistics_of_the_style(name):
    pixels, style = tensor(photos(64, 64)), photos(64, 64, [name])
    styled = shifted(vi.Stylize(1, styles=style), pixels)
    encoder, _ = stylize.networks(pixels.device)
    for view in (encoder, lambda x: x):
        before, after, goal = (
            torch.cat(torch.std_mean(view(x), dim=(2, 3)), 1)
            for x in (pixels, styled, tensor(style))
        )
        assert (after - goal).norm() < 0.4 * (before - goal).norm()


def test_each_image_gets_one_whole_style(monkeypatch):
    monkeypatch.setattr(stylize, "_PIXELS_AT_ONCE", 5 * 32 * 48)
    pixels, styles = tensor(photos()).repeat(4, 1, 1, 1), photos(names=["grass", "coffee"])
    mixed = shifted(vi.Stylize(1, styles), pixels, image_ids=range(16))
    each = torch.stack([shifted(vi.Stylize(1, style), pixels) for style in styles])
    matches = (each - mixed).abs().amax(dim=(2, 3, 4)) < 1e-4
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()


def test_loading_leaves_the_generator_and_autograd_alone():
    stylize.networks.cache_clear()
    model, x = tiny(), tensor(photos())
    state = torch.get_rng_state()
    with torch.inference_mode():
        model(x, interventions=vi.Stylize())
    assert torch.equal(torch.get_rng_state(), state)
    model(x.requires_grad_(), interventions=vi.Stylize()).sum().backward()
    assert x.grad.abs().sum() > 0


@pytest.mark.parametrize("shift", SHIFTS, ids=repr)
def test_half_precision_autocast_and_pickling(shift):
    pixels, ids = tensor(photos()), range(4)
    exact = shifted(shift, pixels, image_ids=ids)
    for dtype in (torch.float16, torch.bfloat16):
        half = shifted(shift, pixels, tiny().to(dtype), image_ids=ids)
        assert (half - exact).abs().mean() < 0.01
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(shifted(shift, pixels, image_ids=ids), exact)
    assert pickle.loads(pickle.dumps(shift)) == shift


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (vi.JPEG, "quality", [0, 101, 0.5, True, "5"]),
        (vi.GaussianBlur, "sigma", [-1, float("nan"), float("inf"), "1"]),
        (vi.GaussianNoise, "std", [-0.1, None]),
        (vi.GaussianNoise, "seed", [0.5, 2**64]),
        (vi.Stylize, "alpha", [-0.1, 1.1]),
        (vi.Resize, "size", [0, 1.5, (8, 8, 8)]),
    ],
)
def test_bad_arguments(kind, name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"{name}|height"):
            kind(**{name: value})


def test_missing_styles_fail_at_once(tmp_path):
    with pytest.raises(OSError, match="nowhere"):
        vi.Stylize(styles=tmp_path / "nowhere")
