"""Tables for a terminal."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str, width: int | None = None) -> str:
    """`text` with control characters escaped, and its middle left out if it is longer than `width`."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    if width is None or len(text) <= width:
        return text
    return f"{text[: width // 3]}...{text[width // 3 + 3 - width :]}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has a "<" or a ">" for each column."""
    cells = [[*map(printable, row)] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)).rstrip() for row in cells
    )
