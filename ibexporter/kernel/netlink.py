"""Sends netlink requests and takes their replies apart, for RDMA netlink, sock_diag and rtnetlink alike."""

import errno
import os
import socket
import struct
from functools import lru_cache

# The numbers of protocols, flags and message types are from linux/netlink.h.
ROUTE = 0
SOCK_DIAG = 4
RDMA = 20

REQUEST = 0x1
DUMP = 0x300
DUMP_INTERRUPTED = 0x10
ERROR = 2
DONE = 3

HEADER = struct.Struct("=IHHII")
ATTRIBUTE = struct.Struct("=HH")
TYPE_MASK = 0x3FFF
# A table that keeps changing can interrupt every dump, so the attempts are limited.
DUMP_ATTEMPTS = 3

# A message is its length, type, flags, sequence number and payload.
Message = tuple[int, int, int, int, bytes]


def open_socket(protocol: int) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def messages(datagram: bytes) -> list[Message]:
    size = len(datagram)
    length = HEADER.unpack_from(datagram)[0] if size >= HEADER.size else 0
    # Most datagrams hold one message, or many of one length, which struct can take apart by itself.
    if length >= HEADER.size and not size % length and not length % 4:
        found: list[Message] = list(_alike(length).iter_unpack(datagram))
        if length == size or {message[0] for message in found} == {length}:
            return found
    found, offset = [], 0
    while offset + HEADER.size <= size:
        length, kind, flags, sequence, _ = HEADER.unpack_from(datagram, offset)
        if not HEADER.size <= length <= size - offset:
            break
        found.append((length, kind, flags, sequence, datagram[offset + HEADER.size : offset + length]))
        offset += (length + 3) & ~3
    return found


@lru_cache(maxsize=64)
def _alike(length: int) -> struct.Struct:
    return struct.Struct(f"=IHHI4x{length - HEADER.size}s")


def spans(data: bytes, offset: int = 0) -> list[tuple[int, int, int]]:
    """The type, start and end of each attribute's value."""
    found, size, unpack = [], len(data), ATTRIBUTE.unpack_from
    while offset + 4 <= size:
        length, kind = unpack(data, offset)
        if not 4 <= length <= size - offset:
            break
        found.append((kind & TYPE_MASK, offset + 4, offset + length))
        offset += (length + 3) & ~3
    return found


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
        return self._receive()[0][-1]

    def dump(self, kind: int, payload: bytes = b"") -> list[bytes]:
        """Every reply. A dump that a change in the kernel interrupted may lack some, so it is repeated."""
        for _ in range(DUMP_ATTEMPTS):
            self._send(kind, REQUEST | DUMP, payload)
            replies = self._receive()
            while replies[-1][1] != DONE:
                replies += self._receive()
            if not any(flags & DUMP_INTERRUPTED for flags in {reply[2] for reply in replies}):
                return [reply[-1] for reply in replies[:-1]]
        raise OSError(errno.EINTR, "the netlink dump was interrupted every time")

    def _send(self, kind: int, flags: int, payload: bytes) -> None:
        self._sequence = self._sequence % 0xFFFFFFFF + 1
        self._socket.send(HEADER.pack(HEADER.size + len(payload), kind, flags, self._sequence, 0) + payload)

    def _receive(self) -> list[Message]:
        """The next datagram's replies to the last request."""
        replies: list[Message] = []
        # Replies with another sequence number are left over from a request that failed.
        while not replies or replies[-1][3] != self._sequence:
            replies = messages(self._socket.recv(65536))
        _, kind, _, _, payload = replies[-1]
        if kind in (ERROR, DONE) and len(payload) >= 4:
            code = -struct.unpack_from("=i", payload)[0]
            if code > 0:
                raise OSError(code, os.strerror(code))
        return replies
