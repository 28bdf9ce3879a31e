"""The checker that jaxtyping applies to every signature in the package while tests run."""

from beartype import BeartypeConf, beartype


def check(function):
    """Check shapes alone, so that other bad input meets the same errors as it does for users."""
    hints = function.__annotations__
    function.__annotations__ = {k: hint for k, hint in hints.items() if "jaxtyping" in repr(hint)}
    return beartype(conf=BeartypeConf(is_pep484_tower=True))(function)
