"""Prints a whole job in the terminal, or as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import IO

from msgspec.structs import asdict
from rich.text import Text

from ibexporter.cluster.archive import DESCRIBING
from ibexporter.cluster.job_history import Moment, WholeJob
from ibexporter.model.verdicts import BY_SEVERITY
from ibexporter.views.job import wording
from ibexporter.views.terminal import VERDICT_STYLES, Terminal, labelled, rate, table, text

# The longest label, "Over time", fits with a space after it.
LABEL_COLUMNS = 10
# A chart of this width fits a terminal of 80 columns beside its label.
CHART_COLUMNS = 60
# Longer tables would push the verdict off the screen. --json and --html have the rest.
MOST_ROWS = 10
BARS = " ▁▂▃▄▅▆▇█"
ASCII_BARS = " .:-=+*#@"
LETTERS = dict(zip(BY_SEVERITY, "TMRt?L.", strict=True))


def show_whole_job(whole_job: WholeJob, file: IO[str], as_json: bool = False) -> None:
    terminal = Terminal(file)
    if as_json:
        terminal.show_json(_flat(whole_job))
        return
    terminal.show(text(wording.headline(whole_job), VERDICT_STYLES.get(whole_job.verdict, "bold")), "")
    terminal.show(labelled(LABEL_COLUMNS, *((label, text(fact)) for label, fact in wording.about(whole_job))))
    for (label, title), *rows in wording.explanations(whole_job):
        terminal.show(
            "",
            labelled(
                LABEL_COLUMNS, (label, text(title, "bold")), *((name, text(fact)) for name, fact in rows)
            ),
        )
    terminal.show(
        "",
        labelled(
            LABEL_COLUMNS,
            *_charts(whole_job.timeline, ASCII_BARS if terminal.console.options.ascii_only else BARS),
        ),
    )
    for listing in wording.listings(whole_job, MOST_ROWS):
        cells = table(*listing.headers)
        for row in listing.rows:
            cells.add_row(*(text(cell, VERDICT_STYLES.get(cell, "")) for cell in row))
        terminal.show("", text(listing.title, "bold underline"), cells)
        if listing.left_out:
            terminal.show(text(f"and {listing.left_out:,} more, which --json and --html have", "dim"))
    if clear := wording.all_clear(whole_job):
        terminal.show("", clear)


def _charts(timeline: Sequence[Moment], bars: str) -> Iterator[tuple[str, Text]]:
    width = max(1, min(4, CHART_COLUMNS // len(timeline)))
    strip = Text()
    for moment in timeline:
        strip.append(LETTERS[moment.verdict] * width, VERDICT_STYLES.get(moment.verdict, "dim"))
    yield "Over time", strip
    shown = {moment.verdict for moment in timeline}
    yield (
        "",
        text(
            "  ".join(f"{LETTERS[verdict]} {verdict}" for verdict in BY_SEVERITY if verdict in shown), "dim"
        ),
    )
    rates = {
        "RDMA": [moment.rdma_rate for moment in timeline],
        "Possibly": [moment.possible_rate for moment in timeline],
        "TCP": [moment.tcp_rate for moment in timeline],
    }
    highest = max(map(max, rates.values()))
    for label, values in rates.items():
        if (top := max(values)) > highest / 100:
            # A value below half a percent of the top is drawn as a blank.
            heights = [math.ceil((value / top - 0.005) * (len(bars) - 1)) for value in values]
            yield label, text("".join(bars[height] * width for height in heights))
            yield "", text(f"up to {rate(top)} sent by all nodes", "dim")


def _flat(whole_job: WholeJob) -> dict[str, object]:
    job, fields = whole_job.job, asdict(whole_job)
    del fields["job"]
    lanes = {
        lane: {"transmitted_bytes": sent, "received_bytes": received}
        for lane, (sent, received) in whole_job.lanes.items()
    }
    return {
        "summary": wording.headline(whole_job),
        **{label: getattr(job, label) for label in ("job_id", "cluster", *DESCRIBING)},
        "start": job.start,
        **fields,
        "lanes": lanes,
    }
