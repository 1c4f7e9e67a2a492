"""`ibexporter top`: gets the node's overview from the daemon, or samples the node itself, and shows it."""

import contextlib
import os
import select
import sys
import termios
import tty
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice

from rich.console import Group
from rich.live import Live

from ibexporter.cli import asking
from ibexporter.errors import UsageError
from ibexporter.views.node.answers import Question
from ibexporter.views.node.overview import Overview
from ibexporter.views.node.top_screen import draw_overview
from ibexporter.views.terminal import Terminal

QUESTION = Question("overview")
# Without a daemon, this many samples are enough for rates and a verdict.
OWN_SAMPLES = 6


def main(options: Namespace) -> int:
    terminal = Terminal(sys.stdout)
    if options.once or options.json or not sys.stdout.isatty():
        overview = next(_overviews(options, skip=OWN_SAMPLES))
        if options.json:
            terminal.show_json(overview)
        else:
            terminal.show(*draw_overview(overview))
        return 0
    with _unbuffered_keys(), Live(console=terminal.console, screen=True, auto_refresh=False) as screen:
        for overview in _overviews(options, skip=0):
            screen.update(Group(*draw_overview(overview, "   q quits")), refresh=True)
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
def _unbuffered_keys() -> Iterator[None]:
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
    """Waits up to a second for a key, which also sets the pace of the screen."""
    keyboard = [sys.stdin] if sys.stdin.isatty() else []
    readable, _, _ = select.select(keyboard, [], [], 1)
    return bool(readable) and os.read(sys.stdin.fileno(), 64).lower() in (b"q", b"")
