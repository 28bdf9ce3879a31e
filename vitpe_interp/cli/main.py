"""The entry point: finds the subcommand, and turns expected failures into one line."""

import sys
from collections.abc import Sequence

import cyclopts

app = cyclopts.App(
    name="vitpe-interp",
    help="Mechanistic interpretability of position in Vision Transformers.",
    result_action="return_value",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        app(arguments)
    except (ValueError, OSError, MemoryError) as error:
        print(f"vitpe-interp: {error}", file=sys.stderr)
        return 1
    return 0
