"""Asks the privileged helpers for processes and ports. Where there are none, it reads with the caller's rights."""

import socket
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from ibexporter.inspector.datagrams import PortReader
from ibexporter.inspector.protocol import PortReply, PortRequest, Reply, Request
from ibexporter.kernel import network, pod_logs
from ibexporter.kernel.activity import read_activities
from ibexporter.kernel.processes import ProcessReader
from ibexporter.model.records import Record
from ibexporter.model.workload import Activity, KnownProcess, Process

AnyReply = TypeVar("AnyReply")

# The descriptors come with a reply's first bytes. Whatever does not fit in this read follows in the next.
FIRST_READ_BYTES = 65536
# A reply passes at most the sockets that `network.open_sockets` makes.
MOST_DESCRIPTORS = 3


class HelperUnreachable(OSError):
    pass


class Inspector:
    def __init__(self, procfs: str, socket_path: str) -> None:
        self._procfs = procfs
        self._path = socket_path

    def read(self, wanted: Mapping[int, KnownProcess]) -> list[Process]:
        if not self._path:
            return ProcessReader(self._procfs).read_all(wanted)
        return self._ask(Request(dict(wanted)))[0].processes if wanted else []

    def activities(self, pids: Sequence[int]) -> list[Activity]:
        if not self._path:
            return read_activities(self._procfs, pids)
        return self._ask(Request(activities_of=tuple(pids)))[0].activities

    def pod_name(self, directory: str, uid: str) -> tuple[str, str]:
        if not self._path:
            return pod_logs.pod_name(directory, uid)
        return self._ask(Request(pod=(directory, uid)))[0].pod_name

    def open_network(self, pid: int) -> list[socket.socket]:
        if not self._path:
            return network.open_sockets_of(self._procfs, pid)
        return [socket.socket(fileno=descriptor) for descriptor in self._ask(Request(network_of=pid))[1]]

    def _ask(self, request: Request) -> tuple[Reply, list[int]]:
        reply, descriptors = _exchange(self._path, request, Reply)
        if reply.error:
            raise PermissionError(reply.error)
        return reply, descriptors


class UmadHelper:
    def __init__(self, sysfs: str, socket_path: str) -> None:
        self.path = socket_path
        self._own = PortReader(sysfs)

    def read(self, request: PortRequest) -> PortReply:
        try:
            return _exchange(self.path, request, PortReply)[0] if self.path else self._own.read(request)
        except HelperUnreachable:
            return PortReply("helper_unreachable")


def _exchange(path: str, request: Record, kind: type[AnyReply]) -> tuple[AnyReply, list[int]]:
    """Waits as long as the helper does: a stuck process or device then ties up one thread on each side."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(path)
            connection.sendall(msgspec.json.encode(request))
            connection.shutdown(socket.SHUT_WR)
            start, descriptors, _, _ = socket.recv_fds(connection, FIRST_READ_BYTES, MOST_DESCRIPTORS)
            with connection.makefile("rb") as rest:
                return msgspec.json.decode(start + rest.read(), type=kind), descriptors
    except (OSError, msgspec.DecodeError) as error:
        raise HelperUnreachable(f"the helper at {path}: {error}") from None
