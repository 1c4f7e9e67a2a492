"""The framing that RDMA netlink, sock_diag and rtnetlink share."""

import errno
import os
import socket
import struct
from collections.abc import Iterator

ROUTE, SOCK_DIAG, RDMA = 0, 4, 20

REQUEST, DUMP, DUMP_INTERRUPTED = 0x1, 0x300, 0x10
ERROR, DONE = 2, 3

HEADER = struct.Struct("=IHHII")
ATTRIBUTE = struct.Struct("=HH")
TYPE_MASK = 0x3FFF
DUMP_ATTEMPTS = 3


def open_socket(protocol: int) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def messages(datagram: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """The type, flags, sequence number and payload of each message."""
    offset = 0
    while offset + HEADER.size <= len(datagram):
        length, kind, flags, sequence, _ = HEADER.unpack_from(datagram, offset)
        if not HEADER.size <= length <= len(datagram) - offset:
            return
        yield kind, flags, sequence, datagram[offset + HEADER.size : offset + length]
        offset += (length + 3) & ~3


def spans(data: bytes, offset: int = 0) -> Iterator[tuple[int, int, int]]:
    """The type, start and end of each attribute's value."""
    while offset + ATTRIBUTE.size <= len(data):
        length, kind = ATTRIBUTE.unpack_from(data, offset)
        if not ATTRIBUTE.size <= length <= len(data) - offset:
            return
        yield kind & TYPE_MASK, offset + ATTRIBUTE.size, offset + length
        offset += (length + 3) & ~3


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    return {kind: data[start:end] for kind, start, end in spans(data, offset)}


def u32_attribute(kind: int, value: int) -> bytes:
    return struct.pack("=HHI", 8, kind, value)


class Netlink:
    """Requests on one socket. The kernel does the work inside these calls, so they can block."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sequence = 0

    def __del__(self) -> None:
        self._socket.close()

    def ask(self, kind: int, payload: bytes) -> bytes:
        self._send(kind, REQUEST, payload)
        return next(self._replies())[1]

    def dump(self, kind: int, payload: bytes = b"") -> list[bytes]:
        """Every reply. A dump that a change in the kernel interrupted may lack some, so it is repeated."""
        for _ in range(DUMP_ATTEMPTS):
            self._send(kind, REQUEST | DUMP, payload)
            replies = list(self._replies())
            if not any(flags & DUMP_INTERRUPTED for flags, _ in replies):
                return [reply for _, reply in replies[:-1]]
        raise OSError(errno.EINTR, "the netlink dump was interrupted every time")

    def _send(self, kind: int, flags: int, payload: bytes) -> None:
        self._sequence = self._sequence % 0xFFFFFFFF + 1
        self._socket.send(HEADER.pack(HEADER.size + len(payload), kind, flags, self._sequence, 0) + payload)

    def _replies(self) -> Iterator[tuple[int, bytes]]:
        """The flags and payload of each reply, the closing one included."""
        while True:
            for kind, flags, sequence, payload in messages(self._socket.recv(65536)):
                if sequence != self._sequence:
                    continue  # left over from a request that failed
                if kind in (ERROR, DONE) and len(payload) >= 4:
                    code = -struct.unpack_from("=i", payload)[0]
                    if code > 0:
                        raise OSError(code, os.strerror(code))
                yield flags, payload
                if kind == DONE:
                    return
