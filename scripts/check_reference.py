"""Compare `measure` with geometry that transformers, timm and SciPy computed on the same photos.

    python scripts/check_reference.py google/vit-base-patch16-224 IMAGES pretrained_geometry.json

Add --fast to see the error of the fast path.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import vitpe_interp as vi

SITES = ("resid_pre", "ln1_out")
METRICS = {
    "ssdc": (vi.SSDC, "ssdc"),
    "effective_rank": (vi.EffectiveRank, "participation_ratio"),
    "mean_cosine": (vi.MeanCosine, "mean_cosine_with_diagonal"),
}
# Rank is relative. Permuted values differ by sampling noise, since the draws are not the same.
TOLERANCES = {
    ("clean", "ssdc"): 0.005,
    ("clean", "effective_rank"): 0.01,
    ("clean", "mean_cosine"): 0.005,
    ("clean", "accuracy"): 0.005,
    ("permuted", "ssdc"): 0.06,
}


def largest_errors(model, images, reference):
    """The largest error over sites and layers, for each entry of TOLERANCES that applies."""
    metrics = [kind(site=site) for kind, _ in METRICS.values() for site in SITES]
    metrics += [vi.Accuracy()] if reference["clean"]["top1"] is not None else []
    table = vi.measure(model, images, metrics, {"clean": [], "permuted": vi.PermuteTokens()}).table
    errors = {}
    for (condition, metric), rows in table.groupby(["condition", "metric"]):
        if (condition, metric) not in TOLERANCES:
            continue
        known = reference[condition]
        expected = np.array(
            [
                known["top1"] if metric == "accuracy" else known[site][METRICS[metric][1]][layer]
                for site, layer in zip(rows.site, rows.layer, strict=True)
            ]
        )
        scale = expected if metric == "effective_rank" else 1
        errors[condition, metric] = np.abs((rows.value.to_numpy() - expected) / scale).max()
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("reference", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--fast", action="store_true")
    args = parser.parse_args()
    model = vi.HookedViT.from_pretrained(args.model, device=args.device, fast=args.fast)
    reference = json.loads(args.reference.read_bytes())["models"][args.model]
    errors = largest_errors(model, args.images, reference)
    for key, error in errors.items():
        print(f"{' '.join(key):22} {error:.4f} (tolerance {TOLERANCES[key]})")
    return 0 if all(error <= TOLERANCES[key] for key, error in errors.items()) else 1


if __name__ == "__main__":
    sys.exit(main())
