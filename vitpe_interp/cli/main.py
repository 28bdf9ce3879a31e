"""The entry point: finds the subcommand, and turns expected failures into one line."""

import io
import sys
from collections.abc import Sequence

import cyclopts

from vitpe_interp.cli.debias import debias
from vitpe_interp.cli.report import report
from vitpe_interp.cli.study import study
from vitpe_interp.cli.train import train

app = cyclopts.App(
    name="vitpe-interp",
    help="Mechanistic interpretability of position in Vision Transformers.",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(report)
app.command(debias)
app.command(train)
app.command(study)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):  # a name may have letters that the console lacks
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(arguments)
    except (ValueError, OSError, MemoryError) as error:
        print(f"vitpe-interp: {error}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        print(f"vitpe-interp: {error} Use a smaller batch size.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("vitpe-interp: Interrupted.", file=sys.stderr)
        return 130
    return 0
