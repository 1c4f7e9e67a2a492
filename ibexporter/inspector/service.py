"""Answers the daemon. Who may ask is decided by the socket's permissions."""

import contextlib
import os
import socket
import threading

import msgspec

from ibexporter.errors import UsageError
from ibexporter.inspector.protocol import LARGEST_REQUEST, Reply, Request
from ibexporter.kernel import network
from ibexporter.kernel.processes import ProcessReader
from ibexporter.listeners import listen_unix

MOST_THREADS = 256
FIRST_PASSED_DESCRIPTOR = 3


def listen(path: str) -> socket.socket:
    """The socket that systemd has opened, or else a new one that only this user and group can reach."""
    if os.environ.get("LISTEN_PID") == str(os.getpid()):
        return socket.socket(fileno=FIRST_PASSED_DESCRIPTOR)
    if not path:
        raise UsageError("the inspector needs a socket from systemd, or --path.inspector")
    return listen_unix(path, mode=0o660)


def serve(listener: socket.socket, procfs: str) -> None:
    slots = threading.Semaphore(MOST_THREADS)

    def answer_and_release(connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                _answer(connection, procfs)
        finally:
            slots.release()

    listener.setblocking(True)
    while slots.acquire():
        threading.Thread(target=answer_and_release, args=(listener.accept()[0],), daemon=True).start()


def _answer(connection: socket.socket, procfs: str) -> None:
    connection.settimeout(60)
    with connection.makefile("rb") as stream:
        data = stream.read(LARGEST_REQUEST)
    with contextlib.ExitStack() as cleanup:
        sockets = []
        try:
            request = msgspec.json.decode(data, type=Request)
            if request.network_of:
                sockets = [
                    cleanup.enter_context(s) for s in network.open_sockets_of(procfs, request.network_of)
                ]
            reply = Reply(ProcessReader(procfs).read_all(request.versions))
        except (OSError, msgspec.DecodeError) as error:
            reply = Reply(error=str(error))
        encoded = msgspec.json.encode(reply)
        socket.send_fds(connection, [encoded[:1]], [s.fileno() for s in sockets])
        connection.sendall(encoded[1:])
