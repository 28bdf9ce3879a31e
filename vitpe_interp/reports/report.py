"""`report`: how one model or several use position, measured and written up in one call."""

import textwrap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, final

from vitpe_interp import storage
from vitpe_interp.analysis.measure import Model, about_model, checked_models
from vitpe_interp.analysis.result import Result
from vitpe_interp.analysis.result_files import RECORD
from vitpe_interp.config import Size
from vitpe_interp.data.load import load_images
from vitpe_interp.distributed import is_main
from vitpe_interp.reports.comparing_page import comparing_page
from vitpe_interp.reports.comparing_text import comparing_findings, comparing_table
from vitpe_interp.reports.page import report_page
from vitpe_interp.reports.plan import measure_what_applies, metrics_alone, metrics_to_compare
from vitpe_interp.reports.text import findings, headline_table
from vitpe_interp.vit import HookedViT
from vitpe_interp.viz.console import ascii_symbols

DEFAULT_MODEL = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
_PAGE = "report.html"


@final
@dataclass(frozen=True, repr=False)
class Report:
    """What `report` measured and wrote. Printing it gives the short table and the findings.

    Attributes:
        result: Every number.
        findings: The page's opening sentences.
        left_out: The reason for each condition or metric that does not apply. With several
            models, a key names its model too.
        path: The HTML page.
    """

    result: Result
    findings: Sequence[str]
    left_out: Mapping[str, str]
    path: Path

    def __repr__(self) -> str:
        about = self.result.about
        if self.result.models:
            models = "\n".join(f"{name}: {own['model']}" for name, own in about["models"].items())
            cells = comparing_table(self.result, intervals=False)
        else:
            models, cells = about["model"], headline_table(self.result.table)
        table = cells.map(ascii_symbols).set_index("").to_string(index_names=False)
        bullets = (
            textwrap.fill(f"- {text}", 100, subsequent_indent="  ") for text in self.findings
        )
        notes = [f"Left out: {name}. {reason}" for name, reason in self.left_out.items()]
        notes += [f"Skipped: {name}" for name in self.result.skipped]
        parts = [
            f"{models}\n{about['n_images']:,} images from {about['images']}",
            table,
            "\n".join(bullets),
            "\n".join(notes),
            f"Wrote {self.path} and {self.path.with_name('table.csv')}",
        ]
        return ascii_symbols("\n\n".join(filter(None, parts)))


def report(
    model: Model | Mapping[str, Model] | Sequence[storage.StrPath] = DEFAULT_MODEL,
    images: Any = None,
    out: storage.StrPath = "report",
    *,
    device: str | None = None,
    fast: bool = False,
    size: Size | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
) -> Report:
    """Compare intact, permuted and PE-ablated runs, and write report.html and table.csv.

    A condition or metric that does not apply to a model or to these images is left out, and the
    report says why. `Result.load(out)` opens the numbers again.

    Args:
        model: A model, or anything that `HookedViT.from_pretrained` takes. Several, by label or
            as a list of names, give one page that compares them by relative depth. Those given
            by name are loaded one at a time.
        images: Anything that `load_images` takes. By default, crops of a few built-in photos.
        out: The folder to write. An earlier report there stays whole until this one is, and a
            file of your own is never replaced.
        device: Where to load the models that are given by name.
        fast: Take the fast path; see `HookedViT.accelerated`.
        size: Keep the whole picture, stretched to this size, as `model.preprocess` does.
        batch_size: By default, one that suits the model and the device.
        seed: Fixes the permutations, and the split of the images for probes.
        skip_unreadable: Leave out files that cannot be decoded, and list them.

    Returns:
        The numbers, the findings, what was left out, and the page's path.

    Example:
        ```python
        print(vi.report("facebook/dinov2-small", "photos/", out="dinov2/"))
        vi.report({"DINOv2": "facebook/dinov2-small", "mine": model}, "photos/", out="both/")
        ```
    """
    options: dict[str, Any] = {"seed": seed, "size": size, "batch_size": batch_size}
    options["skip_unreadable"] = skip_unreadable
    with reserve(out) as folder:
        models, images = checked_models(model, device), load_images(images)
        if len(models) == 1:
            ((label, given),) = models.items()
            loaded = _loaded(given, device, fast)
            result, left_out = measure_what_applies(loaded, images, metrics_alone(), **options)
            name = label if isinstance(given, HookedViT) else label or str(given)
            sentences, page = findings(result), partial(report_page, result, name)
        else:
            results, left_out = {}, {}
            for label, given in models.items():
                with about_model(label):
                    loaded = _loaded(given, device, fast)
                    metrics = metrics_to_compare(loaded)
                    results[str(label)], own = measure_what_applies(
                        loaded, images, metrics, **options
                    )
                left_out |= {f"{what}, for {label}": reason for what, reason in own.items()}
                del loaded  # before the next one takes its memory
            result = Result.from_models(results)
            sentences, page = comparing_findings(result), partial(comparing_page, result)
        if is_main():
            result.save(folder, extra={_PAGE: page(left_out)})
    return Report(result, sentences, left_out, folder / _PAGE)


def _loaded(model: Model, device: str | None, fast: bool) -> HookedViT:
    if isinstance(model, HookedViT):
        return model.accelerated() if fast else model
    return HookedViT.from_pretrained(model, device=device, fast=fast)


def reserve(out: storage.StrPath) -> AbstractContextManager[Path]:
    """Hold the folder of a report for the whole run. One that cannot take it is refused now."""
    return RECORD.reserve(out, [_PAGE, "table.csv"])
