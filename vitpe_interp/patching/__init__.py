"""What carries the difference between two runs: sweeps over parts, and circuits of edges."""

from typing import NoReturn

from vitpe_interp.habits import no_attribute


def __getattr__(name: str) -> NoReturn:
    raise no_attribute("vi.patching", name)
