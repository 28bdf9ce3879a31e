import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import vitpe_interp as vi
from tests.repair.planted import IMAGES, AtTheOutput, blind_model

MODEL = blind_model()
PLAIN_PATCHES = (
    np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3), np.uint8).repeat(4, 1).repeat(4, 2)
)
PLACES = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))
CONDITIONS = {"$content$": [], "position": AtTheOutput(lambda x, noise: PLACES.expand_as(x))}


def panels(figure):
    return [np.asarray(ax.images[0].get_array()) for ax in figure.axes]


@pytest.mark.parametrize("joint", [False, True])
def test_the_colours_are_the_principal_components(joint):
    features = MODEL.patch_features(MODEL.preprocess(IMAGES[:2]))
    drawn = np.stack(panels(vi.plot.pca_rgb(features, joint=joint)))[: 1 + joint]
    scores = PCA(3).fit_transform(features[: 1 + joint].detach().flatten(0, 2))
    for colour, score in zip(drawn.reshape(-1, 3).T, scores.T, strict=True):
        assert abs(np.corrcoef(colour, score)[0, 1]) > 0.99
        assert (colour.min(), colour.max()) == (0, 1)


def test_a_model_gives_its_pictures_and_a_row_for_each_condition():
    figure = vi.plot.pca_rgb(MODEL, IMAGES[:2], CONDITIONS | {"permuted": vi.PermuteTokens()})
    shown = panels(figure)
    assert [ax.get_ylabel() for ax in figure.axes[::2]] == ["", *CONDITIONS, "permuted"]
    np.testing.assert_allclose(shown[1], np.asarray(IMAGES[1]) / 255, atol=1e-5)
    np.testing.assert_allclose(shown[4], shown[5])
    np.testing.assert_allclose(shown[6], shown[2], atol=1e-3)  # each patch is back in its place
    assert (panels(vi.plot.pca_rgb(np.ones((3, 4, 5))))[0] == 0.5).all()


def test_one_picture_is_matched_with_its_mirror_image():
    content, position = vi.plot.patch_matches(MODEL, PLAIN_PATCHES, CONDITIONS, n=6).axes
    assert content.get_title().startswith("$content$: 100%")
    assert position.get_title().startswith("position: 0%")
    assert [ax.images[2].get_array()[..., 3].any() for ax in (content, position)] == [False, True]
    left = content.images[1].get_extent()[0]
    assert len(content.lines) == 6
    for mirrored, in_place in zip(content.lines, position.lines, strict=True):
        (x, y), (x_mirrored, y_mirrored) = mirrored.get_xydata()
        assert (x_mirrored - left, y_mirrored) == pytest.approx((8 - x, y))
        assert in_place.get_xydata()[1] == pytest.approx((x + left, y))


def test_two_pictures_are_matched_with_each_other():
    x = MODEL.preprocess(IMAGES[:1])
    content, position = vi.plot.patch_matches(MODEL, torch.cat([x, x.roll(12, 2)]), CONDITIONS).axes
    assert {(end - start) % 6 for start, end in (line.get_ydata() for line in content.lines)} == {3}
    assert ": 0% match within a cell" in content.get_title()
    assert ": 100% match within a cell" in position.get_title()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: vi.plot.patch_matches(MODEL, IMAGES[:3]), "at most 2 pictures, not 3"),
        (lambda: vi.plot.pca_rgb(MODEL, IMAGES), "at most 16 pictures, not 60"),
        (lambda: vi.plot.pca_rgb(MODEL), "Give the pictures too"),
        (lambda: vi.plot.pca_rgb(np.ones((12, 5))), r"\(batch, rows, columns, width\)"),
        (lambda: vi.plot.pca_rgb(np.ones((3, 4, 5)), IMAGES), "go with a model"),
        (lambda: vi.plot.pca_rgb(np.full((3, 4, 5), np.nan)), "not all finite"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
