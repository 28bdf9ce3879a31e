"""`vitpe-interp report`."""

from pathlib import Path

from vitpe_interp.cli.options import Flag, require_seed, sides


def report(
    *models: str,
    images: str | None = None,
    out: Path = Path("report"),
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
    """Measure how one model or several use position, and write report.html and table.csv.

    Args:
        models: A hub id with an optional @revision, a name in timm, a folder, or a model that ships
            with the package. By default, ViT-Tiny from timm. Several give one page that
            compares them.
        images: A file, a folder, class folders, Parquet, or a named data set. By default, crops of
            a few built-in photos.
        out: The folder to write.
        split: Which split of the images, such as test.
        limit: Take a seeded sample of at most this many images.
        labels: A table of files and their labels; or folders, index or none.
        pixel_range: The values of black and of white in images of more than 8 bits.
        size: Keep the whole picture, stretched to this size: such as 336, or 224x336.
        batch_size: By default, one that suits the model and device.
        device: Such as cuda. By default, the CPU.
        fast: Run the blocks in half precision, and compile them on a GPU.
        skip_unreadable: Leave out files that cannot be decoded, and list them.
        seed: Fixes the sample, the permutations, and the split of the images for probes.
    """
    from vitpe_interp.data.load import load_images
    from vitpe_interp.distributed import is_main
    from vitpe_interp.reports import report as reports

    require_seed(seed)
    with reports.reserve(out):  # before the images are fetched
        written = reports.report(
            models or reports.DEFAULT_MODEL,
            load_images(
                images, split=split, limit=limit, seed=seed, labels=labels, pixel_range=pixel_range
            ),
            out,
            device=device,
            fast=fast,
            size=None if size is None else sides(size),
            batch_size=batch_size,
            seed=seed,
            skip_unreadable=skip_unreadable,
        )
    if is_main():
        print(written)
