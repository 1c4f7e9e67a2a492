"""Serves a helper's Unix socket: each request goes to its `answer` function on a thread of its own.

Who may ask is decided by the socket's permissions.
"""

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
from ibexporter.listeners import listen_unix
from ibexporter.model.records import Record

# Each stuck read holds a thread. The limit is that of the daemon's own workers, which do the asking.
MOST_THREADS = 256
# systemd passes its sockets from this descriptor on.
FIRST_PASSED_DESCRIPTOR = 3
# Only the helper's user and group may connect, because a reply can describe any user's processes.
SOCKET_MODE = 0o660
# These limits bound the memory and the time that a faulty client can take.
LARGEST_REQUEST_BYTES = 4 << 20
CLIENT_TIMEOUT_SECONDS = 60
# Without this pause, the loop would spin while it is out of descriptors or threads.
RETRY_SECONDS = 0.1

# An answer turns a request into a reply, and any sockets to hand over with it.
Answer = Callable[[bytes], tuple[Record, Sequence[socket.socket]]]


def listen(path: str, flag: str) -> socket.socket:
    """Returns the socket that systemd has opened, or else a new one that only this user and group can reach."""
    if os.environ.get("LISTEN_PID") == str(os.getpid()):
        return socket.socket(fileno=FIRST_PASSED_DESCRIPTOR)
    if not path:
        raise UsageError(f"this helper needs a socket from systemd, or {flag}")
    return listen_unix(path, mode=SOCKET_MODE)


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
            # A connection that gets no thread is closed, or its client would wait for ever.
            with contextlib.ExitStack() as unless_started:
                connection = unless_started.enter_context(listener.accept()[0])
                threading.Thread(target=answer_and_release, args=(connection,), daemon=True).start()
                unless_started.pop_all()
        except (OSError, RuntimeError):  # Descriptors or threads have run out, for now.
            slots.release()
            time.sleep(RETRY_SECONDS)


def _reply(connection: socket.socket, answer: Answer) -> None:
    connection.settimeout(CLIENT_TIMEOUT_SECONDS)
    with connection.makefile("rb") as stream:
        reply, sockets = answer(stream.read(LARGEST_REQUEST_BYTES))
    with contextlib.ExitStack() as cleanup:
        descriptors = [cleanup.enter_context(each).fileno() for each in sockets]
        encoded = msgspec.json.encode(reply)
        socket.send_fds(connection, [encoded[:1]], descriptors)
        connection.sendall(encoded[1:])
