"""`ibexporter jobs`: reads a period's jobs from Prometheus, and prints them in order."""

import sys
import time
from argparse import Namespace

from ibexporter.cli import history
from ibexporter.cluster import ranking
from ibexporter.errors import UsageError
from ibexporter.kernel.files import as_text
from ibexporter.views.job import job_table
from ibexporter.views.terminal import Terminal

# A table of this many rows fits a terminal of 24 lines. JSON and CSV have no limit by default.
DEFAULT_TABLE_ROWS = 20


def main(options: Namespace) -> int:
    settings, now = history.read_settings(options), time.time()
    start = history.parse_time("--since", options.since or "1d", now)
    end = min(now, history.parse_time("--until", options.until, now)) if options.until else now
    if start >= end:
        raise UsageError("--since must be in the past, and before --until")
    limit = options.limit
    if limit is None:
        limit = 0 if options.json or options.csv else DEFAULT_TABLE_ROWS
    if limit < 0:
        raise UsageError("--limit must be 0 or more")
    selection = ranking.Selection(
        start,
        end,
        order=options.sort,
        group=options.group,
        cluster=as_text(settings.cluster),
        node=as_text(options.node),
        array=as_text(options.array),
        limit=limit,
    )
    entries = ranking.rank(history.connect(settings), selection)
    terminal = Terminal(sys.stdout)
    if options.json:
        terminal.show_json([entry.flat() for entry in entries])
    elif options.csv:
        job_table.write_csv(entries, sys.stdout)
    else:
        job_table.show_ranking(entries, selection, terminal)
    return 0
