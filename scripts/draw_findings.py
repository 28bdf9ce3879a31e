"""Draw docs/images/findings.png from studies: `python scripts/draw_findings.py STUDIES`."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

import vitpe_interp as vi

PANELS = [
    (
        "geometry",
        "ssdc",
        "condition == 'intact' and site == 'ln1_out' and ~run.str.contains('init')",
    ),
    ("anchoring", "ssdc", "condition == 'permuted' and site == 'ln1_out'"),
    (
        "nopos",
        "probe_distance",
        "condition == 'permuted' and site == 'resid_pre' and variant == 'mlp'",
    ),
]

figure = Figure(figsize=(14, 3.4), layout="constrained")
for ax, (study, metric, chosen) in zip(figure.subplots(1, 3), PANELS, strict=True):
    rows = vi.StudyResult.load(Path(sys.argv[1], study)).table.query(f"seed == 0 and {chosen}")
    vi.plot.curves(rows, metric, by="run", ax=ax)
    ax.get_legend().set(loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set_title(f"{study}: {rows.condition.iloc[0]}")
figure.savefig(Path(__file__).parent.parent / "docs/images/findings.png", dpi=100)
