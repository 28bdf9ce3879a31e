"""Time every public feature, or the named suites, and print Markdown tables."""

import argparse
from unittest.mock import patch

import torch

import vitpe_interp as vi
from benchmarks import (
    algebra,
    autoencoders,
    caching,
    circuits,
    commands,
    families,
    inputs,
    measuring,
    passes,
    pictures,
    repair,
    shortcuts,
    sweep,
    training,
    units,
)
from vitpe_interp import matmul
from vitpe_interp.training.loop import hardware

SUITES = {
    suite.__name__: suite
    for suite in (
        caching.beside_peers,
        caching.other_caches,
        caching.plain_passes,
        families.family_passes,
        families.family_caches,
        shortcuts.shortcuts,
        shortcuts.shared_passes,
        measuring.overhead,
        measuring.growth,
        measuring.fast_path,
        sweep.head_sweep,
        sweep.estimates,
        sweep.other_sweeps,
        circuits.edge_scores,
        circuits.edge_growth,
        circuits.exact_edges,
        circuits.circuits,
        units.units,
        units.artifacts,
        training.training,
        autoencoders.autoencoders,
        autoencoders.sae_growth,
        inputs.loading,
        inputs.reading,
        passes.interventions,
        passes.schemes,
        passes.metrics,
        passes.analyses,
        algebra.weight_algebra,
        algebra.qk_terms,
        pictures.pictures,
        repair.applying_a_fix,
        repair.debias_command,
        commands.start_up,
        commands.command_line,
    )
}
# Suites that a patch does not reach.
OWN_PROCESSES = (
    "growth",
    "sae_growth",
    "edge_growth",
    "start_up",
    "command_line",
    "debias_command",
)


def main():
    listing = "\n".join(f"{name:14} {s.__doc__.splitlines()[0]}" for name, s in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", help="all by default")
    parser.add_argument("--images", default="sample", help="anything that load_images takes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--onednn",
        choices=("on", "off", "both"),
        default="both",
        help="off is what a processor gets on which oneDNN is no faster than torch's default",
    )
    args = parser.parse_args()
    if stray := set(args.suites) - set(SUITES):
        parser.error(f"Unknown suite {min(stray)!r}. Choose from: {', '.join(SUITES)}.")
    images = vi.load_images(args.images)
    print(f"{hardware(torch.device(args.device))}; torch {torch.__version__}; {images}")
    for name in args.suites or SUITES:
        print(f"\n## {name}\n\n{SUITES[name].__doc__}", flush=True)
        if args.onednn != "off":
            print(f"\noneDNN on, and {'' if matmul.onednn_is_faster() else 'not '}chosen:")
            SUITES[name](images, args.device)
        if args.onednn != "on" and args.device == "cpu" and name not in OWN_PROCESSES:
            print("\noneDNN off:")
            with patch.object(matmul, "onednn_is_faster", lambda: False):
                SUITES[name](images, args.device)


if __name__ == "__main__":
    main()
