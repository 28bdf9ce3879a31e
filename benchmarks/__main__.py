"""Time every public feature, or the named suites, and print Markdown tables."""

import argparse

import torch

import vitpe_interp as vi
from benchmarks import caching, commands, inputs, measuring, passes, pictures, sweep, training
from vitpe_interp.training.loop import hardware

SUITES = {
    suite.__name__: suite
    for suite in (
        caching.beside_peers,
        caching.other_caches,
        caching.plain_passes,
        measuring.overhead,
        measuring.growth,
        measuring.fast_path,
        sweep.head_sweep,
        sweep.other_sweeps,
        training.training,
        inputs.loading,
        inputs.reading,
        passes.interventions,
        passes.schemes,
        passes.metrics,
        passes.analyses,
        pictures.pictures,
        commands.start_up,
        commands.command_line,
    )
}


def main():
    listing = "\n".join(f"{name:14} {s.__doc__.splitlines()[0]}" for name, s in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", help="all by default")
    parser.add_argument("--images", default="sample", help="anything that load_images takes")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if stray := set(args.suites) - set(SUITES):
        parser.error(f"Unknown suite {min(stray)!r}. Choose from: {', '.join(SUITES)}.")
    images = vi.load_images(args.images)
    print(f"{hardware(torch.device(args.device))}; torch {torch.__version__}; {images}")
    for name in args.suites or SUITES:
        print(f"\n## {name}\n\n{SUITES[name].__doc__}", flush=True)
        SUITES[name](images, args.device)


if __name__ == "__main__":
    main()
