"""Text for a console, whose encoding may lack the symbols of a page."""

_SPELLINGS = str.maketrans(
    {"×": "x", "÷": "/", "−": "-", "–": "-", "²": "^2", "≥": ">=", "≤": "<="}
)


def ascii_symbols(text: str) -> str:
    """`text` with its mathematical symbols spelled in ASCII. Letters stay as they are."""
    return text.translate(_SPELLINGS)
