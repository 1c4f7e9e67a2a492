"""What the helpers have in common. Who may ask is decided by the socket's permissions."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec

from ibexporter.errors import UsageError
from ibexporter.inspector.protocol import LARGEST_REQUEST
from ibexporter.listeners import listen_unix
from ibexporter.model.records import Record

MOST_THREADS = 256
FIRST_PASSED_DESCRIPTOR = 3

# Turns a request into a reply, and any sockets to hand over with it.
Answer = Callable[[bytes], tuple[Record, Sequence[socket.socket]]]


def listen(path: str, flag: str) -> socket.socket:
    """The socket that systemd has opened, or else a new one that only this user and group can reach."""
    if os.environ.get("LISTEN_PID") == str(os.getpid()):
        return socket.socket(fileno=FIRST_PASSED_DESCRIPTOR)
    if not path:
        raise UsageError(f"this helper needs a socket from systemd, or {flag}")
    return listen_unix(path, mode=0o660)


def serve(listener: socket.socket, answer: Answer) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    slots = threading.Semaphore(MOST_THREADS)

    def answer_and_release(connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError, msgspec.DecodeError):
                _reply(connection, answer)
        finally:
            slots.release()

    listener.setblocking(True)
    while True:
        slots.acquire()
        try:
            with contextlib.ExitStack() as unless_started:  # or its client would wait for ever
                connection = unless_started.enter_context(listener.accept()[0])
                threading.Thread(target=answer_and_release, args=(connection,), daemon=True).start()
                unless_started.pop_all()
        except (OSError, RuntimeError):  # out of descriptors or threads, for now
            slots.release()
            time.sleep(0.1)


def _reply(connection: socket.socket, answer: Answer) -> None:
    connection.settimeout(60)
    with connection.makefile("rb") as stream:
        reply, sockets = answer(stream.read(LARGEST_REQUEST))
    with contextlib.ExitStack() as cleanup:
        descriptors = [cleanup.enter_context(each).fileno() for each in sockets]
        encoded = msgspec.json.encode(reply)
        socket.send_fds(connection, [encoded[:1]], descriptors)
        connection.sendall(encoded[1:])
