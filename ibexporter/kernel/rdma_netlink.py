"""Asks RDMA netlink for a port's statistics, and for who has which queue pairs and protection domains.

None of the requests needs a privilege.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping

from ibexporter.kernel import netlink
from ibexporter.kernel.files import decode
from ibexporter.kernel.netlink import Netlink, attributes, u32_attribute
from ibexporter.model.records import Record
from ibexporter.model.usage import QueuePair, Resources

# The numbers of commands and attributes are from include/uapi/rdma/rdma_netlink.h.
# A command's upper bits name its client, which is RDMA_NL_NLDEV.
_NLDEV = 5 << 10
GET = _NLDEV + 1
PORT_GET = _NLDEV + 5
RES_GET = _NLDEV + 9
RES_QP_GET = _NLDEV + 10
RES_CM_ID_GET = _NLDEV + 11
RES_PD_GET = _NLDEV + 14
STAT_GET = _NLDEV + 17
RES_CTX_GET = _NLDEV + 22

DEV_INDEX = 1
DEV_NAME = 2
PORT_INDEX = 3
NETDEV_NAME = 51
PARENT_NAME = 100
SUMMARY = 15
SUMMARY_NAME = 17
SUMMARY_COUNT = 18
QP_TABLE = 19
QPN = 21
RQ_PSN = 23
SQ_PSN = 24
QP_TYPE = 26
QP_STATE = 27
PID = 28
KERNEL_NAME = 29
CM_ID_TABLE = 30
PD_TABLE = 46
PDN = 60
CTXN = 64
CTX_TABLE = 86
STAT_TABLE = 80
STAT_NAME = 82
STAT_VALUE = 83

MANAGEMENT_TYPES = (0, 1)  # These are SMI and GSI.
CONNECTED_TYPES = (2, 3)  # These are RC and UC.


def _number(fields: dict[int, bytes], kind: int) -> int:
    return int.from_bytes(fields.get(kind, b""), sys.byteorder)


def _text(fields: dict[int, bytes], kind: int) -> str:
    return decode(fields.get(kind, b"").rstrip(b"\0"))


def _entries(replies: Iterable[bytes], table: int) -> Iterator[dict[int, bytes]]:
    for reply in replies:
        rows = attributes(reply).get(table, b"")
        for _, start, end in netlink.spans(rows):
            yield attributes(rows[start:end])


def parse_statistics(reply: bytes) -> dict[str, int]:
    rows = _entries([reply], STAT_TABLE)
    return {_text(row, STAT_NAME): _number(row, STAT_VALUE) for row in rows if STAT_VALUE in row}


def parse_resources(reply: bytes) -> Resources:
    counts = {_text(row, SUMMARY_NAME): _number(row, SUMMARY_COUNT) for row in _entries([reply], SUMMARY)}
    return Resources(counts.get("qp", 0), counts.get("pd", 0), counts.get("ctx", 0))


def _queue_pair(row: dict[int, bytes]) -> QueuePair:
    number, port, creator, domain, kind, state, sent, received = [
        int.from_bytes(row.get(field, b""), sys.byteorder)
        for field in (QPN, PORT_INDEX, PID, PDN, QP_TYPE, QP_STATE, SQ_PSN, RQ_PSN)
    ]
    owner = _text(row, KERNEL_NAME)
    return QueuePair(number, port, creator, owner, domain, kind in CONNECTED_TYPES, state, sent, received)


def parse_queue_pairs(replies: Iterable[bytes]) -> list[QueuePair]:
    rows = _entries(replies, QP_TABLE)
    return [_queue_pair(row) for row in rows if _number(row, QP_TYPE) not in MANAGEMENT_TYPES]


class Creators(Record, frozen=True):
    """Who made a device's contexts and protection domains. Each is a thread's ID, or 0 if that has ended."""

    contexts: Collection[int]
    domains: Mapping[int, int]  # The keys are the domains' numbers. The kernel's own are left out.
    modules: Collection[str]  # These kernel modules have a protection domain.


class RdmaNetlink:
    """Requests about one device. Each device has its own socket, so a stuck one holds up no other."""

    def __init__(self, name: str) -> None:
        self._netlink = Netlink(netlink.open_socket(netlink.RDMA))
        devices = {_text(fields, DEV_NAME): fields for fields in map(attributes, self._netlink.dump(GET))}
        if name not in devices:
            raise FileNotFoundError(f"RDMA netlink does not list {name}")
        self.has_parent = PARENT_NAME in devices[name]
        self._device = u32_attribute(DEV_INDEX, _number(devices[name], DEV_INDEX))
        self._summary = (b"", Resources(0, 0, 0))

    def statistics(self, port: int) -> dict[str, int]:
        return parse_statistics(self._netlink.ask(STAT_GET, self._device + u32_attribute(PORT_INDEX, port)))

    def interfaces(self) -> dict[int, str]:
        """Returns each port's interface, at the cost of one query for each port."""
        ports = map(attributes, self._netlink.dump(PORT_GET, self._device))
        return {_number(port, PORT_INDEX): _text(port, NETDEV_NAME) for port in ports if NETDEV_NAME in port}

    def resources(self) -> Resources:
        reply = self._netlink.ask(RES_GET, self._device)
        if reply != self._summary[0]:
            self._summary = (reply, parse_resources(reply))
        return self._summary[1]

    def queue_pairs(self) -> list[QueuePair]:
        """Returns all of the device's queue pairs, at the cost of one firmware command for each."""
        return parse_queue_pairs(self._netlink.dump(RES_QP_GET, self._device))

    def queue_pair(self, port: int, number: int) -> QueuePair:
        """Raises FileNotFoundError if it has gone."""
        request = self._device + u32_attribute(PORT_INDEX, port) + u32_attribute(QPN, number)
        return _queue_pair(attributes(self._netlink.ask(RES_QP_GET, request)))

    def kernel_connections(self) -> list[QueuePair]:
        """The queue pairs that modules have made through rdma_cm, without their state, at no firmware command."""
        return [
            QueuePair(_number(row, QPN), _number(row, PORT_INDEX), kernel_owner=_text(row, KERNEL_NAME))
            for row in _entries(self._netlink.dump(RES_CM_ID_GET, self._device), CM_ID_TABLE)
            if KERNEL_NAME in row and QPN in row
        ]

    def creators(self) -> Creators:
        try:
            replies = self._netlink.dump(RES_CTX_GET, self._device)
        except OSError:  # Linux lists contexts only from 5.13.
            replies = []
        contexts = {_number(row, CTXN): _number(row, PID) for row in _entries(replies, CTX_TABLE)}
        rows = list(_entries(self._netlink.dump(RES_PD_GET, self._device), PD_TABLE))
        domains = {
            _number(row, PDN): _number(row, PID) or contexts.get(_number(row, CTXN), 0)
            for row in rows
            if KERNEL_NAME not in row
        }
        return Creators(set(contexts.values()), domains, {_text(row, KERNEL_NAME) for row in rows} - {""})
