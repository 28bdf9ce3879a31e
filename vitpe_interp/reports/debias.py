"""The work of `vitpe-interp debias`: fit on half of the photos, audit on the rest, and write up."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, final

import numpy as np

from vitpe_interp import storage
from vitpe_interp.analysis.result import Result
from vitpe_interp.config import Size
from vitpe_interp.data.batches import batches
from vitpe_interp.data.images import Images, units_of
from vitpe_interp.distributed import is_main
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.intervention import RECORD as EDIT_RECORD
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.interventions.debias import Debias
from vitpe_interp.interventions.saving import AFFINE_FILE
from vitpe_interp.repair.audit import audit, require_auditable
from vitpe_interp.repair.pairs import with_copies_together
from vitpe_interp.reports import report
from vitpe_interp.reports.debias_page import debias_page
from vitpe_interp.reports.debias_text import cautions, summary_table, verdict
from vitpe_interp.vit import HookedViT
from vitpe_interp.viz.console import ascii_symbols

_PAGE, _FIX = "report.html", "fix"
_MIN_PHOTOS = 4


@final
@dataclass(frozen=True, repr=False)
class Debiased:
    """What `debias` fitted, measured and wrote. Printing it gives the verdict and the numbers."""

    fix: Debias
    result: Result
    folder: Path

    def __repr__(self) -> str:
        sentences = [verdict(self.result, self.fix), *cautions(self.result)]
        table = summary_table(self.result).map(ascii_symbols).set_index("")
        notes = [f"Skipped: {name}" for name in self.result.skipped]
        parts = [
            *(textwrap.fill(sentence, 100) for sentence in sentences),
            table.to_string(index_names=False),
            "\n".join(notes),
            f"Wrote {self.folder / _PAGE}, and the fix to {self.folder / _FIX}",
        ]
        return ascii_symbols("\n\n".join(filter(None, parts)))


@contextmanager
def reserve(out: storage.StrPath) -> Iterator[Path]:
    """Hold the folder for the whole run. One that cannot take the files is refused now."""
    with report.reserve(out) as folder, EDIT_RECORD.reserve(folder / _FIX, [AFFINE_FILE]):
        yield folder


def debias(
    model: HookedViT,
    images: Images,
    out: storage.StrPath,
    *,
    rank: int | None = None,
    size: Size | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
) -> Debiased:
    """Write report.html, table.csv and the folder fix/ into `out`."""
    with reserve(out) as folder:
        images, skipped = _readable(model, images, size) if skip_unreadable else (images, [])
        images = with_copies_together(images)
        if (n_photos := len(np.unique(units_of(images)))) < _MIN_PHOTOS:
            raise ValueError(
                f"Fitting on some photos and testing on others takes {_MIN_PHOTOS} or more that "
                f"differ and can be read, and got {n_photos}. About 200 are best."
            )
        fitting, held_out = images.split(0.5, seed)
        require_auditable(model, held_out, size)
        options: dict[str, Any] = {"size": size, "batch_size": batch_size, "seed": seed}
        fix = Debias.fit(model, fitting, rank=rank, **options)
        conditions: dict[str, Interventions] = {"raw": [], "fixed": fix}
        left_out = {}
        try:
            conditions["black image"] = Debias.fit(model, method="black", size=size)
        except NotApplicableError as error:
            left_out["The black-image projection"] = str(error)
        conditions["random"] = fix.control(seed)
        result = audit(model, held_out, conditions, **options)
        about = {"n_fitting_images": len(fitting), "skipped": skipped}
        about["left_out"] = result.about["left_out"] | left_out
        result = replace(result, about={**result.about, **about})
        if is_main():
            page = debias_page(model, held_out, fix, result)
            fix.save(folder / _FIX)
            result.save(folder, extra={_PAGE: page})
    return Debiased(fix, result, folder)


def _readable(model: HookedViT, images: Images, size: Size | None) -> tuple[Images, list[str]]:
    """The images that can be decoded, and the names of the others."""
    skipped: list[str] = []
    read = batches(images, model.cfg.transform_to(size), 32, on_unreadable=skipped.append)
    return images[[index for batch in read for index in batch.ids.tolist()]], sorted(skipped)
