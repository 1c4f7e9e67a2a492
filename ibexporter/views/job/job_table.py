"""Prints the ranked jobs, or groups of jobs, of `ibexporter jobs` as a table or as CSV."""

import csv
import re
from collections.abc import Sequence
from typing import IO

from ibexporter.cluster.archive import FALLBACK, MAYBE_SENT, SECONDS, SENT, when
from ibexporter.cluster.ranking import Entry, Selection
from ibexporter.printable import printable
from ibexporter.views.terminal import MOST_COLUMNS, VERDICT_STYLES, Terminal, size, table, text


def write_csv(entries: Sequence[Entry], file: IO[str]) -> None:
    rows = [entry.flat() for entry in entries]
    writer = csv.writer(file, lineterminator="\n")
    if rows:
        writer.writerow(rows[0].keys())
    writer.writerows([_csv_cell(value) for value in row.values()] for row in rows)


def _csv_cell(value: str | float) -> str | float:
    # A spreadsheet would run text that starts with one of these characters as a formula.
    return re.sub(r"^(?=\s*[=+@-])", "'", printable(value)) if isinstance(value, str) else value


def show_ranking(entries: Sequence[Entry], selection: Selection, terminal: Terminal) -> None:
    place = f" on {selection.node}" if selection.node else ""
    kind = "Jobs that fell back to TCP" if selection.order == "tcp" or selection.group == "cause" else "Jobs"
    terminal.show(text(f"{kind}{place} from {when(selection.start)} to {when(selection.end)}", "bold"), "")
    if not entries:
        terminal.show("None.")
        return
    rows = [_cells(entry, selection.group) for entry in entries]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    if "Cluster" in headers and len({row["Cluster"] for row in rows}) == 1:
        headers.remove("Cluster")
    drawn = table(*headers)
    for row in rows:
        drawn.add_row(*(text(row[header], VERDICT_STYLES.get(row[header], "")) for header in headers))
    if not terminal.console.is_terminal:
        terminal.console.width = MOST_COLUMNS
    terminal.show(drawn)


def _cells(entry: Entry, group: str) -> dict[str, str]:
    """Returns one row's cells by their headers. A cell with nothing to say is empty."""
    labels, amounts = entry.labels, entry.amounts
    figures = {
        ">Node-h": f"{amounts[SECONDS] / 3600:,.2f}",
        ">On TCP": f"{amounts[FALLBACK] / 3600:,.2f}" if amounts[FALLBACK] else "",
        ">RDMA sent": size(amounts[SENT]) if amounts[SENT] else "",
        ">Possibly": f"+{size(amounts[MAYBE_SENT])}" if amounts[MAYBE_SENT] > amounts[SENT] / 100 else "",
    }
    if group:
        return {group.capitalize(): str(labels[group] or "-"), ">Jobs": f"{entry.jobs:,}", **figures}
    return {
        "Job": str(labels["array_id"] or labels["job_id"]),
        "Cluster": str(labels["cluster"]),
        "User": str(labels["user"]),
        "Verdict": str(labels["verdict"]),
        **figures,
        "Cause": str(labels["cause"]),
    }
