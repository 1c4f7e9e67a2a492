"""Each finding on a simulated node, beside a healthy twin that must not raise it."""

import pytest
from msgspec.structs import replace

from ibexporter.demo.adapter import RETRIES
from ibexporter.demo.flows import FlowKind
from ibexporter.demo.simulation import PYTORCH, VERBS
from ibexporter.model.counters import HARDWARE, PACKETS, TRANSMIT_WAIT, Counter
from ibexporter.model.hardware import DOWN, Gid, GpuDirect, Pcie
from ibexporter.model.records import TX
from ibexporter.model.workload import Hints, Runtime
from tests.support.simulation import GB, KERNEL, MB, Node

ROCE_GIDS = (
    Gid(0, False, False, False),
    Gid(1, True, False, False),
    Gid(2, False, True, True),
    Gid(3, True, True, True),
)


def found(node, job="A"):
    return {finding.code: finding for finding in node.view(job).findings}


def ever(node, seconds, job="A"):
    return {code for _ in range(seconds) for code in found(node.run(1), job)}


def nccl(node, ranks=1, memlock=None, **settings):
    runtime = Runtime(settings, (*PYTORCH, *VERBS, "/lib/libcuda.so.1"), memlock=memlock)
    job = node.start_job("A", runtime, Hints(2, ("gpu[01-02]",)))
    (rank,) = job.reading.processes
    job.reading = replace(job.reading, processes=tuple(replace(rank, started=n) for n in range(ranks)))


def on_roce(node, gids=ROCE_GIDS):
    adapter = node.adapters[0]
    adapter.info = replace(adapter.info, link_layer="Ethernet", gids=gids, has_ip_gid=True)
    return node


def test_a_job_that_hangs_is_stalled_and_one_that_resumes_was_not():
    node = Node()
    node.flow("A", 10 * GB)
    assert not ever(node, 120)
    assert found(node.rest(110))["stalled"].inferred
    assert not found(node.run(15))
    assert not found(node.rest(400))  # it is now known to pause
    assert not node.view("A").past_findings


def test_a_job_that_is_killed_while_it_hangs_keeps_the_finding():
    node = Node()
    node.flow("A", 10 * GB)
    node.run(120).rest(200).end_job("A")
    assert [finding.code for finding, _ in node.run(5).view("A").past_findings] == ["stalled"]


def test_long_compute_phases_are_no_stall():
    node = Node()
    node.flow("A", 10 * GB, phases=(5, 150))
    assert not ever(node, 2000)


def test_a_phase_of_light_messages_is_no_stall():
    node = Node()
    flow = node.flow("A", 10 * GB)
    node.run(120)
    flow.sends = flow.receives = 4000
    assert not ever(node, 300)


def test_ranks_that_said_hello_before_they_were_seen_have_connected():
    node = Node()
    node.flow("A", 2000)
    job = node.jobs["A"]
    whole, (rank,) = job.reading, job.reading.processes
    job.reading = replace(whole, processes=(replace(rank, runtime=Runtime()),))
    node.run(5).rest(3)
    job.reading = whole
    assert not found(node.rest(400))


def test_a_checkpoint_is_no_stall():
    node = Node()
    flow, storage = node.flow("A", 10 * GB), node.flow(KERNEL, 0)
    node.run(120)
    flow.sends, flow.receives, storage.sends = 0, 0, 5 * GB
    assert not ever(node, 300)


def test_a_link_that_goes_down_explains_a_stall_at_once():
    node = Node(rails=2)
    node.flow("A", 10 * GB)
    node.run(20).adapters[1].link = replace(node.adapters[1].link, state=DOWN)
    assert not ever(node, 30)  # not its link
    node.adapters[0].link = node.adapters[1].link
    now = found(node.run(20))
    assert list(now) == ["stalled", "sick_link"]
    assert "hca0/1 went down" in now["stalled"].evidence
    assert (now["stalled"].actor, now["stalled"].inferred) == ("operator", False)


