"""Every byte once, and never a guess."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibexporter.kernel import mad
from tests.support.simulation import KERNEL, OUTSIDER, Simulation
from tests.support.tree import write

MIB = 1 << 20
LINE_RATE = 47_000  # messages of 1 MiB a second, on a 400 Gb/s port
JOB_BYTES, REST = "ib_job_rdma_transmitted_bytes_total", "ib_unattributed_transmitted_bytes_total"

jobs = st.integers(1, 4)
events = st.one_of(
    st.tuples(st.just("start"), jobs),
    st.tuples(st.just("end"), jobs),
    st.tuples(st.just("queue"), jobs | st.sampled_from([KERNEL, OUTSIDER]), st.booleans(), st.booleans()),
    st.tuples(st.just("close"), st.integers(0, 9)),
    st.tuples(
        st.just("move"),
        st.lists(st.sampled_from([0, 1, 300, LINE_RATE, 3 * LINE_RATE]), min_size=1, max_size=4),
        st.sampled_from([64, 4096, MIB]),
        st.sampled_from(["write", "read"]),
        st.booleans(),
    ),
    st.tuples(st.just("ipoib"), st.integers(1, 10**6)),
    st.tuples(st.just("reset")),
    st.tuples(st.just("wait"), st.sampled_from([1, 5, 20])),
)


def apply(port, kind, *details):
    if kind == "start":
        port.start(*details)
    elif kind == "end" and details[0] in port.jobs:
        port.end(*details)
    elif kind == "queue":
        port.queue(details[0], listed=details[1], connected=details[2])
    elif kind == "close":
        del port.queues[details[0] : details[0] + 1]
    elif kind == "move":
        for queue, messages in zip(port.queues, details[0], strict=False):
            port.move(queue, messages, *details[1:])
    elif kind == "ipoib":
        port.move_ipoib(*details)


def counters(snapshot):
    found = {(job.state.id, row.attribution): row.bytes for job in snapshot.jobs for row in job.rdma}
    return found | dict(snapshot.traffic[0].unattributed if snapshot.traffic[0].bytes[0] is not None else {})


@settings(max_examples=400)
@given(
    st.lists(st.tuples(events, st.sampled_from([True] * 5 + [False]), st.booleans()), max_size=40),
    st.booleans(),
    st.sampled_from([0.1, 3, 100]),
)
def test_counters_never_fall_and_add_up_to_the_ports_advance(history, hides, period):
    port = Simulation(hides, period)
    highest, before_resets = {}, [0, 0]

    def check(**how):
        snapshot = port.tick(**how)
        for key, amount in counters(snapshot).items():
            assert all(now >= earlier for now, earlier in zip(amount, highest.get(key, (0, 0)), strict=True))
            highest[key] = amount
        if how.get("readable", True):
            for d in (0, 1):
                counted = sum(amount[d] for amount in highest.values())
                assert counted + snapshot.traffic[0].pending[d] == before_resets[d] + port.bytes[d]

    for event, readable, listable in history:
        if event[0] == "reset":
            check()  # what moves between the last reading and a reset is gone for good
            before_resets[:] = (before + now for before, now in zip(before_resets, port.bytes, strict=True))
            port.bytes, port.packets = [0, 0], [0, 0]
            readable = True
        apply(port, *event)
        # Ended jobs stay for five minutes, so the whole history is kept within that.
        check(
            seconds=event[1] if event[0] == "wait" and port.now < 1200 else 1,
            readable=readable,
            listable=listable,
        )
    check(seconds=16)
    check(seconds=16)
    assert port.snapshot.traffic[0].pending == (0, 0)


flows = st.tuples(st.integers(1, 20_000), st.sampled_from([8, 64, 1024, 2048, 3000, 65536, MIB]))


@given(
    st.lists(flows, min_size=2, max_size=4), st.sampled_from(["write", "read"]), st.booleans(), st.booleans()
)
def test_no_mix_of_sizes_gives_a_job_a_tenth_too_much(mix, operation, initiates, hides):
    port = Simulation(hides)
    queues = [port.queue(job) for job in range(1, len(mix) + 1)]
    port.tick()
    port.run(
        5, lambda: [port.move(q, *flow, operation, initiates) for q, flow in zip(queues, mix, strict=True)]
    )
    for job in port.jobs:
        assert port.given(job, 0) + port.given(job, 1) <= 1.1 * sum(port.truth[job])


def share(flows, seconds=20, **options):
    """Runs jobs 1, 2, ... with these flows: messages a second, size, operation, and whether this side initiates."""
    port = Simulation(**options)
    queues = [port.queue(job) for job in range(1, len(flows) + 1)]
    port.tick(5)
    noise = random.Random(1)

    def step():
        for queue, job_flows in zip(queues, flows, strict=True):
            pace = noise.uniform(0.8, 1)
            for messages, *rest in job_flows:
                port.move(queue, int(messages * pace), *rest)

    port.run(seconds, step)
    port.tick(5)
    return port


def both_ways(messages, size=256 * 1024):
    """As MPI does it: a READ for each message, and two small packets around it."""
    return [
        (count, length, operation, side)
        for side in (True, False)
        for count, length, operation in ((messages, size, "read"), (2 * messages, 64, "write"))
    ]


CASES = {
    "writes that wrap at 400 Gb/s": [[(40_000, MIB)], [(7_000, MIB)]],
    "reads": [[(n, MIB, "read")] for n in (20_000, 10_000, 5_000, 2_500)],
    "opposite ways": [[(30_000, MIB, "write", True)], [(9_000, MIB, "write", False)]],
    "read beside write": [[(30_000, MIB, "write")], [(9_000, MIB, "read")]],
    "mpi": [both_ways(60_000), both_ways(8_000)],
}


@pytest.mark.parametrize("period", [0.1, 1])
@pytest.mark.parametrize("case", CASES)
def test_each_job_gets_its_own(case, period):
    port = share(CASES[case], listing_period=period)
    for job in port.jobs:
        for direction in (0, 1):
            assert abs(port.given(job, direction) - port.truth[job][direction]) < 0.01 * sum(port.truth[job])
        assert {row.attribution for row in port.view(job).rdma} == {"estimated"}


def test_bytes_wait_for_a_listing_that_the_budget_delays():
    port = share([[(4_000, MIB)], [(1_000, MIB)]], seconds=21, listing_period=3)
    assert port.listings <= 9
    assert [port.given(job) / port.truth[job][0] for job in (1, 2)] == pytest.approx([1, 1], abs=0.01)


@pytest.mark.parametrize(
    ("flows", "options"),
    [
        ([[(5_000, MIB, "write")], [(5_000 * 256, 64, "write")]], {}),
        ([[(5_000, MIB)], [(1_000, MIB)]], {"listing_period": 100}),
        ([[(5_000, MIB)], [(1_000, MIB)]], {"counts_sequence": False}),
    ],
    ids=[
        "as many tiny packets as full ones",
        "too many queue pairs to list",
        "a driver without sequence numbers",
    ],
)
def test_what_the_evidence_cannot_tell_stays_shared(flows, options):
    port = share(flows, **options)
    assert port.unattributed("shared") > 0.85 * port.bytes[0]


def test_a_sequence_that_may_have_gone_all_the_way_round_is_not_trusted():
    port = share([[(11_000, MIB)], [(30_000, MIB)]], seconds=21, listing_period=3)
    assert all(port.given(job) <= 1.01 * port.truth[job][0] for job in (1, 2))
    assert port.unattributed("shared") > 0.3 * port.bytes[0]


def test_a_job_that_has_ended_is_not_paid_from_later_jobs_bytes():
    port = share([[(5_000, MIB)], [(1_000, MIB)]])
    port.move(port.queues[1], 1_000, MIB)
    port.bytes[0] -= 500 * MIB  # its sequence number runs ahead, so it seems to be owed these
    port.move(port.queues[0], 50_000, MIB)
    port.tick()
    owed = [port.given(job) for job in (1, 2)]
    port.end(1)
    port.end(2)
    port.tick()
    for job in (3, 4):
        port.move(port.queue(job), 5_000, MIB)
    port.tick()
    assert [port.given(job) for job in (1, 2)] == owed


def test_queue_pairs_that_went_unseen_with_their_job_earn_it_nothing_later():
    port = share([[(5_000, MIB)], [(1_000, MIB)]])
    owed = port.given(1)
    port.end(2)
    port.tick()
    port.end(1)
    port.tick(listable=False)
    port.start(3)
    port.start(4)
    port.bytes[0] += 160
    port.tick()
    assert port.given(1) == owed


def test_hidden_queue_pairs_are_not_given_to_a_neighbour():
    port = Simulation(hides_queue_pairs=True)
    listed, hidden = port.queue(1), port.queue(2, listed=False)
    port.tick()
    port.run(20, lambda: (port.move(listed, 5_000, MIB), port.move(hidden, 20_000, MIB)))
    port.tick()
    assert port.given(1) == pytest.approx(port.truth[1][0], rel=0.01)
    assert port.unattributed("shared") == pytest.approx(port.truth[2][0], rel=0.01)
    assert (port.verdict(1), port.verdict(2)) == ("rdma", "unknown")


def test_a_job_that_opens_a_rail_but_does_not_use_it_gets_none_of_it():
    port = Simulation()
    used = port.queue(1)
    port.start(2)
    port.tick()
    port.run(5, lambda: port.move(used, 100_000, 64))
    assert (port.given(1), port.given(2)) == (port.truth[1][0], 0)


@pytest.mark.parametrize("hides", [False, True])
@pytest.mark.parametrize(("other", "reason"), [(KERNEL, "kernel"), (OUTSIDER, "no_job")])
def test_storage_ipoib_and_outsiders_are_not_the_jobs(other, reason, hides):
    port = Simulation(hides)
    own, foreign = port.queue(1, listed=not hides), port.queue(other)
    port.tick()
    port.run(
        10, lambda: (port.move(own, 10_000, MIB), port.move(foreign, 3_000, MIB), port.move_ipoib(500_000))
    )
    assert port.given(1) == pytest.approx(port.truth[1][0], rel=0.01)
    assert port.unattributed(reason) + port.unattributed("shared") == pytest.approx(
        port.truth[other][0], rel=0.02
    )
    assert hides or port.unattributed(reason) > 0.98 * port.truth[other][0]
    assert port.unattributed("ipoib") == 10 * 500_000 * 2076
    assert {row.attribution for row in port.view(1).rdma} == {"exclusive"}


def test_a_job_alone_on_its_port_is_listed_once():
    port = Simulation()
    queue = port.queue(1)
    port.run(30, lambda: port.move(queue, 1000, MIB))
    assert (port.listings, port.given(1)) == (1, port.truth[1][0])


@pytest.mark.parametrize(("sharers", "lanes"), [((), {"2": (4 * 10**6, 0)}), ((2,), {})])
def test_a_job_gets_the_lanes_of_a_port_that_is_its_own(sharers, lanes):
    port = Simulation()
    lane = mad.ATTRIBUTES[0].counters[2]
    port.counters = {lane: 0}
    queues = [port.queue(job) for job in (1, *sharers)]
    port.tick()
    port.run(3, lambda: [port.move(queue, 1000, MIB) for queue in queues])
    port.counters = {lane: 10**6}
    port.tick()
    assert {row.lane: row.bytes for row in port.view(1).lanes} == lanes


def test_from_files_alone_bytes_are_exclusive_shared_or_nobodys(tree, node):
    port = tree.device(netdev="ib0")
    node.tick()
    port.move(1000)
    node.tick()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    node.tick()
    port.move(20_000)
    write(port.device_path / "device/net/ib0/statistics", {"tx_bytes": 4968, "tx_packets": 1})
    node.tick()
    tree.slurm_job(2, tree.process(11, holds=[port]))
    port.move(300_000)
    metrics = node.tick()
    assert [(s.labels["job_id"], s.labels["attribution"], s.value) for s in metrics.find(JOB_BYTES)] == [
        ("1", "exclusive", 15_000)
    ]
    assert {s.labels["reason"]: s.value for s in metrics.find(REST)} == {
        "no_job": 1000,
        "ipoib": 5000,
        "shared": 300_000,
    }


def test_an_ended_jobs_counters_stay_a_few_minutes(tree, node):
    port = tree.device()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    node.tick()
    port.move(8000)
    tree.end_slurm_job(1)
    metrics = node.tick(60, times=4)
    assert (metrics.value(JOB_BYTES), metrics.find("ib_job_info")) == (8000, [])
    assert 'job_id="1"' not in node.tick(60, times=3).text
