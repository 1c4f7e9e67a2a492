"""`ibexporter jobs`"""

import sys
import time
from argparse import Namespace

from ibexporter.cli import history
from ibexporter.cluster import ranking
from ibexporter.errors import UsageError
from ibexporter.kernel.files import as_text
from ibexporter.views.terminal import Terminal

ROWS_IN_A_TABLE = 20


def main(options: Namespace) -> int:
    settings, now = history.read_settings(options), time.time()
    start = history.parse_time("--since", options.since or "1d", now)
    end = min(now, history.parse_time("--until", options.until, now)) if options.until else now
    if start >= end:
        raise UsageError("--since must be in the past, and before --until")
    limit = (
        ROWS_IN_A_TABLE * (not options.json and not options.csv) if options.limit is None else options.limit
    )
    if limit < 0:
        raise UsageError("--limit must be 0 or more")
    cluster, node, array = map(as_text, (settings.cluster, options.node, options.array))
    selection = ranking.Selection(start, end, options.sort, options.group, cluster, node, array, limit)
    entries = ranking.rank(history.connect(settings), selection)
    terminal = Terminal(sys.stdout)
    if options.json:
        terminal.show_json([entry.flat() for entry in entries])
    elif options.csv:
        ranking.write_csv(entries, sys.stdout)
    else:
        ranking.show_ranking(entries, selection, terminal)
    return 0
