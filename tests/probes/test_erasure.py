import numpy as np
import pytest
import torch
from scipy import linalg

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from tests.probes.planted import COORDINATES, Plant, row, streams, with_coordinates


def test_it_is_the_leace_formula():
    model, images = small_model(), noise_images()
    x = streams(model, images, 1).flatten(0, 1).numpy()
    z = COORDINATES.repeat(len(images), 1).numpy()
    joint = np.cov(x.T, z.T)
    root = linalg.sqrtm(joint[:32, :32])
    whitened = np.linalg.solve(root, joint[:32, 32:])
    change = root @ whitened @ np.linalg.pinv(whitened) @ np.linalg.inv(root)
    erased = streams(model, images, 1, vi.ErasePosition.fit(model, images, layers=1))
    np.testing.assert_allclose(erased.flatten(0, 1), x - (x - x.mean(0)) @ change.T, atol=1e-4)


@pytest.mark.parametrize("site", ["resid_pre", "ln1_out"])
def test_no_layer_keeps_any_covariance_with_position(site):
    model, images, planted = small_model(), noise_images(), Plant(with_coordinates)
    erase = vi.ErasePosition.fit(model, images, site=site, interventions=planted)
    assert next(iter(erase.rank.values())) == 2
    for layer, rank in enumerate(erase.rank.values()):
        tokens = streams(model, images, layer, planted + erase, site)
        covariance = tokens.mean(0).T @ (COORDINATES - COORDINATES.mean(0)).double() / 12
        noise = tokens.std((0, 1))[:, None] / (12 * len(images)) ** 0.5
        assert (covariance.abs() < 1e-4 + (0 if rank == 2 else 4 * noise)).all()


@pytest.mark.parametrize(
    ("target", "probed", "metric", "rank"),
    [("coordinates", "cell", "probe_r2", 2), ("column", "column", "probe_accuracy", 3)],
)
def test_a_fresh_probe_is_at_chance_on_unseen_images_but_not_after_the_control(
    target, probed, metric, rank
):
    model = small_model()
    with torch.no_grad():
        model.position.schemes["learned"].table *= 4
    erase = vi.ErasePosition.fit(model, noise_images(1000), layers=[0, 2], target=target)
    assert set(erase.rank.values()) == set(erase.control(1).rank.values()) == {rank}
    probe = vi.PositionProbe(layers=[0, 2], target=probed)
    conditions = {"erased": erase, "control": erase.control(1)}
    result = vi.measure(model, noise_images(500, seed=7), probe, conditions)
    for layer in (0, 2):
        erased, control = (row(result, metric, condition=c, layer=layer) for c in conditions)
        assert erased.value == pytest.approx(erased.chance, abs=0.04)
        assert control.value > control.chance + 0.3


def test_it_is_the_same_map_on_any_grid():
    model = small_model()
    erase = vi.ErasePosition.fit(model, noise_images(), layers=1)

    def before_and_after(x):
        caches = (model.run_with_cache(x, interventions=parts)[1] for parts in ([], erase))
        before, after = (cache["resid_pre", 1][:, 1:].flatten(0, 1).double() for cache in caches)
        return torch.nn.functional.pad(before, (0, 1), value=1), after

    affine = torch.linalg.lstsq(*before_and_after(pixels(20))).solution
    before, after = before_and_after(pixels(size=(28, 8)))
    torch.testing.assert_close(after, before @ affine, atol=1e-4, rtol=0)
    assert not torch.allclose(after, before[:, :-1], atol=1e-2)


def test_the_control_is_seeded_and_removes_its_rank():
    model, images = small_model(), noise_images()
    erase = vi.ErasePosition.fit(model, images, layers=1)
    state = torch.get_rng_state()
    first, again, other = (streams(model, images, 1, erase.control(seed)) for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
    assert torch.linalg.matrix_rank((first - first.mean((0, 1))).flatten(0, 1), rtol=1e-5) == 30


def test_it_refuses_to_erase_most_of_the_stream_or_none_of_it():
    model, images = small_model(d_model=16), noise_images(400)
    model.W_pos.data.mul_(10)
    with pytest.raises(vi.NotApplicableError, match="11 of 16"):
        vi.ErasePosition.fit(model, images, target="cell")
    with pytest.raises(vi.NotApplicableError, match="no linear trace"):
        vi.ErasePosition.fit(model, images, layers=0, interventions=Plant(torch.ones_like))
    with pytest.raises(ValueError, match="Did you mean 'row'"):
        vi.ErasePosition.fit(model, images, target="rows")
