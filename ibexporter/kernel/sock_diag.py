"""Reads each TCP socket's bytes and segments from sock_diag's dumps and close events."""

import errno
import socket
import struct
from collections.abc import Iterable
from socket import ntohs

from ibexporter.kernel import netlink
from ibexporter.kernel.netlink import Netlink
from ibexporter.model.networking import Socket

# These numbers are from linux/inet_diag.h and the kernel's TCP states.
TCPDIAG_GETSOCK = 18
TCP_INFO = 2
CGROUP_ID = 21
SYN_RECV = 3
TIME_WAIT = 6
LISTEN = 10
NEW_SYN_RECV = 12
WANTED_STATES = 0xFFF & ~(1 << SYN_RECV | 1 << TIME_WAIT | 1 << NEW_SYN_RECV)
CLOSE_GROUPS = 0b101  # These groups report TCP over IPv4 and over IPv6.
EVENT_BUFFER_BYTES = 8 << 20  # The kernel caps this at net.core.rmem_max.
# One reading takes at most this many events, so that a flood of closes cannot keep it from ending.
MOST_EVENTS = 20_000

# These formats take the state, ports, addresses, cookie, uid and inode from struct inet_diag_msg.
_MESSAGES: dict[int, str] = {
    socket.AF_INET: "=xB2xHH4s12x4s12x4xQ12xII",
    socket.AF_INET6: "=xB2xHH16s16s4xQ12xII",
}
_MESSAGE_BYTES = 72
# This takes bytes_acked, bytes_received, data_segs_in and data_segs_out from struct tcp_info.
_INFO = struct.Struct("=120xQQ16xII")
_CGROUP = struct.Struct("=Q")
_V4_IN_V6 = bytes(10) + b"\xff\xff"


def _shape(message: bytes) -> tuple[struct.Struct, int, int]:
    """Its fixed part, and where tcp_info and the cgroup ID start; 0 for one that is absent."""
    info = cgroup = 0
    for kind, start, end in netlink.spans(message, _MESSAGE_BYTES):
        if kind == TCP_INFO and end - start >= _INFO.size:
            info = start
        elif kind == CGROUP_ID and end - start >= _CGROUP.size:
            cgroup = start
    return struct.Struct(_MESSAGES.get(message[0], _MESSAGES[socket.AF_INET6])), info, cgroup


def parse_sockets(replies: Iterable[bytes]) -> list[Socket]:
    sockets = []
    # Replies of one length and family hold the same attributes, so each shape is searched once.
    shapes: dict[tuple[int, int], tuple[struct.Struct, int, int]] = {}
    for reply in replies:
        if len(reply) < _MESSAGE_BYTES:
            continue
        key = len(reply), reply[0]
        fixed, info, cgroup = shapes.get(key) or shapes.setdefault(key, _shape(reply))
        state, local_port, remote_port, local, remote, cookie, uid, inode = fixed.unpack_from(reply)
        if len(remote) > 4 and remote.startswith(_V4_IN_V6):
            local, remote = local[12:], remote[12:]
        sent, received, segments_in, segments_out = _INFO.unpack_from(reply, info) if info else (0, 0, 0, 0)
        sockets.append(
            Socket(
                cookie,
                inode,
                uid,
                _CGROUP.unpack_from(reply, cgroup)[0] if cgroup else 0,
                state == LISTEN,
                local,
                ntohs(local_port),
                remote,
                ntohs(remote_port),
                sent,
                received,
                segments_in + segments_out,
            )
        )
    return sockets


def dump_sockets(diagnostics: Netlink) -> list[Socket]:
    # A walk of the kernel's table takes milliseconds, however empty it is. This request gives IPv4 and IPv6 in one.
    request = struct.pack("=3xB48xI4x", 1 << (TCP_INFO - 1), WANTED_STATES)
    return parse_sockets(diagnostics.dump(TCPDIAG_GETSOCK, request))


class CloseEvents:
    """The last counts of each socket that closes. While this exists, every close costs the kernel a little."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, EVENT_BUFFER_BYTES)
        connection.setblocking(False)
        connection.bind((0, CLOSE_GROUPS))

    def __del__(self) -> None:
        self._socket.close()

    def drain(self) -> tuple[list[Socket], bool]:
        """The sockets closed since the last call, and whether the kernel dropped some."""
        replies: list[bytes] = []
        overflowed = False
        for _ in range(MOST_EVENTS):
            try:
                replies += (message[-1] for message in netlink.messages(self._socket.recv(4096)))
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                overflowed = True
        return parse_sockets(replies), overflowed
