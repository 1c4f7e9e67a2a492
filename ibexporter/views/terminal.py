"""Prints for people. Whatever came from a job is shown as text, never taken as markup or as an escape code."""

import json
from collections.abc import Iterable
from typing import IO

import msgspec
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ibexporter.printable import printable

# Longer lines of prose are hard to read, however wide the terminal is.
MOST_COLUMNS = 100
VERDICT_STYLES = {
    "rdma": "bold green",
    "tcp_fallback": "bold red",
    "mixed": "bold yellow",
    "unknown": "yellow",
}


class Terminal:
    def __init__(self, file: IO[str]) -> None:
        self.console = Console(file=file, markup=False, emoji=False, highlight=False)
        self.console.width = min(self.console.width, MOST_COLUMNS) if self.console.is_terminal else 80
        self._file = file

    def show(self, *parts: Text | Table | Padding | str) -> None:
        with self.console.capture() as capture:
            for part in parts:
                self.console.print(part)
        self._write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))

    def show_commands(self, commands: Iterable[str], indent: int) -> None:
        """Commands are never wrapped, so that they can be pasted."""
        self._write("".join(f"{' ' * indent}{printable(command)}\n" for command in commands))

    def show_json(self, value: object) -> None:
        self._write(json.dumps(msgspec.to_builtins(value)) + "\n")

    def _write(self, output: str) -> None:
        # The output is one write, because under srun several nodes write at once.
        encoding = self.console.encoding
        self._file.write(output.encode(encoding, "backslashreplace").decode(encoding))
        self._file.flush()


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def table(*headers: str) -> Table:
    """A header that starts with `>` is right-aligned."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        made.add_column(
            header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold"
        )
    return made


def labelled(width: int, *rows: tuple[Text | str, Text]) -> Table:
    """Returns rows of text, each of which wraps beside its label."""
    grid = Table.grid()
    grid.add_column(width=width, style="bold")
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if amount < 999.5 or unit == "PB":
            break
        amount /= 1000
    decimals = 1 if amount < 99.95 and unit != "B" else 0
    return f"{amount:.{decimals}f} {unit}"


def rate(amount: float) -> str:
    return f"{size(amount)}/s"


def duration(seconds: float) -> str:
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours:
        return f"{hours} h {minutes % 60} min"
    return f"{minutes} min" if minutes > 1 else f"{seconds:.0f} s"
