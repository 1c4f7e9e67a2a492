"""Reads processes through the inspector, or, where there is none, with the caller's own rights."""

import socket
from collections.abc import Mapping

import msgspec

from ibexporter.inspector.protocol import Reply, Request
from ibexporter.kernel import network
from ibexporter.kernel.processes import ProcessReader
from ibexporter.model.workload import Process


class InspectorUnreachable(OSError):
    pass


class Inspector:
    def __init__(self, procfs: str, socket_path: str) -> None:
        self._procfs = procfs
        self._path = socket_path

    def read(self, versions: Mapping[int, int]) -> list[Process]:
        if not self._path:
            return ProcessReader(self._procfs).read_all(versions)
        return self._ask(Request(dict(versions)))[0].processes if versions else []

    def open_network(self, pid: int) -> list[socket.socket]:
        if not self._path:
            return network.open_sockets_of(self._procfs, pid)
        return [socket.socket(fileno=descriptor) for descriptor in self._ask(Request(network_of=pid))[1]]

    def _ask(self, request: Request) -> tuple[Reply, list[int]]:
        """Waits as long as the inspector does: a stuck process then ties up one thread on each side."""
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self._path)
                connection.sendall(msgspec.json.encode(request))
                connection.shutdown(socket.SHUT_WR)
                start, descriptors, _, _ = socket.recv_fds(connection, 65536, 3)
                with connection.makefile("rb") as rest:
                    reply = msgspec.json.decode(start + rest.read(), type=Reply)
        except (OSError, msgspec.DecodeError) as error:
            raise InspectorUnreachable(f"the inspector at {self._path}: {error}") from None
        if reply.error:
            raise PermissionError(reply.error)
        return reply, descriptors
