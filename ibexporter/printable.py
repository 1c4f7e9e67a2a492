"""Names and other text from outside, made fit to show."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Text that a terminal or a log shows as it is: escape codes and line breaks are spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def few(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
