"""`shapes`: a generated task that cannot be solved without position."""

import einops
import numpy as np

from vitpe_interp.data.images import Images
from vitpe_interp.data.sources import ArraySource

_COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 200, 60),
    "blue": (50, 70, 230),
    "yellow": (230, 215, 40),
}
_SCENES = {"train": 4096, "test": 512}
_GRID, _PATCH, _SQUARE = 8, 4, 3


def shapes(split: str) -> Images:
    """Scenes of 8×8 patches of 4 pixels: nine in each of four colours, and a grey background.

    One colour's patches form a 3×3 square and the others lie scattered. The label is the colour
    of the square. Each scene appears once for each class with the very same patches, so a model
    that sees them as a set scores exactly one in four. Distances alone decide the label, so
    schemes that cannot tell left from right can learn it too.
    """
    rng = np.random.default_rng(list(_SCENES).index(split))
    n_scenes, n_classes, n_cells, area = _SCENES[split], len(_COLOURS), _GRID**2, _SQUARE**2
    n_images = n_scenes * n_classes

    patches = rng.integers(50, 150, (n_scenes, 1, 1, 1, 1), dtype=np.int16)
    patches = patches + rng.integers(-15, 16, (n_scenes, n_cells, 1, 1, 3), dtype=np.int16)
    colours = np.array(list(_COLOURS.values())) + rng.integers(-20, 21, (n_scenes, n_classes, 3))
    patches[:, : n_classes * area, 0, 0] = colours.repeat(area, axis=1)
    grain = rng.integers(-12, 13, (n_scenes, n_cells, _PATCH, _PATCH, 1), dtype=np.int16)
    textured = (patches + grain).clip(0, 255).astype(np.uint8)

    scenes, labels = np.divmod(np.arange(n_images), n_classes)
    corners = rng.integers(1, _GRID - _SQUARE, (2, n_images, 1))
    rows = np.arange(n_cells) // _GRID - corners[0]
    columns = np.arange(n_cells) % _GRID - corners[1]
    in_square = (rows >= 0) & (rows < _SQUARE) & (columns >= 0) & (columns < _SQUARE)
    of_label = np.arange(n_cells) // area == labels[:, None]
    # Both orders are random, but start with the square's cells and with the label's patches.
    cells = np.argsort(rng.random((n_images, n_cells)) - in_square)
    chosen = np.argsort(rng.random((n_images, n_cells)) - of_label)
    layout = np.take_along_axis(chosen, np.argsort(cells), axis=1)

    pixels = einops.rearrange(
        textured[scenes[:, None], layout], "n (row col) h w c -> n (row h) (col w) c", row=_GRID
    )
    return Images(
        ArraySource(pixels, f"shapes ({split})"),
        np.arange(n_images),
        f"the generated task shapes ({split})",
        raw_labels=labels,
        classes=tuple(f"{colour} square" for colour in _COLOURS),
        groups=scenes,
        augmentable=False,
    )
