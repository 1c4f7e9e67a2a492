"""How many queue pairs are queried, and how."""

import errno

import pytest

from ibexporter.kernel.rdma_netlink import Creators
from tests.support.simulation import GB, KERNEL, Node


def queries_a_second(node, seconds=300):
    before = node.queries
    return (node.run(seconds).queries - before) / seconds


@pytest.mark.parametrize(("rails", "pairs", "busy"), [(1, 10_000, 0), (1, 900, 0), (8, 300, 8), (8, 10, 0)])
def test_the_budget_holds_and_a_quiet_port_costs_nothing(rails, pairs, busy):
    node = Node(rails=rails)
    for rail in range(rails):
        for job in "AB":
            node.flow(job, 10 * GB, pairs=pairs, busy=busy, rail=rail)
    node.run(250)
    assert 50 < queries_a_second(node, 200) <= 205
    before = node.rest(125).queries
    assert node.rest(60).queries == before


def test_busy_pairs_are_followed_each_second_and_idle_ones_every_ten():
    node = Node()
    node.ucx("A", 5 * GB, ranks=128)
    node.flow(KERNEL, 0, GB, pairs=200, busy=20)
    assert queries_a_second(node.run(30)) == pytest.approx(20 + 180 / 10, rel=0.02)


def test_with_no_budget_nothing_is_queried_and_nothing_waits():
    node = Node(budget=0)
    node.flow("A", GB)
    node.flow("B", GB)
    assert (node.run(5).queries, node.snapshot.traffic[0].pending, node.given("A")) == (0, (0, 0), 0)


def failing(code):
    def fail(*_):
        raise OSError(code, "simulated")

    return fail


def test_a_kernel_that_only_gives_listings_is_listed():
    node = Node()
    node.adapters[0].queue_pair = failing(errno.EINVAL)
    node.flow("A", 3 * GB, pairs=20)
    node.flow("B", GB, pairs=20)
    assert node.play(100).share("B") == pytest.approx(1, abs=0.05)


def test_a_listing_that_keeps_failing_is_tried_seldom_and_loses_no_bytes():
    node, attempts = Node(), []
    node.adapters[0].queue_pairs = lambda: attempts.append(node.now) or failing(errno.EIO)()
    node.flow("A", GB)
    node.flow("B", GB)
    assert node.play(200).unattributed("shared") == pytest.approx(node.carried)
    assert 2 <= len(attempts) <= (node.now - 1000) / 6


def test_storage_that_connects_without_rdma_cm_is_found_by_a_listing():
    node = Node()
    (adapter,) = node.adapters
    node.ucx("A", GB)
    node.flow(KERNEL, 0, 5 * GB, module="ib_srp")
    named = adapter.creators()
    adapter.creators = lambda: Creators(named.contexts, named.domains, {"ib_srp"})
    adapter.kernel_connections = list
    assert node.play().share("A") <= 1


def test_a_job_that_replaces_its_like_between_two_samples_gets_its_bytes():
    node = Node()
    node.ucx("A", 5 * GB)
    node.run(30).end_job("A")
    node.ucx("B", 5 * GB)
    assert node.run(60).share("B") > 0.9
