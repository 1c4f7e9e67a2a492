"""The project's simulator, with short ways to set a node up and to read what the analysis made of it."""

import contextlib
from collections import defaultdict

import msgspec

from ibexporter.analysis.analyzer import Analyzer
from ibexporter.config import Config
from ibexporter.demo.flows import Flow, FlowKind
from ibexporter.demo.simulation import MPI, PYTORCH, UCX, VERBS, Simulation
from ibexporter.model.hardware import ACTIVE, Device, Link, PortInfo, Tables
from ibexporter.model.usage import Outsider
from ibexporter.model.workload import Hints, Runtime

GB, MB, MIB = 1e9, 1e6, 1 << 20
KERNEL, SERVICE = Outsider.KERNEL, Outsider.NO_JOB
STACKS = {"ucx": UCX, "verbs": MPI + VERBS, "nccl": PYTORCH + VERBS, "mpi": MPI, "plain": ()}


class Node(Simulation):
    def __init__(
        self,
        seed=0,
        rails=1,
        mtu=4096,
        gigabits=400,
        budget=200,
        query_seconds=0.0002,
        now=1000,
        lanes=0,
        link_layer="InfiniBand",
        **device,
    ):
        super().__init__(seed, msgspec.convert({"sampling": {"queue_pairs_per_second": budget}}, Config), now)
        device = {"allows_hiding": True, "numbers_packets": True} | device
        for rail in range(rails):
            adapter = self.plug_in(
                Device(f"hca{rail}", files=(f"uverbs{rail}",), **device),
                PortInfo(link_layer, netdevs=(f"ib{rail}",), mtu=mtu),
                Link(ACTIVE, 5, gigabits * 125_000_000),
            )
            adapter.query_seconds, adapter.lanes = query_seconds, lanes
            if lanes and adapter.info.is_infiniband:
                adapter.tables = Tables(sl_to_vl=tuple(level % lanes for level in range(16)))
        self.verdicts = defaultdict(list)  # of each job, second by second
        self.tick()

    def job(self, job_id, stack="verbs", nodes=2, **settings):
        hints = Hints(nodes, (f"gpu[01-{nodes:02}]",))
        return self.start_job(job_id, Runtime(settings, STACKS[stack]), hints)

    def flow(self, owner, sends=0, receives=None, rail=0, **options):
        if isinstance(owner, str) and owner not in self.jobs:
            self.job(owner)
        return self.start_flow(Flow(owner, sends, sends if receives is None else receives, **options), rail)

    def ucx(self, job_id, rate=0, ranks=8, nodes=2, settings=None, **options):
        """As UCX's defaults have it on mlx5."""
        self.job(job_id, "ucx", nodes, **settings or {})
        self.flow(job_id, kind=FlowKind.DATAGRAM, pairs=2 * ranks)
        return self.flow(job_id, rate, **{"kind": FlowKind.HIDDEN, "read_in": 0.5, "read_out": 0.5} | options)

    def tick(self, seconds=1):
        for job in super().tick(seconds).jobs:
            self.verdicts[job.state.id].append(job.state.verdict.value)
        return self.snapshot

    def restart(self):
        """The daemon does, and the jobs go on."""
        self.pipeline.analyzer = Analyzer(self._settings.peers)
        for job in self.jobs.values():
            job.reading = msgspec.structs.replace(job.reading, predates=True)

    def run(self, seconds):
        for _ in range(seconds):
            self.tick()
        return self

    def rest(self, seconds):
        """Every queue pair stays, and nothing moves."""
        flows = [running.flow for adapter in self.adapters for running in adapter.carrier.flows]
        rates = [(flow.sends, flow.receives) for flow in flows]
        for flow in flows:
            flow.sends = flow.receives = 0
        self.run(seconds)
        for flow, rate in zip(flows, rates, strict=True):
            flow.sends, flow.receives = rate
        return self

    def play(self, seconds=45):
        """Jobs connect, move their data, and stop for long enough that every byte is settled."""
        deadline = self.now + 10_000
        self.rest(5).run(seconds).rest(2)
        while any(any(port.pending) for port in self.snapshot.traffic):
            self.rest(5)
            assert self.now < deadline
        return self

    @contextlib.contextmanager
    def unreadable(self, value=None):
        """The port's byte counters read as this."""
        self.read_port = lambda adapter, slow: msgspec.structs.replace(
            adapter.port(slow), bytes=(value, value)
        )
        yield
        del self.read_port

    def view(self, job_id):
        return next(view for view in self.snapshot.jobs if view.state.id == job_id)

    def verdict(self, job_id):
        return self.view(job_id).state.verdict

    def true(self, owner, *directions):
        return sum(a.carrier.truth[owner].bytes[d] for a in self.adapters for d in directions or (0, 1))

    def given(self, owner, *directions):
        if isinstance(owner, Outsider):
            return self.unattributed(owner.value, *directions)
        return sum(row.bytes[d] for row in self.view(owner).rdma for d in directions or (0, 1))

    def share(self, owner, *directions):
        """Of its own bytes, the part that it was given."""
        return self.given(owner, *directions) / self.true(owner, *directions)

    def possible(self, job_id, *directions):
        return sum(row.bytes[d] for row in self.view(job_id).possible for d in directions or (0, 1))

    def unattributed(self, reason, *directions):
        return sum(
            p.unattributed.get(reason, (0, 0))[d] for p in self.snapshot.traffic for d in directions or (0, 1)
        )

    def labels(self, job_id):
        return {row.attribution for row in self.view(job_id).rdma}

    @property
    def carried(self):
        return sum(sum(adapter.carrier.total.bytes) for adapter in self.adapters)

    @property
    def queries(self):
        return sum(adapter.queries for adapter in self.adapters)


def assert_own(node, *owners, within=0.02):
    for owner in owners:
        for d in (0, 1):
            assert abs(node.given(owner, d) - node.true(owner, d)) <= within * max(
                node.true(owner, 0), node.true(owner, 1)
            )


def assert_in_range(node, *jobs):
    for job in jobs:
        for d in (0, 1):
            given, truth = node.given(job, d), node.true(job, d)
            assert given - 1000 <= truth <= given + node.possible(job, d) + 1000
