"""What a report measures on one model, and why it leaves out the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

from vitpe_interp.analysis.measure import measure
from vitpe_interp.analysis.result import Result
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.interventions.position import AblatePE
from vitpe_interp.interventions.tokens import PermuteTokens
from vitpe_interp.metrics.accuracy import Accuracy
from vitpe_interp.metrics.attention import AttentionDistance, PositionalScore
from vitpe_interp.metrics.base import Accumulator, Metric, Setup
from vitpe_interp.metrics.change import FeatureChange
from vitpe_interp.metrics.components import PositionalComponents
from vitpe_interp.metrics.geometry import EffectiveRank, MeanCosine
from vitpe_interp.metrics.probes.probe import PositionProbe
from vitpe_interp.metrics.qk import FEWEST_RUNS, QKShares
from vitpe_interp.metrics.reference import NoRows
from vitpe_interp.metrics.ssdc import SSDC
from vitpe_interp.model.call import resolve
from vitpe_interp.vit import HookedViT

AT_OUTPUT = "output"  # the variant of rows that are measured on the model's patch features


@final
@dataclass(frozen=True)
class Under(Metric):
    """A metric under one condition alone, which saves its cost under the others."""

    condition: str
    metric: Metric

    @property
    def fits(self) -> bool:  # type: ignore[override]
        return self.metric.fits

    @property
    def labels(self) -> tuple[str | None, str | None]:
        return self.metric.labels

    def start(self, setup: Setup) -> Accumulator:
        return self.metric.start(setup) if setup.condition == self.condition else NoRows()


_QK = QKShares(n_rolled=FEWEST_RUNS)
_SHARES = Under("intact", _QK)


def metrics_alone() -> list[Metric]:
    """Those of the report on one model."""
    geometry = [SSDC(), EffectiveRank(), MeanCosine(), PositionalComponents()]
    heads = [PositionalScore(), AttentionDistance(), _SHARES]
    return [*geometry, *heads, Accuracy(), PositionProbe()]


def metrics_to_compare(model: HookedViT, geometry: bool = True) -> list[Metric]:
    """Those that put `model` beside others. `geometry` adds that of the stream, layer by layer."""
    has_norm = model.ln_final is not None and not model.cfg.pool_before_norm
    output: dict[str, Any] = {"variant": AT_OUTPUT, "site": "ln_final_out"}
    output |= {} if has_norm else {"site": "resid_post", "layers": -1}
    permuted = [PositionProbe(), PositionProbe(**output), PositionalScore()]
    return [
        *(Under("permuted", metric) for metric in permuted),
        *[Accuracy(), FeatureChange(**output), PositionalComponents(**output)],
        *([SSDC(), EffectiveRank(), PositionalComponents()] if geometry else []),
    ]


def measure_what_applies(
    model: HookedViT,
    images: Images,
    metrics: Sequence[Metric],
    *,
    seed: int = 0,
    size: Size | None = None,
    **options: Any,
) -> tuple[Result, dict[str, str]]:
    """`measure` on the intact, permuted and PE-ablated model, and the reason for each omission."""
    if model.cfg.layout_at(size).n_patches == 1:
        raise NotApplicableError("The model sees an image as one patch, which has no position.")
    conditions: dict[str, list[Intervention]] = {"intact": [], "permuted": [PermuteTokens(seed)]}
    left_out = {}
    try:
        resolve(model, [AblatePE()])
        conditions["no PE"] = [AblatePE()]
    except NotApplicableError as error:
        left_out["The condition 'no PE'"] = str(error)
    if len(images) == 1:
        left_out["The positional component"] = "One image cannot tell position from content."
        metrics = [metric for metric in metrics if not isinstance(metric, PositionalComponents)]
    setup = Setup(model, images, "intact", tuple(conditions), seed)
    try:
        Accuracy().start(setup)
    except NotApplicableError as error:
        left_out["Accuracy"] = str(error)
        metrics = [metric for metric in metrics if not isinstance(metric, Accuracy)]
    try:
        if _SHARES in metrics:
            _QK.require_applicable(setup)
    except NotApplicableError as error:
        left_out["The shares of the heads' scores"] = str(error)
        metrics = [metric for metric in metrics if metric != _SHARES]

    options |= {"seed": seed, "size": size}
    try:
        return measure(model, images, metrics, conditions, **options), left_out
    except NotApplicableError as error:  # only a probe learns this from the images it is given
        left_out["Position probes"] = str(error)
        metrics = [metric for metric in metrics if not metric.fits]
        return measure(model, images, metrics, conditions, **options), left_out
