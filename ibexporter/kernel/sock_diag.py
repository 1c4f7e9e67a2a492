"""TCP bytes and segments per socket, from sock_diag dumps and close events."""

import errno
import socket
import struct
from collections.abc import Iterable

from ibexporter.kernel import netlink
from ibexporter.kernel.netlink import Netlink
from ibexporter.model.networking import Socket

BY_FAMILY = 20
TCP_INFO, CGROUP_ID = 2, 21
SYN_RECV, TIME_WAIT, LISTEN, NEW_SYN_RECV = 3, 6, 10, 12
WANTED_STATES = 0xFFF & ~(1 << SYN_RECV | 1 << TIME_WAIT | 1 << NEW_SYN_RECV)
CLOSE_GROUPS = 0b101  # TCP over IPv4 and IPv6
EVENT_BUFFER = 8 << 20  # the kernel caps this at net.core.rmem_max
MOST_EVENTS = 20_000

# struct inet_diag_msg: family, state, ports, addresses, cookie, uid, inode.
_MESSAGE = struct.Struct("=BB2xHH16s16s4xQ12xII")
# From struct tcp_info: bytes_acked, bytes_received, data_segs_in, data_segs_out.
_INFO = struct.Struct("=120xQQ16xII")
_CGROUP = struct.Struct("=Q")
_V4_IN_V6 = bytes(10) + b"\xff\xff"


def _offsets(message: bytes) -> tuple[int, int]:
    """Where tcp_info and the cgroup ID start; 0 for one that is absent."""
    info = cgroup = 0
    for kind, start, end in netlink.spans(message, _MESSAGE.size):
        if kind == TCP_INFO and end - start >= _INFO.size:
            info = start
        elif kind == CGROUP_ID and end - start >= _CGROUP.size:
            cgroup = start
    return info, cgroup


def parse_sockets(replies: Iterable[bytes]) -> list[Socket]:
    sockets = []
    # Replies of one length and family hold the same attributes, so each shape is searched once.
    shapes: dict[tuple[int, int], tuple[int, int]] = {}
    for reply in replies:
        if len(reply) < _MESSAGE.size:
            continue
        family, state, local_port, remote_port, local, remote, cookie, uid, inode = _MESSAGE.unpack_from(
            reply
        )
        shape = (len(reply), family)
        info, cgroup = shapes.get(shape) or shapes.setdefault(shape, _offsets(reply))
        if family == socket.AF_INET:
            local, remote = local[:4], remote[:4]
        elif remote.startswith(_V4_IN_V6):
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
                socket.ntohs(local_port),
                remote,
                socket.ntohs(remote_port),
                sent,
                received,
                segments_in + segments_out,
            )
        )
    return sockets


def dump_sockets(diagnostics: Netlink) -> list[Socket]:
    def dump(family: int) -> list[bytes]:
        request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (TCP_INFO - 1), WANTED_STATES)
        return diagnostics.dump(BY_FAMILY, request)

    return parse_sockets(dump(socket.AF_INET) + dump(socket.AF_INET6))


class CloseEvents:
    """The last counts of each socket that closes. While this exists, every close costs the kernel a little."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, EVENT_BUFFER)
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
