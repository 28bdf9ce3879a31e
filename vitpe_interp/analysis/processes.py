"""One measurement, shared among the processes that `torchrun` starts."""

from collections.abc import Mapping, Sequence

import torch

from vitpe_interp import distributed
from vitpe_interp.analysis.condition import Condition
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.fingerprint import fingerprint
from vitpe_interp.hooks.intervention import Composed
from vitpe_interp.metrics.base import Metric, Tally
from vitpe_interp.precision import precise_device
from vitpe_interp.vit import HookedViT


def require_agreement(
    model: HookedViT,
    images: Images,
    metrics: Sequence[Metric],
    conditions: Mapping[str, Composed],
    seed: int,
    size: Size | None,
) -> None:
    """Processes that were given different work must not average it."""
    if distributed.world()[1] == 1:
        return
    mine = {
        "models": (model.cfg, fingerprint(model.state_dict())),
        "images": (len(images), images.sample(16).fingerprint),
        "metrics": fingerprint(metrics),
        "conditions": fingerprint(list(conditions.items())),
        "open interventions": fingerprint([s.interventions for s in model.scopes.active()]),
        "seeds": seed,
        "sizes": model.cfg.layout_at(size).grid if size else None,
    }
    for theirs in distributed.gather(mine):
        if differing := [what for what in mine if mine[what] != theirs[what]]:
            raise ValueError(
                f"The processes were given different {differing[0]}, and measure shares one job "
                "among them. Seed whatever is drawn at random. For a job of each process's own, "
                "call it inside `with vi.solo():`."
            )


def merge_tallies(runs: Sequence[Condition]) -> None:
    """Give every process the tallies of all images."""
    if distributed.world()[1] == 1:
        return
    for condition in runs:
        for accumulator in condition.accumulators:
            merged = Tally()
            for tally in distributed.gather(accumulator.tally.to("cpu")):
                merged.merge(tally)
            accumulator.tally = merged.to(precise_device(condition.model.device))


def solve_together(runs: Sequence[Condition]) -> None:
    """Have every process fit the same probes, to the images of all."""
    merge_tallies(runs)
    for condition in runs:
        for accumulator in condition.accumulators:
            with torch.autocast(condition.model.device.type, enabled=False):
                accumulator.solve()
            if not distributed.is_main():
                accumulator.tally = Tally()  # or the last merge would count these images again
