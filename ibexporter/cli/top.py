"""`ibexporter top`"""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ibexporter.cli import asking
from ibexporter.errors import UsageError
from ibexporter.model.records import RX, TX
from ibexporter.views.node.answers import Question
from ibexporter.views.node.overview import Overview
from ibexporter.views.terminal import VERDICT_STYLES, Terminal, rate, table, text

QUESTION = Question("overview")
# Without a daemon, this many samples are enough for rates and a verdict.
OWN_SAMPLES = 6
STALE_SECONDS = 5


def main(options: Namespace) -> int:
    terminal = Terminal(sys.stdout)
    if options.once or options.json or not sys.stdout.isatty():
        overview = next(_overviews(options, skip=OWN_SAMPLES))
        if options.json:
            terminal.show_json(overview)
        else:
            terminal.show(*_frame(overview))
        return 0
    with _keys(), Live(console=terminal.console, screen=True, auto_refresh=False) as screen:
        for overview in _overviews(options, skip=0):
            screen.update(Group(*_frame(overview, "   q quits")), refresh=True)
            if _wants_to_quit():
                break
    return 0


def _overviews(options: Namespace, skip: int) -> Iterator[Overview]:
    while answer := asking.ask_daemon(QUESTION, options):
        if not answer.overview:
            raise UsageError(answer.refusal)
        yield answer.overview
    yield from (
        own.overview for own in islice(asking.own_answers(QUESTION, options), skip, None) if own.overview
    )


@contextlib.contextmanager
def _keys() -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    settings = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, settings)


def _wants_to_quit() -> bool:
    """Waits a second for it."""
    keyboard = [sys.stdin] if sys.stdin.isatty() else []
    return bool(select.select(keyboard, [], [], 1)[0]) and os.read(sys.stdin.fileno(), 64).lower() in (
        b"q",
        b"",
    )


def _frame(overview: Overview, hint: str = "") -> list[Text | Table | str]:
    clock = time.strftime("%H:%M:%S", time.localtime(overview.time))
    heading = text(f"{overview.node}{' (simulated)' if overview.simulated else ''}  {clock}", "bold").append(
        hint, "dim"
    )
    ports = table("Port", ">Gb/s", ">Sent", ">Received", ">Use", "State")
    for port in overview.ports:
        use = f"{max(port.rates) / port.capacity:.0%}" if port.rates and port.capacity else ""
        state = text(" ".join(port.problems), "bold red") if port.problems else text(port.state)
        speeds = (rate(port.rates[TX]), rate(port.rates[RX])) if port.rates else ("", "")
        ports.add_row(
            text(port.name), f"{port.link_rate / 125e6:g}" if port.link_rate else "", *speeds, use, state
        )
    jobs = table("Job", "Verdict", ">RDMA", ">Peer TCP", "Cause")
    for job in sorted(overview.jobs, key=lambda job: job.verdict != "tcp_fallback"):
        jobs.add_row(
            text(f"{job.id} {job.user}".strip()),
            text(job.verdict, VERDICT_STYLES.get(job.verdict, "")),
            ("~" if job.is_estimated else "") + rate(max(job.rdma_rates)),
            rate(max(job.tcp_rates)),
            text(job.detail),
        )
    return [
        heading,
        *[text(f"The daemon has taken no sample for {overview.age:.0f} s.", "bold red")]
        * (overview.age > STALE_SECONDS),
        *(text(warning, "yellow") for warning in overview.warnings),
        "",
        jobs if overview.jobs else "No jobs on this node.",
        *(
            [text("~ an estimated share of a port", "dim")]
            if any(job.is_estimated for job in overview.jobs)
            else []
        ),
        "",
        ports if overview.ports else "No RDMA adapter on this node.",
    ]