@pytest.mark.parametrize(
    ("gids", "options", "fits", "command"),
    [
        (ROCE_GIDS, {"NCCL_IB_GID_INDEX": "0"}, "RoCE v1", "export NCCL_IB_GID_INDEX=3"),
        (ROCE_GIDS, {"memlock": 65536}, "64 KiB", "ulimit -l unlimited"),
        (
            tuple(gid._replace(slot=gid.slot + 4) for gid in ROCE_GIDS),
            {},
            "empty",
            "export NCCL_IB_GID_INDEX=7",
        ),
    ],
    ids=["a GID", "memlock", "NVIDIA/nccl 1538"],
)
def test_ranks_that_cannot_connect(gids, options, fits, command):
    node = on_roce(Node(), gids)
    nccl(node, **options)
    node.flow("A", 0, pairs=4)
    finding = found(node.run(50))["never_connected"]
    for part in ("protection domain on hca0", "4 in RTS", fits):
        assert part in finding.evidence
    assert finding.commands == (command,)


def test_ranks_that_load_their_data_first_are_given_time_and_then_forgiven():
    node = Node()
    flow = node.flow("A", 0)
    assert not ever(node, 280)
    assert "never_connected" in found(node.run(40))
    flow.sends = flow.receives = GB
    assert not found(node.run(15))
    assert not node.view("A").past_findings


@pytest.mark.parametrize("twin", ["said hello", "light on TCP", "one node", "was running before"])
def test_quiet_ranks_that_have_no_trouble_connecting(twin):
    node = Node()
    job = node.job("A", "mpi" if twin == "light on TCP" else "verbs", nodes=1 if twin == "one node" else 2)
    if twin == "light on TCP":
        job.tcp_rate = 100
    else:
        node.flow("A", 2000 * (twin != "one node"))
    node.run(10)
    if twin == "was running before":
        node.restart()
    assert not found(node.rest(400))


@pytest.mark.parametrize(
    ("ranks", "rails", "rate", "is_found"),
    [
        (8, [0], 45 * GB, True),
        (1, [0], 45 * GB, False),
        (8, [0], 10 * GB, False),
        (8, range(6), 45 * GB, False),
    ],
    ids=["one of eight", "one GPU", "far from full", "two left for storage"],
)
def test_idle_rails(ranks, rails, rate, is_found):
    node = Node(rails=8)
    nccl(node, ranks, NCCL_IB_HCA=",".join(f"hca{rail}" for rail in rails))
    for rail in rails:
        node.flow("A", rate, rail=rail)
    assert ever(node, 60) == ({"idle_rails"} if is_found else set())
    if is_found:
        finding = found(node)["idle_rails"]
        assert ("NCCL_IB_HCA=hca0" in finding.evidence, finding.commands) == (True, ("unset NCCL_IB_HCA",))


@pytest.mark.parametrize(("second", "findings"), [("0000:10:00.1", {"shared_slot"}), ("0000:20:00.0", set())])
def test_two_rails_in_one_slot(second, findings):
    """As in openucx/ucx 9520."""
    node = Node(rails=2, gigabits=100, pcie=Pcie(8, 16))
    for adapter, address in zip(node.adapters, ("0000:10:00.0", second), strict=True):
        adapter.device = replace(adapter.device, pci_address=address)
    for rail in (0, 1):
        node.flow("A", 6.9 * GB, rail=rail)
    assert ever(node, 60) == findings


@pytest.mark.parametrize(
    ("support", "settings", "actor"),
    [
        (GpuDirect.NEITHER, {}, "operator"),
        (GpuDirect.PEER_MEMORY, {"NCCL_NET_GDR_LEVEL": "LOC"}, "user"),
        (GpuDirect.DMA_BUF, {"NCCL_DMABUF_ENABLE": "0"}, "user"),
        (GpuDirect.DMA_BUF, {}, None),
        (GpuDirect.PEER_MEMORY, {"NCCL_DMABUF_ENABLE": "0", "NCCL_NET_GDR_LEVEL": "PHB"}, None),
        (None, {}, None),
    ],
)
def test_gpudirect(support, settings, actor):
    node = Node(gpu_direct=support)
    nccl(node, **settings)
    node.flow("A", GB)
    assert {code: f.actor for code, f in found(node.run(15)).items()} == (
        {"gpudirect_off": actor} if actor else {}
    )


