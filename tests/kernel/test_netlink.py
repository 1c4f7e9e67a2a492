"""The netlink codec and its three users, from byte layouts. The lab and the test bed use the real kernel."""

import errno
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter.kernel import netlink, network, rdma_netlink, sock_diag
from ibexporter.model.usage import QueuePair
from tests.support.queue_pairs import attribute, listing


def message(kind, payload=b"", flags=0, sequence=1):
    return (
        struct.pack("=IHHII", 16 + len(payload), kind, flags, sequence, 0)
        + payload
        + bytes(-len(payload) % 4)
    )


class Kernel:
    """Answers each request with the next list of datagrams."""

    def __init__(self, *answers):
        self._answers, self._queue = list(answers), []

    def send(self, request):
        self._queue += self._answers.pop(0)

    def recv(self, size):
        if not self._queue:
            raise BlockingIOError
        if isinstance(item := self._queue.pop(0), Exception):
            raise item
        return item

    def close(self, *_):
        pass

    setsockopt = setblocking = close

    def bind(self, address):
        self.send(b"")


@given(st.dictionaries(st.integers(0, 0x3FFF), st.binary(max_size=40)), st.sampled_from([0, 0x8000]))
def test_attributes_round_trip(fields, nested):
    assert (
        netlink.attributes(b"".join(attribute(kind | nested, value) for kind, value in fields.items()))
        == fields
    )


@given(st.binary(max_size=400))
def test_no_bytes_crash_a_parser(data):
    assert sum(len(payload) for *_, payload in netlink.messages(data)) <= len(data)
    assert len(rdma_netlink.parse_queue_pairs([attribute(rdma_netlink.QP_TABLE, data)])) <= len(data) / 4
    assert len(rdma_netlink.parse_statistics(attribute(rdma_netlink.STAT_TABLE, data))) <= len(data) / 4
    assert len(sock_diag.parse_sockets([data])) == (len(data) >= 72)


@pytest.mark.parametrize(
    "address", [b"", bytes([0, 33]) + bytes(6) + attribute(1, bytes(4))], ids=["empty", "long prefix"]
)
def test_a_malformed_address_is_skipped(address):
    assert network.parse_addresses([b"", bytes(16)], [address]) == {}


def test_an_interrupted_dump_is_repeated():
    interrupted = [message(20, b"half", flags=netlink.DUMP_INTERRUPTED), message(netlink.DONE, bytes(4))]
    whole = [message(20, b"all!", sequence=2) + message(netlink.DONE, bytes(4), sequence=2)]
    assert netlink.Netlink(Kernel(interrupted, whole)).dump(20) == [b"all!"]


def test_a_dump_that_is_always_interrupted_is_an_error():
    answers = [[message(netlink.DONE, bytes(4), netlink.DUMP_INTERRUPTED, n)] for n in (1, 2, 3)]
    with pytest.raises(InterruptedError):
        netlink.Netlink(Kernel(*answers)).dump(20)


def test_what_a_failed_request_left_behind_is_not_the_next_ones_answer():
    failed = [OSError(errno.ENOBUFS, "overflow"), message(20, b"old!")]
    link = netlink.Netlink(Kernel(failed, [message(20, b"new!", sequence=2)]))
    with pytest.raises(OSError, match="overflow"):
        link.dump(20)
    assert link.ask(20, b"") == b"new!"


def test_an_error_at_the_end_of_a_dump_is_raised():
    with pytest.raises(PermissionError):
        netlink.Netlink(
            Kernel([message(20, b"some"), message(netlink.DONE, struct.pack("=i", -errno.EPERM))])
        ).dump(20)


def socket_reply(family, remote, sent):
    head = (
        struct.pack("=BBxx", family, 1) + struct.pack(">HH", 1000, 2000) + bytes(16) + remote.ljust(16, b"\0")
    )
    info = bytes(120) + struct.pack("=QQ16xII", sent, 7, 2, 3) + bytes(80)
    return (
        head
        + struct.pack("=IQ12xII", 0, 99, 1000, 555)
        + attribute(21, struct.pack("=Q", 42))
        + attribute(2, info)
    )


def test_a_socket_and_its_mapped_address():
    (parsed,) = sock_diag.parse_sockets(
        [socket_reply(socket.AF_INET6, bytes(10) + b"\xff\xff\xc0\x00\x02\x02", 2**40)]
    )
    assert parsed == sock_diag.Socket(
        99, 555, 1000, 42, False, bytes(4), 1000, b"\xc0\x00\x02\x02", 2000, 2**40, 7, 5
    )


def test_an_overflow_of_close_events_is_reported_and_the_rest_are_kept():
    event = message(20, socket_reply(socket.AF_INET, b"\xc0\x00\x02\x02", 5))
    events = sock_diag.CloseEvents(Kernel([OSError(errno.ENOBUFS, ""), event]))
    closed, overflowed = events.drain()
    assert ([entry.sent for entry in closed], overflowed) == ([5], True)
    assert events.drain() == ([], False)


def test_queue_pairs_leave_out_management():
    replies = listing([1], qp_type=1) + listing([4242])
    assert rdma_netlink.parse_queue_pairs(replies) == [QueuePair(17, 1, 4242, "", 9, True, 3, 6, 5)]


def test_one_queue_pair_and_the_kernels_connections(monkeypatch):
    def numbers(**fields):
        return b"".join(attribute(getattr(rdma_netlink, k), struct.pack("=I", v)) for k, v in fields.items())

    module = attribute(rdma_netlink.KERNEL_NAME, b"ko2iblnd\0")
    listener, users, connected = module, numbers(QPN=8, PID=5), numbers(QPN=7, PORT_INDEX=1) + module
    table = attribute(30, b"".join(attribute(31, row) for row in (listener, users, connected)))
    kernel = Kernel(
        [message(1, attribute(2, b"hca0\0")), message(netlink.DONE, bytes(4))],
        [message(1, table, sequence=2), message(netlink.DONE, bytes(4), sequence=2)],
        [message(1, numbers(QPN=7, PORT_INDEX=1, QP_TYPE=2, QP_STATE=3, SQ_PSN=9) + module, sequence=3)],
        [message(netlink.ERROR, struct.pack("=i", -errno.ENOENT), sequence=4)],
    )
    monkeypatch.setattr(netlink, "open_socket", lambda protocol: kernel)
    device = rdma_netlink.RdmaNetlink("hca0")
    assert device.kernel_connections() == [QueuePair(7, 1, kernel_owner="ko2iblnd")]
    assert device.queue_pair(1, 7) == QueuePair(7, 1, 0, "ko2iblnd", 0, True, 3, 9, 0)
    with pytest.raises(FileNotFoundError):
        device.queue_pair(1, 7)
