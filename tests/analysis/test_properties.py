"""What holds on any simulated node."""

import copy
import os
from functools import cache
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibexporter.analysis.rdma.bounds import any_way, bounds
from ibexporter.analysis.rdma.settlement import Settlement
from ibexporter.demo.flows import FlowKind
from tests.support.random_nodes import crowded_node, random_node
from tests.support.simulation import GB, KERNEL, MIB, SERVICE, Node

SEEDS = range(int(os.environ.get("SEEDS", 120)))
# Counters are whole numbers, and the simulator's flows are not.
ROUNDING = 100_000


@cache
def played(seed):
    """The node, with the truth at each reading and the bounds of each settlement."""
    node = random_node(seed)
    node.truths, node.settled = {}, []
    read_port, amounts = node.read_port, Settlement._amounts

    def noting_truth(adapter, slow):
        node.truths[node.now] = copy.deepcopy(adapter.carrier.truth)
        return read_port(adapter, slow)

    def noting_bounds(settlement, evidence, found, rest, packet):
        node.settled.append(
            (evidence, bounds(evidence, any_way(evidence, settlement._owners.writers), packet))
        )
        return amounts(settlement, evidence, found, rest, packet)

    node.read_port = noting_truth
    with mock.patch.object(Settlement, "_amounts", noting_bounds):
        return node.play()


@pytest.mark.parametrize("seed", SEEDS)
def test_bytes_add_up(seed):
    node = played(seed)
    (port,) = node.snapshot.traffic
    for d in (0, 1):
        given = sum(node.given(job, d) for job in node.jobs)
        assert given + sum(amount[d] for amount in port.unattributed.values()) == port.bytes[d]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_truth_lies_within_each_owners_bounds(seed):
    node = played(seed)
    moved_before = set()
    for evidence, limits in node.settled:
        if evidence.start in node.truths:
            before, after = node.truths[evidence.start], node.truths[evidence.end]
            for owner in list(after):
                # An owner's last packets may have been numbered just before the port counted them.
                early = evidence.skew * node.adapters[0].info.mtu if owner in moved_before else 0
                least, most = limits.get(owner, ((0, 0), (early, early)))
                for d in (0, 1):
                    truth = after[owner].bytes[d] - before[owner].bytes[d]
                    assert least[d] - ROUNDING <= truth <= most[d] + ROUNDING, (owner, d, evidence)
        moved_before = evidence.movers


@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_gets_a_tenth_too_much_and_a_silent_one_gets_nothing(seed):
    node = played(seed)
    for job in node.jobs:
        assert node.given(job) <= 1.1 * node.true(job)
        # In one direction, it may also get a part of the acknowledgements that others caused.
        assert all(node.given(job, d) <= 1.1 * node.true(job, d) + 0.01 * node.true(job) for d in (0, 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_healthy_job_is_ever_said_to_have_fallen_back(seed):
    assert not [job for job, verdicts in played(seed).verdicts.items() if "tcp_fallback" in verdicts]


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_on_a_crowded_port_no_healthy_job_is_convicted_and_no_fallen_back_job_is_cleared(seed):
    node, has_fallen_back = crowded_node(seed)
    wrong = "rdma" if has_fallen_back else "tcp_fallback"
    assert wrong not in node.run(70).verdicts["A"]
    assert "tcp_fallback" not in node.verdicts.get("B", ())


jobs = st.sampled_from("ABCD")
events = st.one_of(
    st.tuples(st.just("start"), jobs, st.sampled_from(["verbs", "ucx"]), st.sampled_from([1, 2])),
    st.tuples(st.just("end"), jobs),
    st.tuples(
        st.just("flow"),
        jobs | st.sampled_from([KERNEL, SERVICE]),
        st.sampled_from([0, 1e4, 1e8, 40 * GB]),
        st.sampled_from(FlowKind),
        st.sampled_from([1, 30, 700]),
        st.sampled_from([64, MIB]),
    ),
    st.tuples(st.just("close"), st.integers(0, 5)),
    st.tuples(st.just("unreadable"), st.integers(1, 14)),
    st.tuples(st.just("wait"), st.sampled_from([3, 12])),
)


@settings(max_examples=150)
@given(st.lists(events, max_size=16), st.sampled_from([0, 20, 200]), st.sampled_from([True, False, None]))
def test_whatever_comes_and_goes_counters_never_fall_and_add_up(history, budget, numbers_packets):
    node = Node(budget=budget, numbers_packets=numbers_packets)
    (adapter,), highest = node.adapters, {}

    def check(seconds):
        for _ in range(seconds):
            (port,) = node.tick().traffic
            found = {(job.state.id, r.attribution): r.bytes for job in node.snapshot.jobs for r in job.rdma}
            for key, amount in (found | dict(port.unattributed)).items():
                assert all(
                    now >= earlier for now, earlier in zip(amount, highest.get(key, (0, 0)), strict=True)
                )
                highest[key] = amount
            for d in (0, 1) if port.bytes[0] is not None else ():
                assert sum(amount[d] for amount in highest.values()) + port.pending[d] == port.bytes[d]

    for kind, *details in history:
        if kind == "start":
            node.job(*details)
        elif kind == "end":
            node.end_job(*details)
        elif kind == "flow":
            node.flow(*details[:2], kind=details[2], pairs=details[3], message=details[4])
        elif kind == "close":
            del adapter.carrier.flows[details[0] : details[0] + 1]
        elif kind == "unreadable":
            with node.unreadable():
                check(*details)
        check(details[0] if kind == "wait" else 1)
    node.rest(135)
    assert node.snapshot.traffic[0].pending == (0, 0)
