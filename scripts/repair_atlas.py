"""Debias the six encoders of the atlas, print the tables of docs/repair.md, and draw its figure.

python scripts/repair_atlas.py --images IMAGENET_FOLDERS --out repaired
python scripts/repair_atlas.py --out repaired --redraw
"""

import argparse
from pathlib import Path

import pandas as pd
from atlas import MODELS, ZERO_SHOT, markdown

import vitpe_interp as vi

OTHER_SIZES = {"168": 168, "336": 336, "224×336": (224, 336)}
AT_OTHER_SIZES = ("DINOv2-S", "DINOv2-S reg")
PICTURED = "DINOv2-S reg"
COLUMNS = {
    "shift_match": ("Shift", ".3f"),
    "flip_match": ("Flip", ".3f"),
    "same_place_excess": ("Same place", "z.4f"),
    "probe_r2": ("Probe R²", "z.2f"),
    "variance_kept": ("Variance kept", ".1%"),
    "neighbour_agreement": ("Neighbours kept", ".0%"),
    "accuracy": ("Top-1", ".0%"),
}
AGAINST_BLACK = ("shift_match", "flip_match", "variance_kept")


def sizes_of(label):
    return {"224": None} | (OTHER_SIZES if label in AT_OTHER_SIZES else {})


def measure_one(label, fitting, held_out, out):
    model = vi.HookedViT.from_pretrained(MODELS[label])
    model = model.with_classes() if label in ZERO_SHOT else model
    fix = vi.Debias.fit(model, fitting)
    fix.save(out / label / "fix")
    for name, size in sizes_of(label).items():
        black = vi.Debias.fit(model, method="black", size=size)
        conditions = {"raw": [], "fixed": fix, "black": black, "random": fix.control()}
        vi.audit(model, held_out, conditions, size=size).save(out / label / name)


def before_and_after(label, out):
    values = vi.Result.load(out / label / "224").table.set_index(["condition", "metric"])["value"]
    row = {"Model": label, "Rank": str(vi.Intervention.load(out / label / "fix").rank)}
    for metric, (title, style) in COLUMNS.items():
        shown = ["fixed"] if "kept" in title else ["raw", "fixed"]
        found = [format(values[name, metric], style) for name in shown if (name, metric) in values]
        row[title] = " → ".join(found) or "–"
    return row


def against_black(label, size, out):
    result = vi.Result.load(out / label / size)
    same = result.table.query("metric == 'same_place_excess'").set_index("condition")["value"]
    row = {"Model": label, "Pixels": size}
    row |= {f"Same place, {name}": f"{same[name]:z.4f}" for name in same.index}
    row["Fixed ÷ black"] = f"{same['fixed'] / same['black']:z.2f}"
    differences = result.compare("fixed", "black").set_index("metric")
    for metric in AGAINST_BLACK:
        points = 100 * differences.loc[metric, ["value", "low", "high"]].astype(float)
        row[COLUMNS[metric][0]] = "{:+z.1f} ({:+z.1f} to {:+z.1f})".format(*points)
    return row


def draw(out, file):
    """On a built-in photo, which the fix was not fitted on."""
    model = vi.HookedViT.from_pretrained(MODELS[PICTURED])
    conditions = {"Raw": [], "Fixed": vi.Intervention.load(out / PICTURED / "fix")}
    vi.plot.patch_matches(model, vi.load_images()[1:2], conditions).savefig(file, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", help="ImageNet photos, in folders named by WordNet id")
    source.add_argument("--redraw", action="store_true", help="Use the results stored in --out")
    parser.add_argument("--limit", type=int, default=100, help="Photos to fit on, and to audit on")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--out", type=Path, default=Path("repaired"), help="The results' folder")
    parser.add_argument("--figure", type=Path, help="Where to draw, such as docs/images/repair.jpg")
    args = parser.parse_args(arguments)

    if args.images:
        # The method and its thresholds were chosen on the first half alone.
        fitting, held_out = (
            half.sample(args.limit) for half in vi.load_images(args.images).split(0.5)
        )
        for label in args.models:
            measure_one(label, fitting, held_out, args.out)
    first = [before_and_after(label, args.out) for label in args.models]
    second = [against_black(m, size, args.out) for m in args.models for size in sizes_of(m)]
    print(*(markdown(pd.DataFrame(rows)) for rows in (first, second)), sep="\n\n")
    if args.figure:
        draw(args.out, args.figure)


if __name__ == "__main__":
    main()
