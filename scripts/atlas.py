"""Measure how six encoders carry position, and write the figure and table of docs/atlas.md.

python scripts/atlas.py --images IMAGENET_FOLDERS --out atlas
python scripts/atlas.py --out atlas --redraw
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import vitpe_interp as vi
from vitpe_interp.analysis.result_files import RECORD
from vitpe_interp.reports.comparing_page import panel
from vitpe_interp.reports.comparing_text import (
    clear_differences,
    comparing_findings,
    comparing_table,
)
from vitpe_interp.reports.plan import measure_what_applies, metrics_to_compare
from vitpe_interp.reports.quantities import QUANTITIES
from vitpe_interp.reports.text import rows_of
from vitpe_interp.viz.heatmaps import add_colour_bar, colour_scale, label_cells
from vitpe_interp.viz.style import add_legend, new_figure

MODELS = {
    "ViT-Tiny": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "ViT-B": "google/vit-base-patch16-224",
    "DINOv2-S": "facebook/dinov2-small",
    "DINOv2-S reg": "facebook/dinov2-with-registers-small",
    "SigLIP": "google/siglip-base-patch16-224",
    "MAE": "facebook/vit-mae-base",
}
ZERO_SHOT = {"SigLIP"}
BY_DEPTH = [
    ("probe_r2", "permuted", "(a) Row and column, read by a probe"),
    ("probe_accuracy", "permuted", "(b) The exact cell, read by a probe"),
    ("positional_score", "permuted", "(c) Attention that keeps to slots"),
]
AT_THE_OUTPUT = {
    "Share of top-1 lost with no PE": ("(e) No PE: accuracy", "Share of top-1 lost"),
    "Feature change with no PE (standardised)": ("(f) No PE: features", "Standardised change"),
    "Leak into the output (intact)": ("(g) Leak, intact", "Share of variance"),
    "Leak into the output (permuted)": ("(h) Leak, permuted", "Share of variance"),
}
BEGIN, END = "<!-- atlas: begin -->", "<!-- atlas: end -->"


def measure_one(label, images):
    started = time.perf_counter()
    model = vi.HookedViT.from_pretrained(MODELS[label])
    model = model.with_classes() if label in ZERO_SHOT else model
    metrics = metrics_to_compare(model, geometry=False)
    result, left_out = measure_what_applies(model, images, metrics)
    print(f"{label}: {cost_since(started)}", flush=True)
    for what, reason in left_out.items():
        print(f"  Left out: {what}. {reason}")
    return result


def cost_since(started):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / 1e9 if sys.platform == "darwin" else peak * 1024 / 1e9
    return f"{(time.perf_counter() - started) / 60:.1f} min, peak memory {gigabytes:.2f} GB"


def draw(result):
    figure = new_figure(11, 7.8)
    top, middle, bottom = figure.subfigures(3, height_ratios=[3.3, 2.1, 2.4])
    draw_depth(result, top)
    draw_heads(result, middle)
    draw_output(result, bottom)
    return figure


def draw_depth(result, part):
    for ax, (metric, condition, title) in zip(part.subplots(1, 3), BY_DEPTH, strict=True):
        panel(result, metric, condition, ax).get_legend().remove()
        ax.set_title(title, fontsize="medium")
    lines = {line.get_label(): line for line in part.axes[0].lines}
    entries = {name: lines[name] for name in (*result.models, "chance")}
    add_legend(part, entries, loc="outside upper center", ncols=len(entries), fontsize="medium")


def draw_output(result, part):
    """The table's own numbers. A model that lacks one keeps an empty row."""
    quantities = {quantity.name: quantity for quantity in QUANTITIES}
    axes = part.subplots(1, len(AT_THE_OUTPUT), sharey=True)
    for ax, (name, (title, label)) in zip(axes, AT_THE_OUTPUT.items(), strict=True):
        readings = {model: each[:3] for model, each in quantities[name].readings(result).items()}
        rows = pd.DataFrame.from_dict(readings, "index", columns=["value", "low", "high"])
        rows = rows.reindex(result.models).assign(model=result.models, metric=name)
        vi.plot.intervals(rows, name, by="model", ax=ax)
        ax.update_datalim([(0, 0)])
        ax.margins(x=0.15)
        ax.set_title(title, fontsize="medium")
        ax.set_xlabel(label)


def draw_heads(result, part):
    """Every head's positional score, on one colour scale."""
    axes, scale = part.subplots(1, len(result.models)), colour_scale(np.array([0.0, 1.0]))
    for ax, name in zip(axes, result.models, strict=True):
        rows = rows_of(result.of_model(name).table, "positional_score", "permuted")
        scores = rows.pivot(index="head", columns="layer", values="value")
        image = ax.imshow(scores, aspect="auto", **scale)
        label_cells(ax, "Layer", "Head" if ax is axes[0] else "")
        ax.set_title(name, fontsize="medium")
    add_colour_bar(image, axes, "Positional score")
    part.suptitle("(d) Each head", fontsize="medium")


def markdown(table):
    rows = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_page(result, out, docs):
    """The figure, also as a PDF beside the result, and what lies between the page's markers."""
    figure, page = draw(result), docs / "atlas.md"
    figure.savefig(docs / "images" / "atlas.png", dpi=130, facecolor="white")
    figure.savefig(out / "atlas.pdf")
    probed = rows_of(result.table, "probe_r2", "permuted")["n_images"].min()
    parts = [
        "![Probes, heads, the cost of removing position and its leak, by model](images/atlas.png)",
        markdown(comparing_table(result)),
        f"Measured on {result.about['n_images']} images. Probes are scored on {probed} of them. "
        "Ranges, bands and bars are 95% intervals over images, and dotted lines are chance. "
        "A range is left out where both its ends round to the same number.",
    ]
    before, after = around_markers(page)
    page.write_text("\n\n".join([before + BEGIN, *parts, END + after]), encoding="utf-8")


def around_markers(page):
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{page} needs the lines {BEGIN} and {END}.")
    return before, after


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", help="ImageNet photos, in folders named by WordNet id")
    source.add_argument("--redraw", action="store_true", help="Use the result stored in --out")
    parser.add_argument("--limit", type=int, help="Take a seeded sample of this many images")
    parser.add_argument("--out", type=Path, default=Path("atlas"), help="The result's folder")
    docs = Path(__file__).parent.parent / "docs"
    parser.add_argument("--docs", type=Path, default=docs, help="Holds atlas.md and images/")
    args, started = parser.parse_args(arguments), time.perf_counter()

    around_markers(args.docs / "atlas.md")
    if args.images:
        images = vi.load_images(args.images, limit=args.limit)
        with RECORD.reserve(args.out, ["table.csv"]):
            results = {label: measure_one(label, images) for label in MODELS}
            vi.Result.from_models(results).save(args.out)
    result = vi.Result.load(args.out)
    write_page(result, args.out, args.docs)
    print("", *comparing_findings(result), sep="\n")
    print("", markdown(clear_differences(result)), "", f"In all: {cost_since(started)}", sep="\n")


if __name__ == "__main__":
    main()
