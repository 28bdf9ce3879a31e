"""A user's script, which test_distributed.py runs both alone and under torchrun."""

import os
import sys

import pytest

import vitpe_interp as vi
from tests.helpers import noise_images, small_model


def measure(n_images):
    metrics = [
        vi.SSDC(),
        vi.EffectiveRank(),
        vi.Accuracy(),
        vi.AttentionDistance(),
        vi.PositionalScore(),
        vi.PositionalComponents(),
        vi.CKA(),
        vi.PositionProbe(),
        vi.PositionProbe(kind="mlp", layers=1),
    ]
    conditions = {"intact": [], "permuted": vi.PermuteTokens()}
    return vi.measure(small_model(), noise_images(n_images), metrics, conditions, batch_size=4)


# Neither count divides evenly, and with 5 one process has no validation or test image.
COUNTS = (37, 5)


def audit():
    return vi.audit(small_model(n_layers=1), noise_images(14), {"raw": [], "no PE": vi.AblatePE()})


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    own_model = small_model(seed=rank)
    with pytest.raises(ValueError, match="different models"):
        vi.measure(own_model, noise_images())
    own_scale = {"scaled": vi.ScalePE(rank)}
    with pytest.raises(ValueError, match="different conditions"):
        vi.measure(small_model(), noise_images(), conditions=own_scale)
    in_function = {"moved": vi.MovePositions(to=lambda p, by=rank: p.roll(by, 1))}
    with pytest.raises(ValueError, match="different conditions"):
        vi.measure(small_model(), noise_images(), conditions=in_function)
    model = small_model()
    with model.intervene(own_scale["scaled"]), pytest.raises(ValueError, match="different open"):
        vi.measure(model, noise_images())
    alike = {
        "function": vi.MovePositions(to=lambda p: p),
        "fitted": vi.ErasePosition.fit(model, noise_images(), layers=1),
        "mean": vi.Ablate.fit(model, noise_images(), "z", heads=0),
    }
    vi.measure(model, noise_images(), conditions=alike)
    with vi.solo():
        assert vi.measure(own_model, noise_images()).table.n_images.eq(40).all()
    for count in COUNTS:
        measure(count).save(f"{sys.argv[1]}/{count}")
    audit().save(f"{sys.argv[1]}/audit")
