"""`report`: how one model uses position, measured and written up in one call."""

import textwrap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from vitpe_interp import storage
from vitpe_interp.analysis.measure import measure
from vitpe_interp.analysis.result import Result
from vitpe_interp.analysis.result_files import RECORD
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.distributed import is_main
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.interventions.position import AblatePE
from vitpe_interp.interventions.tokens import PermuteTokens
from vitpe_interp.metrics.accuracy import Accuracy
from vitpe_interp.metrics.attention import AttentionDistance, PositionalScore
from vitpe_interp.metrics.base import Metric, Setup
from vitpe_interp.metrics.components import PositionalComponents
from vitpe_interp.metrics.geometry import EffectiveRank, MeanCosine
from vitpe_interp.metrics.probes.probe import PositionProbe
from vitpe_interp.metrics.ssdc import SSDC
from vitpe_interp.model.call import resolve
from vitpe_interp.reports.page import report_page
from vitpe_interp.reports.text import findings, headline_table
from vitpe_interp.vit import HookedViT
from vitpe_interp.viz.console import ascii_symbols

DEFAULT_MODEL = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
_PAGE = "report.html"
_PROBES = "Position probes"


@final
@dataclass(frozen=True, repr=False)
class Report:
    """What `report` measured and wrote. Printing it gives the short table and the findings.

    Attributes:
        result: Every number.
        findings: The page's opening sentences.
        left_out: The reason for each condition or metric that does not apply.
        path: The HTML page.
    """

    result: Result
    findings: Sequence[str]
    left_out: Mapping[str, str]
    path: Path

    def __repr__(self) -> str:
        about = self.result.about
        cells = headline_table(self.result.table).map(ascii_symbols)
        table = cells.set_index("").to_string(index_names=False)
        bullets = (
            textwrap.fill(f"- {text}", 100, subsequent_indent="  ") for text in self.findings
        )
        notes = [f"Left out: {name}. {reason}" for name, reason in self.left_out.items()]
        notes += [f"Skipped: {name}" for name in self.result.skipped]
        parts = [
            f"{about['model']}\n{about['n_images']:,} images from {about['images']}",
            table,
            "\n".join(bullets),
            "\n".join(notes),
            f"Wrote {self.path} and {self.path.with_name('table.csv')}",
        ]
        return ascii_symbols("\n\n".join(filter(None, parts)))


def report(
    model: HookedViT | storage.StrPath = DEFAULT_MODEL,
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

    A condition or metric that does not apply to this model or these images is left out, and the
    report says why. `Result.load(out)` opens the numbers again.

    Args:
        model: A model, or anything that `HookedViT.from_pretrained` takes.
        images: Anything that `load_images` takes. By default, crops of a few built-in photos.
        out: The folder to write. An earlier report there stays whole until this one is, and a
            file of your own is never replaced.
        device: Where to load a model that is given by name.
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
        ```
    """
    with reserve(out) as folder:
        images = load_images(images)
        if isinstance(model, HookedViT):
            if device is not None:
                raise ValueError("device is for a model given by name. Move this one with .to().")
            name, model = None, model.accelerated() if fast else model
        else:
            name, model = str(model), HookedViT.from_pretrained(model, device=device, fast=fast)

        conditions, metrics, left_out = _plan(model, images, seed, size)
        options: dict[str, Any] = {"batch_size": batch_size, "skip_unreadable": skip_unreadable}
        options["size"] = size
        try:
            result = measure(
                model, images, [*metrics, PositionProbe()], conditions, seed=seed, **options
            )
        except NotApplicableError as error:  # only a probe learns this from the images it is given
            left_out[_PROBES] = str(error)
            result = measure(model, images, metrics, conditions, seed=seed, **options)
        if is_main():
            result.save(folder, extra={_PAGE: report_page(result, name, left_out)})
    return Report(result, findings(result), left_out, folder / _PAGE)


def _plan(
    model: HookedViT, images: Images, seed: int, size: Size | None
) -> tuple[dict[str, list[Intervention]], list[Metric], dict[str, str]]:
    """The conditions and metrics that apply, and the reason for each of the others."""
    if model.cfg.layout_at(size).n_patches == 1:
        raise NotApplicableError("The model sees an image as one patch, which has no position.")
    conditions: dict[str, list[Intervention]] = {"intact": [], "permuted": [PermuteTokens(seed)]}
    metrics: list[Metric] = [SSDC(), EffectiveRank(), MeanCosine()]
    left_out = {}
    try:
        resolve(model, [AblatePE()])
        conditions["no PE"] = [AblatePE()]
    except NotApplicableError as error:
        left_out["The condition 'no PE'"] = str(error)
    if len(images) > 1:
        metrics.append(PositionalComponents())
    else:
        left_out["The positional component"] = "One image cannot tell position from content."
    metrics += [PositionalScore(), AttentionDistance()]
    try:
        Accuracy().start(Setup(model, images, "intact", tuple(conditions), seed))
        metrics.append(Accuracy())
    except NotApplicableError as error:
        left_out["Accuracy"] = str(error)
    return conditions, metrics, left_out


def reserve(out: storage.StrPath) -> AbstractContextManager[Path]:
    """Hold the folder of a report for the whole run. One that cannot take it is refused now."""
    return RECORD.reserve(out, [_PAGE, "table.csv"])