@pytest.mark.parametrize(
    ("index", "fault"), [("1", "link-local"), ("2", "RoCE v1"), ("7", "empty"), ("3", ""), ("-1", "")]
)
def test_a_gid_index(index, fault):
    node = on_roce(Node())
    nccl(node, NCCL_IB_GID_INDEX=index, UCX_IB_GID_INDEX="0")
    node.flow("A", GB)
    evidence = [finding.evidence for finding in found(node.run(15)).values()]
    assert evidence == [
        f"NCCL_IB_GID_INDEX={index} is {fault} on hca0/1. Index 3 is routable RoCE v2."
    ] * bool(fault)


@pytest.mark.parametrize(
    ("counter", "findings"),
    [("packet_seq_err", {"retransmitting"}), ("rnr_nak_retry_err", {"slow_receiver"})],
)
def test_a_light_job_sends_a_packet_in_a_hundred_again(counter, findings):
    node = Node()
    rising = Counter(HARDWARE[counter], counter)
    node.slow_counters = lambda adapter: {rising: int(adapter.carrier.total.packets[TX] / 100)}
    node.flow("A", 2 * MB)
    node.flow("B", 0)
    assert ever(node, 60) == findings
    assert not found(node, "B")


def test_a_few_losses_among_many_small_packets_are_no_finding():
    node, packets = Node(), Counter(PACKETS[TX], "port_xmit_packets")
    node.slow_counters = lambda adapter: {
        RETRIES: int(5 * node.now),
        packets: int(adapter.carrier.total.packets[TX]),
    }
    node.flow("A", 10 * MB, message=32)
    node.run(45)
    assert not ever(node, 60)


@pytest.mark.parametrize(("resent", "findings"), [(0.05, {"retransmitting"}), (0.0001, set())])
def test_retransmissions(resent, findings):
    node = Node()
    node.flow("A", 10 * GB, resent=resent)
    assert ever(node, 60) == findings


@pytest.mark.parametrize(("rate", "findings"), [(10 * GB, {"congested"}), (MB, set())])
def test_congestion_counts_for_the_job_that_sends(rate, findings):
    node = Node()
    node.slow_counters = lambda adapter: {TRANSMIT_WAIT: int(node.now * 1e9)}
    node.flow("A", rate)
    assert ever(node, 60) == findings


@pytest.mark.parametrize(
    ("neighbour", "rate", "words"),
    [("B", 42 * GB, "Job B takes"), (KERNEL, 42 * GB, ""), ("B", 20 * GB, "")],
)
def test_a_noisy_neighbour(neighbour, rate, words):
    node = Node()
    node.flow("A", 6 * GB, pairs=8)
    node.flow(neighbour, rate, pairs=16)
    evidence = [finding.evidence[: len(words)] for finding in found(node.run(90)).values()]
    assert evidence == [words] * bool(words)
    assert neighbour is KERNEL or not found(node, "B")


def test_a_ucx_job_hangs_while_lustre_pings_its_servers():
    node = Node()
    node.flow(KERNEL, 2000, pairs=400, message=400)
    flow = node.ucx("A", 10 * GB)
    node.run(120)
    flow.sends = flow.receives = 0
    assert "stalled" in found(node.run(150))


@pytest.mark.parametrize(("index", "is_found"), [("0", True), ("3", False)])
def test_beside_lustres_pings_something_must_fit(index, is_found):
    node = on_roce(Node())
    node.flow(KERNEL, 2000, pairs=400, message=400)
    node.job("A", "ucx", UCX_IB_GID_INDEX=index)
    node.flow("A", kind=FlowKind.HIDDEN)
    assert ("never_connected" in ever(node, 400)) == is_found


