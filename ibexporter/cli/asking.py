"""Gets answers from the daemon or, where there is none, by sampling with the caller's own rights."""

import os
import socket
import time
from argparse import Namespace
from collections.abc import Iterator

import msgspec

from ibexporter.cli.main import DEFAULT_SOCKET
from ibexporter.errors import UsageError
from ibexporter.model.snapshot import Snapshot
from ibexporter.views.node.answers import Answer, Question, answer

# A daemon answers from memory within about a second, so one that takes this long is stuck.
ANSWER_TIMEOUT_SECONDS = 10


def ask_daemon(question: Question, options: Namespace) -> Answer | None:
    """None if no daemon is there to ask. Where the node has none, the caller's own demo answers."""
    if options.socket:
        return _ask(options.socket, question, must_be_there=True)
    if options.socket == "" or options.sysfs != "/sys":
        return None
    if (reply := _ask(DEFAULT_SOCKET, question)) or question.about == "node":
        return reply
    from ibexporter.demo import place

    replies = [reply for path in place.sockets() if (reply := _ask(path, question))]
    return next((reply for reply in replies if not reply.refusal), replies[0] if replies else None)


def _ask(path: str, question: Question, must_be_there: bool = False) -> Answer | None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(ANSWER_TIMEOUT_SECONDS)
            connection.connect(path)
            connection.sendall(msgspec.json.encode(question) + b"\n")
            with connection.makefile("rb") as reply:
                return msgspec.json.decode(reply.readline(), type=Answer)
    except (OSError, msgspec.DecodeError) as error:
        if not must_be_there and isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        raise UsageError(
            f"the daemon at {path} does not answer: {getattr(error, 'strerror', None) or error}"
        ) from None


def own_snapshots(options: Namespace) -> Iterator[Snapshot]:
    """Samples the node each second, for as long as the caller asks for more."""
    from ibexporter.cli.setup import build_setup, start_quiet_logging
    from ibexporter.pipeline import Pipeline
    from ibexporter.sampler.node import NodeSampler

    start_quiet_logging(options)
    setup = build_setup(options, without={"mad", "ethtool"})
    pipeline = Pipeline(NodeSampler(setup), setup.config)
    while True:
        now = time.monotonic()
        yield pipeline.sample(now)
        time.sleep(max(0, now + 1 - time.monotonic()))


def own_answers(question: Question, options: Namespace) -> Iterator[Answer]:
    return (answer(question, snapshot, os.getuid()) for snapshot in own_snapshots(options))
