"""A recording names nobody, and still gives the same verdicts."""

import ipaddress
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ibexporter.config import Peers
from ibexporter.demo.flows import FlowKind
from ibexporter.demo.simulation import LOCAL, PEER, SUBNET, UCX, VERBS
from ibexporter.diagnoses import causes
from ibexporter.model import profile
from ibexporter.model.counters import Counter
from ibexporter.model.readings import Readings, SourceStatus
from ibexporter.model.records import Record
from ibexporter.model.workload import Hints, Pods, Runtime, SettingsFile
from ibexporter.recording.anonymiser import Anonymiser
from ibexporter.recording.codec import fields_of
from ibexporter.recording.file_format import Header
from ibexporter.recording.pseudonyms import Pseudonyms
from tests.analysis.test_causes import CASES, observe
from tests.support.recording import Recording, anonymous, outcomes, play, record_demo, text_of
from tests.support.simulation import GB, Node

TEXT_TYPES = (str, bytes, Counter, ipaddress.IPv4Network)


def types_in(kind):
    return {kind}.union(*map(types_in, get_args(kind)))


def text_fields(record):
    for field in fields_of(record):
        kinds = types_in(field.type)
        if kinds.intersection(TEXT_TYPES):
            yield record, field.attribute
        for kind in kinds:
            yield from text_fields(kind)


def test_every_field_that_can_hold_text_has_a_rule():
    """For a new field, decide in `Anonymiser._make_rules` whether it is kept or replaced."""
    rules = Anonymiser(Peers(), ()).rules
    ruled = {(record, field) for record in rules for field in rules[record]}
    assert {*text_fields(Header), *text_fields(Readings)} - ruled == set()
    assert all(field in [stored.attribute for stored in fields_of(record)] for record, field in ruled)


def test_text_with_no_rule_is_never_copied():
    class Later(Record, frozen=True):
        notes: dict[int, tuple[str, ...]]

    with pytest.raises(TypeError, match="no rule"):
        Anonymiser(Peers(), ()).copy(Later({1: ("secret",)}))


def test_nothing_that_was_planted_is_in_the_file():
    node = Node(guid="feed:0000:0000:0001", card_guid="feed:0000:0000:0002")
    (adapter,) = node.adapters
    adapter.device = replace(adapter.device, name="zorba_0")
    adapter.info = replace(adapter.info, guid="feed:0000:0000:0003", netdevs=("enxfeed00000004",))
    node.names = {LOCAL: "zorba-198-51-100-1.zorba.example", PEER: "zorba-198-51-100-2.zorba.example"}
    settings = {
        "UCX_NET_DEVICES": "zorba_1:1",
        "FI_PROVIDER_PATH": "/home/zorba/lib",
        "NCCL_SOCKET_IFNAME": "198.51.100.7,2001:db8::7,Zorba,☃",
        "SLURM_JOB_NAME": "zorba",
        "ZORBA": "1",
    }
    file = SettingsFile("/home/zorba/zorba.conf", "UCX_", settings={"UCX_TLS": ("rc,zorba", 3)})
    mapped = (*UCX, "/home/zorba/zorba-openmpi/lib/libnccl-net-zorba.so", "zorba")
    hints = Hints(2, ("zorba-198-51-100-[1-2]",), "zorba", "zorba", "zorba", "zorba_1")
    job = node.start_job(
        "zorba/train", Runtime(settings, mapped, ("zorba",), files=(file,)), hints, 987654, "zorba"
    )
    rank = replace(job.reading.processes[0], name="zorba.py", output="/zorba/out")
    launcher = replace(rank, pid=99, name="mpirun.zorba", sockets=(), runtime=None)
    job.reading = replace(
        job.reading,
        processes=(rank, launcher),
        steps={rank.pid: "zorba"},
        output="/zorba/out",
        pods=Pods(("zorba-0",)),
    )
    job.tcp_rate = GB
    node.flow("zorba/train")
    errors = [
        SourceStatus("device", "zorba_0", error=f"{words}: /zorba") for words in ("Permission denied", "odd")
    ]
    observe_node = node.observe
    node.observe = lambda seconds: replace(observe_node(seconds), sources=errors)
    recording = Recording(node, subnets=(str(SUBNET),), name_templates=("{node}.zorba.example",))
    node.run(25)
    original = recording.finish()

    copy = anonymous(original)
    planted = ["zorba", "feed:", "feed0", "198.51.100", "198-51", "2001:db8", ":987654,", "☃", "example"]
    assert [text for text in planted if text in text_of(original)] == planted
    assert [text for text in planted if text in text_of(copy).lower()] == []
    assert "Permission denied" in text_of(copy)
    assert outcomes(play(copy).snapshot) == outcomes(node.snapshot)
    assert outcomes(node.snapshot)[0][:2] == ("tcp_fallback", ["ucx_devices_unmatched"])


