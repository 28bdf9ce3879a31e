"""`vitpe-interp debias`."""

from pathlib import Path

from vitpe_interp.cli.options import Flag, require_seed, sides


def debias(
    model: str,
    /,
    *,
    images: str | None = None,
    out: Path = Path("debias"),
    rank: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    labels: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    size: str | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    fast: Flag = False,
    skip_unreadable: Flag = False,
    seed: int = 0,
) -> None:
    """Find and remove the positional bias of patch features, and write report.html and fix/.

    The fix is fitted on half of the photos, and tested on the others.

    Args:
        model: A hub id with an optional @revision, a name in timm, a folder, or a model that ships
            with the package.
        images: A folder, Parquet, or a named data set: about 200 photos, with no need for labels.
            By default, crops of a few built-in photos.
        out: The folder to write.
        rank: How many directions to remove. By default, the photos decide.
        split: Which split of the images, such as test.
        limit: Take a seeded sample of at most this many images.
        labels: A table of files and their labels; or folders, index or none.
        pixel_range: The values of black and of white in images of more than 8 bits.
        size: Keep the whole picture, stretched to this size: such as 336, or 224x336.
        batch_size: By default, one that suits the model and device.
        device: Such as cuda. By default, the CPU.
        fast: Run the blocks in half precision, and compile them on a GPU.
        skip_unreadable: Leave out files that cannot be decoded, and list them.
        seed: Fixes the sample, the two halves, the offsets and the control.
    """
    from vitpe_interp.data.load import load_images
    from vitpe_interp.distributed import is_main
    from vitpe_interp.reports import debias as reports
    from vitpe_interp.vit import HookedViT

    require_seed(seed)
    height_width = None if size is None else sides(size)
    with reports.reserve(out):  # before anything is fetched
        photos = load_images(
            images, split=split, limit=limit, seed=seed, labels=labels, pixel_range=pixel_range
        )
        written = reports.debias(
            HookedViT.from_pretrained(model, device=device, fast=fast),
            photos,
            out,
            rank=rank,
            size=height_width,
            batch_size=batch_size,
            seed=seed,
            skip_unreadable=skip_unreadable,
        )
    if is_main():
        print(written)
