def printable(text: str) -> str:
    """Text that a terminal or a log shows as it is: escape codes and line breaks are spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