@pytest.mark.parametrize("index", [0, 3])
def test_the_demo_gives_the_same_verdicts_causes_findings_and_bytes(index):
    data, live = record_demo(30, index)
    assert outcomes(play(anonymous(data)).snapshot) == outcomes(live)


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_every_cause_stays_the_same(tree, processes, case):
    facts, copy = observe(tree, processes, *case[1:]), Anonymiser(Peers(), ()).copy
    ports = [
        replace(port, id=copy(port.id), device=copy(port.device), info=copy(port.info))
        for port in facts.ports
    ]
    runtime = copy(facts.runtime)
    facts = replace(facts, stacks=profile.stacks_of(runtime), runtime=runtime, ports=ports)
    assert [finding.code for finding in causes.explain(facts)] == [case[0]]


@pytest.mark.parametrize(
    ("own_name", "name", "host_list", "peers", "peer"),
    [
        ("gpu01-ib.a.example", "GPU02-ib.a.example", "gpu[01-02]", {}, "job"),
        ("gpu01", "gpu03", "gpu[01-02]", {}, "external"),
        ("", "nas", "gpu[01-02]", {}, "external"),
        ("igpu01", "igpu02", "gpu[01-02]", {"name_templates": ("i{node}",)}, "job"),
        ("igpu01", "igpu03", "gpu[01-02]", {"name_templates": ("i{node}",)}, "external"),
        ("gpu01", "nas", "gpu[01-02]", {"subnets": ("198.51.100.2/31",)}, "job"),
        ("gpu01", "nas", "gpu[01-02]", {"subnets": ("198.51.100.0/31",)}, "external"),
        ("", "", "", {}, "job"),
    ],
)
def test_peers_stay_peers_and_strangers_stay_strangers(own_name, name, host_list, peers, peer):
    node = Node()
    node.names = {}
    node.start_job("1", Runtime(mapped=UCX), Hints(2, (host_list,))).tcp_rate = GB
    recording = Recording(node, **peers)
    node.run(2).names = {LOCAL: own_name, PEER: name}
    node.run(8)
    (job,) = play(anonymous(recording.finish())).snapshot.jobs
    assert [(row.peer, row.bytes) for row in job.tcp] == [(peer, node.view("1").tcp[0].bytes)]


@given(st.ip_addresses(), st.integers(0, 2**32 - 1), st.integers(0, 32))
def test_an_address_is_in_a_subnet_only_if_it_was(address, change, host_bits):
    other = type(address)(int(address) ^ change)
    subnet = ipaddress.ip_network(f"{address}/{address.max_prefixlen - host_bits}", strict=False)
    new = Pseudonyms()
    assert (ipaddress.ip_address(new.address(other.packed)) in new.subnet(subnet)) == (other in subnet)


DIRECTORIES = st.sampled_from(
    [
        "Intel",
        "oneapi",
        "mpi",
        "lib",
        "a-impi-2021",
        "scimpi",
        "MVAPICH2",
        "mpich-openmpi",
        "intel-oneapi-mpi-1",
        "b",
    ]
)


@given(st.lists(DIRECTORIES, max_size=5))
def test_a_library_is_taken_for_the_same_mpi(directories):
    path = "/".join(["", *directories, "libmpi.so.12"])
    copy = Pseudonyms().mapped(path)
    assert profile.stacks_of(Runtime(mapped=(copy,))) == profile.stacks_of(Runtime(mapped=(path,)))


def test_a_setting_matches_the_same_devices():
    words = Pseudonyms().words
    assert words("^=mlx5_0:1:0:0,ibp3s0f1,rc_x,0x8001") == "^=mlx5_0:1:0:0,ibp3s0f1,rc_x,0x8001"
    assert words("fast12").startswith((words("fast"), words("fast1")))
    assert not words("slow12").startswith(words("fast"))


@pytest.mark.parametrize("kind", [FlowKind.HIDDEN, FlowKind.CONNECTED])
@pytest.mark.parametrize("has_netlink", [True, False])
def test_a_user_records_no_other_job_and_gets_none_of_its_bytes(kind, has_netlink):
    node = Node()
    node.ucx("1")
    mapped = UCX if kind is FlowKind.HIDDEN else VERBS
    other = node.start_job(
        "2", Runtime({"UCX_TLS": "zorba"}, mapped), Hints(2, name="zorba"), 987654, "zorba"
    )
    other.tcp_rate = GB
    node.flow("2", 10 * GB, kind=kind)
    if not has_netlink:
        observe_node = node.observe

        def without_usage(seconds):
            readings = observe_node(seconds)
            return replace(readings, devices=[replace(device, usage=None) for device in readings.devices])

        node.observe = without_usage
    recording = Recording(node, uid=1000)
    node.run(30)
    data = recording.finish()
    assert "zorba" not in text_of(data)
    assert ":987654," not in text_of(data)
    reports = play(anonymous(data)).reports
    assert list(reports) == ["1"]
    assert node.true("2") > 100 * GB
    assert sum(sum(row.bytes) for row in (*reports["1"].job.rdma, *reports["1"].job.tcp)) == 0
