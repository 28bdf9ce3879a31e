"""A value for each image reaches that image, however the images are batched."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, small_model

MODEL, IMAGES = small_model(n_registers=2), noise_images(6)
X = MODEL.preprocess(IMAGES)
OTHERS = MODEL.run_with_cache(X.flip(0))[1]
RANDOM = torch.rand(6, 12, generator=torch.Generator().manual_seed(0))
MASKS, ORDERS = (RANDOM < 0.5).view(6, 3, 4), RANDOM.argsort()

EDITS = {
    "cache": vi.Patch("z", OTHERS, layers=1),
    "dict": vi.Patch("mlp_out", dict(OTHERS), layers=0),
    "masks": vi.Ablate("resid_pre", layers=1, region=MASKS),
    "permutations": vi.PermuteTokens(permutation=ORDERS),
    "moves": vi.MovePositions(to=ORDERS),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_measure_gives_each_image_its_own_row(edit, batch_size):
    expected = F.cross_entropy(MODEL(X, interventions=edit), torch.tensor(IMAGES.labels)).item()
    table = vi.measure(MODEL, IMAGES, vi.Loss(), {"a": edit}, batch_size=batch_size).table
    assert table.value[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_rows_for_other_images_are_refused_even_if_a_batch_has_as_many(edit):
    with pytest.raises(ValueError, match="is for 6 images, and 12 are being run"):
        vi.measure(MODEL, noise_images(12), vi.Loss(), {"a": edit}, batch_size=6)
    with pytest.raises(ValueError, match="is for 6 images, and 12 are being run"):
        vi.patching_sweep(MODEL, noise_images(12), target=edit, batch_size=6)
    with pytest.raises(ValueError, match="is for 6 images, and 12 are being run"):
        vi.Ablate.fit(MODEL, noise_images(12), "z", layers=2, interventions=edit)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_sweep_in_batches_is_the_sweep_of_all_at_once(method):
    options = {"target": EDITS["cache"], "regions": {"own": MASKS}, "method": method}
    whole, parts = (
        vi.patching_sweep(MODEL, X, "region", batch_size=size, **options).table.score
        for size in (6, 2)
    )
    np.testing.assert_allclose(parts, whole, atol=1e-4)


@pytest.mark.parametrize("point", ["hook_input", "patch_embed", ("z", 1), ("pattern", 1)])
def test_each_mask_acts_on_its_own_image(point):
    together = MODEL(X, interventions=vi.Ablate(point, region=MASKS))
    alone = [MODEL(x[None], interventions=vi.Ablate(point, region=m)) for x, m in zip(X, MASKS)]  # noqa: B905
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("region", "tokens"), [("class", [0]), ("registers", [2, 3])])
def test_regions_name_kinds_of_token(region, tokens):
    model = small_model(distillation_token=True, n_registers=2)
    cache = model.run_with_cache(X, interventions=vi.Ablate("mlp_out", region=region))[1]
    assert (cache["mlp_out", 0] == 0).all(2).all(0).nonzero().flatten().tolist() == tokens
    with pytest.raises(ValueError, match="holds no token"):
        small_model(class_token=False, pooling="mean")(
            X, interventions=vi.Ablate("z", region=region)
        )
