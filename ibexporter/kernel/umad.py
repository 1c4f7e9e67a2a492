"""Sends Get requests to the local port through libibumad. There is no way to send a Set from here."""

import ctypes
import os
import struct

from ibexporter.kernel.files import list_directory, read_number, read_text

# The size, methods, classes and keys are those of the InfiniBand specification.
MAD_BYTES = 256
GET = 0x01
GET_REPLY = 0x81
PERFORMANCE = 0x04
MELLANOX = 0x0A
DIRECTED_SUBNET = 0x81
PERMISSIVE_LID = 0xFFFF
MANAGEMENT_QKEY = 0x80010000
# A longer wait would suit a busy adapter, but a port that never answers would hold up each reading longer.
TIMEOUT_MS = 500

# The header is the base version, class, class version, method, status, hops, transaction, attribute, modifier.
_HEADER = struct.Struct(">BBBBHHQH2xI")
_DATA_OFFSET = {PERFORMANCE: 64, MELLANOX: 32, DIRECTED_SUBNET: 64}


def build_request(mad_class: int, attribute: int, modifier: int, port: int, transaction: int) -> bytes:
    mad = bytearray(MAD_BYTES)
    _HEADER.pack_into(mad, 0, 1, mad_class, 1, GET, 0, 0, transaction, attribute, modifier)
    if mad_class == DIRECTED_SUBNET:
        # With no hops, the port answers for itself, even before it has a LID.
        struct.pack_into(">HH", mad, 32, PERMISSIVE_LID, PERMISSIVE_LID)
    else:
        mad[_DATA_OFFSET[mad_class] + 1] = port
    return bytes(mad)


def transaction_of(mad: bytes) -> int:
    """Returns the lower half of the transaction's ID, because the kernel overwrites the upper half."""
    return int.from_bytes(mad[12:16])


def reply_data(request: bytes, reply: bytes) -> bytes:
    """The attribute in a reply, which is empty if the port refused the request."""
    if len(reply) < MAD_BYTES:
        return b""
    _, mad_class, _, method, status, _, _, attribute, _ = _HEADER.unpack_from(reply)
    _, asked_class, _, _, _, _, _, asked_attribute, _ = _HEADER.unpack_from(request)
    # In a directed-route reply the top bit of the status is the direction.
    if (mad_class, attribute, method) != (asked_class, asked_attribute, GET_REPLY) or status & 0x7FFF:
        return b""
    return reply[_DATA_OFFSET[mad_class] :]


def has_device(sysfs: str, device: str, port: int) -> bool:
    """False until ib_umad is loaded. libibumad never looks again once it has found the module missing."""
    directory = f"{sysfs}/class/infiniband_mad"
    return any(
        read_text(f"{directory}/{name}/ibdev") == device and read_number(f"{directory}/{name}/port") == port
        for name in list_directory(directory)
        if name.startswith("umad")
    )


class Umad:
    def __init__(self, device: str, port: int) -> None:
        self._library = ctypes.CDLL("libibumad.so.3")
        self._library.umad_init()
        self._handle = self._library.umad_open_port(os.fsencode(device), port)
        if self._handle < 0:
            raise OSError(-self._handle, os.strerror(-self._handle))
        self._port = port
        self._agents: dict[int, int] = {}
        self._transaction = 0

    def close(self) -> None:
        self._library.umad_close_port(self._handle)

    def get(self, mad_class: int, attribute: int, modifier: int, lid: int, pkey_index: int) -> bytes | None:
        """An attribute's bytes: empty if it is refused, and None if the request was sent and got no answer."""
        library = self._library
        if mad_class not in self._agents:
            self._agents[mad_class] = library.umad_register(self._handle, mad_class, 1, 0, None)
        if self._agents[mad_class] < 0:
            return b""
        self._transaction = self._transaction % 0xFFFFFFFF + 1
        request = build_request(mad_class, attribute, modifier, self._port, self._transaction)
        header = library.umad_size()
        buffer = ctypes.create_string_buffer(bytes(header) + request)
        if mad_class == DIRECTED_SUBNET:
            library.umad_set_addr(buffer, PERMISSIVE_LID, 0, 0, 0)
        else:
            library.umad_set_addr(buffer, lid, 1, 0, ctypes.c_uint32(MANAGEMENT_QKEY))
            library.umad_set_pkey(buffer, pkey_index)
        if library.umad_send(self._handle, self._agents[mad_class], buffer, MAD_BYTES, TIMEOUT_MS, 0) < 0:
            return b""
        while (
            library.umad_recv(self._handle, buffer, ctypes.byref(ctypes.c_int(MAD_BYTES)), 2 * TIMEOUT_MS)
            >= 0
        ):
            reply = buffer.raw[header : header + MAD_BYTES]
            if transaction_of(reply) == self._transaction:
                return None if library.umad_status(buffer) else reply_data(request, reply)
        return None
