"""The measurements behind docs/worked-finding.md.

    python scripts/find_position_in_vit_b.py IMAGENET_CLASS_FOLDERS OUT

Heads are chosen, and edits fitted, on 40% of the images. Accuracy is measured on the rest.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import vitpe_interp as vi

N_HEADS = 12
ERASED_LAYERS = (0, 2, 4, 8)


def locate(model, images):
    """Where the slot can be read, and which heads keep their pattern under a shuffle."""
    conditions = {"intact": [], "permuted": vi.PermuteTokens()}
    probes = vi.measure(model, images, vi.PositionProbe(), {"permuted": vi.PermuteTokens()})
    head_metrics = [vi.PositionalScore(), vi.AttentionDistance()]
    return probes, vi.measure(model, images.sample(48), head_metrics, conditions)


def silence(heads):
    return [vi.Ablate("z", "mean", layers=layer, heads=head) for layer, head in heads]


def head_conditions(model, heads):
    """The most positional heads, against as many others from the same layers."""
    scores = heads.table.query("metric == 'positional_score'").nlargest(N_HEADS, "value")
    top = list(zip(scores.layer, scores["head"], strict=True))
    conditions = {"positional heads": silence(top)}
    for seed in range(2):
        rng, others = np.random.default_rng(seed), []
        for layer, count in scores.layer.value_counts().items():
            rest = [head for head in range(model.cfg.n_heads) if (layer, head) not in top]
            others += [(layer, head) for head in rng.choice(rest, count, replace=False)]
        conditions[f"other heads {seed + 1}"] = silence(others)
    return conditions


def erasure_conditions(model, images):
    edits = {"coordinates at 0": vi.ErasePosition.fit(model, images, layers=0)}
    for layer in ERASED_LAYERS:
        edits[f"cell at {layer}"] = vi.ErasePosition.fit(model, images, layers=layer, target="cell")
    conditions = {}
    for name, edit in edits.items():
        print(name, edit.rank, flush=True)
        conditions |= {name: edit, f"{name}, control": edit.control(seed=0)}
    return conditions


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("out", type=Path)
    parser.add_argument("--device")
    args = parser.parse_args()
    model = vi.HookedViT.from_pretrained("google/vit-base-patch16-224", device=args.device)
    fitting, held_out = vi.load_images(args.images).split(0.6)

    probes, heads = locate(model, fitting)
    probes.save(args.out / "probes")
    heads.save(args.out / "heads")
    conditions = {"intact": [], "no PE": vi.AblatePE(), "permuted": vi.PermuteTokens()}
    conditions |= head_conditions(model, heads) | erasure_conditions(model, fitting)
    accuracy = vi.measure(model, held_out, vi.Accuracy(), conditions)
    accuracy.save(args.out / "accuracy")

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    vi.plot.curves(probes, "probe_accuracy", ax=left)
    vi.plot.head_grid(heads, "positional_score", "permuted", ax=middle)
    vi.plot.head_grid(heads, "attention_distance", "intact", ax=right)
    figure.savefig(args.out / "vit-b.png", dpi=100)
    print(accuracy.table[["condition", "metric", "value", "low", "high"]].round(3).to_string())


if __name__ == "__main__":
    main()
