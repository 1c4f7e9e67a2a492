"""Fuzzes the parsers with atheris, which CI does not run: python -m tests.fuzz TARGET -max_total_time=60"""

import sys

import atheris

with atheris.instrument_imports(include=["ibexporter"]):
    from ibexporter.cli.checks import ANY_LIBRARY, ANY_STACK
    from ibexporter.diagnoses import causes, requests
    from ibexporter.diagnoses.facts import JobFacts
    from ibexporter.kernel import allowlist, mad, netlink, network, processes, rdma_netlink, sock_diag, umad
    from ibexporter.model import profile
    from ibexporter.model.hardware import Device, Link, PortId, PortInfo, Tables
    from ibexporter.model.hostlist import HostList
    from ibexporter.model.snapshot import PortState
    from ibexporter.schedulers import SCHEDULERS

TABLES = Tables((0xFFFF, 0x0002, 0), tuple(range(16)))
PORT = PortState(PortId("mlx5_0", "1"), Device("mlx5_0", "mlx5"), PortInfo("InfiniBand"), Link(4), TABLES)
VARIABLES = sorted(allowlist.VARIABLES)


def fuzz_netlink(data):
    replies = [data, *(payload for *_, payload in netlink.messages(data))]
    sock_diag.parse_sockets(replies)
    rdma_netlink.parse_queue_pairs(replies)
    rdma_netlink.parse_statistics(data)
    rdma_netlink.parse_resources(data)
    network.parse_addresses(replies, replies)


def fuzz_mad(data):
    def get(mad_class, attribute, modifier):
        request = umad.build_request(mad_class, attribute, modifier, 1, 1)
        reply = request[:3] + b"\x81" + request[4:24] + (data[attribute % 7 :] * 232)[:232]
        return umad.reply_data(request, data) or umad.reply_data(request, reply)

    reader = mad.LaneReader("mlx5")
    for mad_class in reader.classes():
        reader.probe(get, mad_class)
    reader.read_tables(get)
    reader.read(get)


def fuzz_hostlist(data):
    name, _, text = data.decode(errors="replace").partition("|")
    hosts = HostList([text])
    assert name not in hosts or hosts.size


def fuzz_settings(data):
    items = (VARIABLES[item[0] % len(VARIABLES)] + b"=" + item[1:] for item in data.split(b"\0") if item)
    runtime = processes.Runtime(
        processes.parse_environment(b"\0".join(items)), processes.parse_maps([data]) + ANY_LIBRARY
    )
    case = JobFacts(ANY_STACK + profile.stacks_of(runtime), runtime, [PORT], holds_device=False)
    causes.explain(case)
    requests.check_requests(case)
    for scheduler in SCHEDULERS:
        scheduler.hints(runtime.environment)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], globals()[f"fuzz_{sys.argv[1]}"])
    atheris.Fuzz()