def test_ranks_whose_packets_all_get_lost():
    """As in NVIDIA/nccl 1957."""
    node = Node(mtu=1024)
    node.slow_counters = lambda adapter: {RETRIES: int(node.now)}
    nccl(node)
    node.flow("A", 0)
    assert "MTU of 1024" in found(node.run(50))["never_connected"].evidence


def test_queue_pairs_that_never_get_ready():
    node = Node()
    node.flow("A", 0, pairs=2)
    adapter = node.adapters[0]
    listing = adapter.queue_pairs
    adapter.queue_pairs = lambda: [replace(pair, state=1) for pair in listing()]
    assert "2 in INIT" in found(node.run(50))["never_connected"].evidence


@pytest.mark.parametrize("memlock", [None, 65536])
@pytest.mark.parametrize("has_storage", [False, True])
def test_a_job_that_uses_nvlink_alone(memlock, has_storage):
    node = Node(rails=2, gpu_direct=GpuDirect.NEITHER)
    if has_storage:
        node.flow(KERNEL, 2000, pairs=400, message=400)
    nccl(node, memlock=memlock)
    node.flow("A", 0, pairs=0)
    assert not ever(node, 400)


def test_storages_pings_do_not_make_a_link_the_jobs():
    node = Node()
    node.flow(KERNEL, 2000, pairs=400, message=400)
    nccl(node)
    node.flow("A", 0, pairs=0)
    node.run(320).adapters[0].link = replace(node.adapters[0].link, state=DOWN)
    assert not ever(node, 30)


def test_a_port_that_the_job_has_not_opened_does_not_explain_its_silence():
    node = Node(rails=2)
    node.flow("B", GB, rail=1)
    node.run(5).flow("A", 0)
    node.adapters[1].link = replace(node.adapters[1].link, state=DOWN)
    assert not ever(node, 200)


def test_a_rail_that_another_job_uses_now_and_then_is_not_idle():
    node = Node(rails=2)
    nccl(node, 8)
    node.flow("A", 45 * GB)
    node.flow("B", MB, rail=1)
    assert not ever(node, 60)


def test_a_job_that_only_receives_is_not_held_back_by_congestion():
    node = Node()
    node.slow_counters = lambda adapter: {TRANSMIT_WAIT: int(node.now * 1e9)}
    node.flow("A", 0, 10 * GB)
    assert not ever(node, 60)


@pytest.mark.parametrize("repaired_after", [2, 60], ids=["before its first TCP", "later"])
def test_a_fallback_keeps_its_cause_once_the_link_is_repaired(repaired_after):
    node = Node()
    adapter = node.adapters[0]
    up = adapter.link
    adapter.link = replace(up, state=DOWN)
    job = node.run(5).job("A", "ucx")
    node.run(2)
    job.tcp_rate = 100 * MB
    node.run(repaired_after - 2)
    adapter.link = up
    view = node.run(60).view("A")
    assert (view.state.verdict.value, view.life.causes[0].code) == ("tcp_fallback", "no_active_port")


def test_a_link_that_fails_later_is_not_the_cause_of_a_fallback():
    node = Node()
    node.job("A", "ucx", UCX_TLS="tcp").tcp_rate = 100 * MB
    before = node.run(60).view("A").life.causes
    node.adapters[0].link = replace(node.adapters[0].link, state=DOWN)
    assert before
    assert node.run(60).view("A").life.causes == before


def test_a_gid_index_is_not_judged_in_a_network_namespace_of_the_jobs_own():
    node = on_roce(Node())
    nccl(node, NCCL_IB_GID_INDEX="7")
    job = node.jobs["A"]
    (rank,) = job.reading.processes
    job.reading = replace(job.reading, processes=(replace(rank, network=rank.network + 1),))
    observe = node.observe

    def observe_both(seconds):
        seen = observe(seconds)
        return replace(seen, networks={**seen.networks, rank.network + 1: seen.networks[rank.network]})

    node.observe = observe_both
    node.flow("A", GB)
    assert not ever(node, 30)
    assert node.verdict("A").value == "rdma"
