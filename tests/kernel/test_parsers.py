"""The rarer branches of the kernel's parsers, from made-up bytes and files."""

import ipaddress
import os
import socket
import struct
from types import SimpleNamespace

import pytest

from ibexporter.kernel import activity, mad, netlink, network, procfs, sock_diag, stack_files, umad
from ibexporter.model.networking import Address
from ibexporter.model.workload import TICKS_PER_SECOND
from tests.kernel.test_netlink import message, socket_reply
from tests.support.queue_pairs import attribute

USER = procfs.Status(pid=1, name="rank", parent=0, uid=1000, groups=frozenset([50]))


def write_process_file(root, name, text):
    (root / "7").mkdir(exist_ok=True)
    (root / "7" / name).write_text(text)


@pytest.mark.parametrize("payloads", [(b"a", b"bcdef"), (bytes(4), bytes(24))], ids=["padded", "multiple"])
def test_messages_of_different_lengths_in_one_datagram_stay_apart(payloads):
    datagram = b"".join(message(20, payload) for payload in payloads)
    assert tuple(payload for *_, payload in netlink.messages(datagram)) == payloads


def test_an_ipoib_address_is_the_local_one_and_not_its_peers():
    link = struct.pack("=2xHi8x", 32, 4) + attribute(3, b"ib0\0")
    local, peer = bytes([192, 0, 2, 1]), bytes([198, 51, 100, 1])
    address = struct.pack("=xB2xi", 24, 4) + attribute(1, peer) + attribute(2, local)
    expected = Address("ib0", True, ipaddress.ip_network("192.0.2.0/24"))
    assert network.parse_addresses([link], [address]) == {local: expected}


def test_a_socket_whose_tcp_info_is_too_short_counts_nothing():
    reply = socket_reply(socket.AF_INET, bytes([192, 0, 2, 2]), 5)[:72] + attribute(2, b"\1" * 104)
    assert [(found.sent, found.received) for found in sock_diag.parse_sockets([reply])] == [(0, 0)]


@pytest.mark.parametrize(("code", "mtu"), [(0, 0), (1, 256), (5, 4096), (6, 0)])
def test_only_a_defined_code_gives_an_mtu(code, mtu):
    info = bytearray(64)
    info[36] = code << 4
    assert mad.parse_port_info(bytes(info)).mtu == mtu


@pytest.mark.parametrize(
    ("status", "attribute_id", "is_taken"),
    [(0x8000, 0x15, True), (0x800C, 0x15, False), (0x8000, 0x16, False)],
)
def test_a_reply_counts_only_without_an_error_and_for_the_attribute_asked(status, attribute_id, is_taken):
    request = umad.build_request(umad.DIRECTED_SUBNET, 0x15, 0, 1, 1)
    header = struct.pack(">BBBBHHQH", 1, 0x81, 1, 0x81, status, 0, 1, attribute_id)
    data = b"\7" * 192
    assert umad.reply_data(request, header.ljust(64, b"\0") + data) == (data if is_taken else b"")


@pytest.mark.parametrize(
    ("uid", "gid", "mode", "may_read"),
    [
        (1000, 0, 0o400, True),
        (1000, 50, 0o044, False),
        (0, 50, 0o040, True),
        (0, 50, 0o404, False),
        (0, 0, 0o440, False),
    ],
)
def test_only_the_first_class_of_permissions_that_fits_the_user_counts(uid, gid, mode, may_read):
    file = SimpleNamespace(st_uid=uid, st_gid=gid, st_mode=mode)
    assert stack_files.may(USER, file, os.R_OK) == may_read


@pytest.mark.parametrize("path", ["/etc/../ucx.conf", "/../../ucx.conf"])
def test_a_path_goes_up_but_never_above_the_root(tmp_path, path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "ucx.conf").touch()
    owner = procfs.Status(pid=1, name="rank", parent=0, uid=os.getuid(), groups=frozenset())
    descriptor = stack_files.on_behalf_of(owner, str(tmp_path))(path)
    try:
        assert os.path.samestat(os.fstat(descriptor), (tmp_path / "ucx.conf").stat())
    finally:
        os.close(descriptor)


def test_cpu_time_is_user_and_system_time_whatever_the_name(tmp_path):
    write_process_file(tmp_path, "stat", "7 (a) R (b) S " + "0 " * 10 + "300 200 " + "0 " * 6 + "42")
    (found,) = activity.read_activities(str(tmp_path), [7, 8])
    assert (found.state, found.started, found.cpu_seconds) == ("S", 42, 500 / TICKS_PER_SECOND)


def test_a_cgroup_seen_from_a_container_loses_its_leading_dots(tmp_path):
    write_process_file(tmp_path, "cgroup", "0::/../../system.slice/a:b\n")
    assert procfs.read_cgroups(str(tmp_path), 7) == ["/system.slice/a:b"]


def test_a_new_process_is_read_once_more_in_case_it_had_yet_to_exec(tmp_path):
    table, names = procfs.ProcessTable(str(tmp_path)), []
    for name in ("bash", "mpirun", "renamed"):
        write_process_file(tmp_path, "status", f"Name:\t{name}\nUid:\t1000\n")
        table.refresh()
        names.append(table.processes[7].name)
    assert names == ["bash", "mpirun", "mpirun"]
