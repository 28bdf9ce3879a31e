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
_GRID, _PATCH, _SQUARE = 8, 4, 4


def shapes(split: str) -> Images:
    """Scenes of 8×8 patches of 4 pixels: sixteen in each of four colours, with their own grain.

    One colour's patches form a 4×4 square and the others are mixed around it. The label is the
    colour of the square. Each scene appears once for each class with the very same patches, so a
    model that sees them as a set scores exactly one in four. Distances alone decide the label,
    so schemes that cannot tell left from right can learn it too.
    """
    rng = np.random.default_rng(list(_SCENES).index(split))
    n_scenes, n_classes, n_cells, area = _SCENES[split], len(_COLOURS), _GRID**2, _SQUARE**2
    n_images = n_scenes * n_classes

    # Colours vary little, because more variety drowns the faint first signal of relative schemes.
    colours = np.array(list(_COLOURS.values())) + rng.integers(-4, 5, (n_scenes, n_classes, 3))
    patches = colours.astype(np.int16).repeat(area, axis=1)[:, :, None, None]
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
