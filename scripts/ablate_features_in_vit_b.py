"""The experiment in docs/autoencoders.md.

    python scripts/ablate_features_in_vit_b.py IMAGENET_CLASS_FOLDERS OUT

The autoencoder is fitted, and its features are chosen, on 80% of the images, and it is scored on
the rest. SSDC is measured on the rest too, and again on all the images, where it is less noisy.
"""

import argparse
import time
from pathlib import Path

import vitpe_interp as vi

LAYER = 2
COUNTS = (5, 10, 20)  # of the features that are ablated
N_CONTROLS = 3


def permuted_ssdc(model, images, units):
    """With the top features ablated, and with as many others that write as much."""
    edits = {"none": []}
    edits |= {f"top {count}": units.ablate(units.table.head(count)) for count in COUNTS}
    top = units.table.head(COUNTS[-1])
    edits |= {f"control {seed + 1}": units.control(top, seed) for seed in range(N_CONTROLS)}
    conditions = {name: [vi.PermuteTokens(), edit] for name, edit in edits.items()}
    return vi.measure(model, images, vi.SSDC(layers=LAYER), conditions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("out", type=Path)
    parser.add_argument("--device")
    args, start = parser.parse_args(), time.perf_counter()

    def report(finding):
        seconds = f"{time.perf_counter() - start:.0f} s, {time.process_time():.0f} s of CPU"
        print(f"\nAfter {seconds}:\n{finding}", flush=True)

    model = vi.HookedViT.from_pretrained("google/vit-base-patch16-224", device=args.device)
    images = vi.load_images(args.images)
    fitting, held_out = images.split(0.2)
    sae = vi.SAE.fit(model, fitting, "resid_pre", LAYER, k=64, expansion=5, held_out=held_out)
    sae.save(args.out)
    report(sae.quality)

    units = vi.find_units(model, fitting.sample(200), sae)
    top = units.table.head(COUNTS[-1])
    units.plot(top.head(8)).savefig(args.out / "vit-b-features.png", dpi=100)
    written = units.matched(top).total_written.sum() / top.total_written.sum()
    report(f"{top.round(2).to_string()}\nThe first control writes {written:.0%} as much.")

    for name, scored in {"held-out": held_out, "all": images}.items():
        ssdc = permuted_ssdc(model, scored, units)
        ssdc.save(args.out / f"ssdc-{name}")
        shown = ssdc.table[["condition", "metric", "value", "low", "high"]].round(3)
        report(f"On {name} images:\n{shown.to_string()}")


if __name__ == "__main__":
    main()
