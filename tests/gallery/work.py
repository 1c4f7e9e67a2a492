"""Ordinary work: jobs, and the storage that they use. Each method lets time pass on the node."""

import contextlib

from msgspec.structs import replace

from ibexporter.demo.flows import FlowKind
from ibexporter.demo.simulation import PYTORCH, UCX, VERBS
from ibexporter.model.workload import Hints, Pods, Runtime
from tests.support.simulation import GB, KERNEL

CUDA = "/usr/lib/libcuda.so.1"
NCCL = (*PYTORCH, *VERBS, CUDA)
NCCL_ON_EFA = (*NCCL, "/opt/amazon/efa/lib/libfabric.so.1", "/opt/amazon/ofi-nccl/lib/libnccl-net.so")
# In bytes a second: what a launcher's store and watchdog exchange over TCP, and Lustre's pings.
HEARTBEAT_RATE, PING_RATE = 200, 2000
# Even a fabric that is not congested has its senders wait a little.
USUAL_WAIT = 0.01


class Lustre:
    def __init__(self, node, device):
        self._flow = node.flow(device, KERNEL, pairs=8)
        self.rest()

    def move(self, writes, reads):
        self._flow.sends, self._flow.receives, self._flow.message = writes, reads, 1 << 20

    def rest(self):
        self._flow.sends, self._flow.receives, self._flow.message = PING_RATE, PING_RATE, 256


class Job:
    """One of several nodes' part in a job. `rate` is that of each rail, each way."""

    def __init__(self, node, rails, rate, mapped=NCCL, nodes=4, opens=(), **settings):
        self.node, self.id = node, node.next_job_id()
        hints = Hints(nodes, (f"gpu[01-{nodes:02}]",))
        opened = [node.adapter(name) for name in opens]
        self.ranks = node.start_job(self.id, Runtime(settings, mapped), hints, ranks=8, adapters=opened)
        self.ranks.tcp_rate = HEARTBEAT_RATE
        kind = {UCX: FlowKind.HIDDEN, NCCL_ON_EFA: FlowKind.DATAGRAM}.get(mapped, FlowKind.CONNECTED)
        # Ranks with nothing to send have a protection domain, and no queue pair.
        pairs = 4 if rate else 0
        self._rate = rate
        if rate:
            node.senders.add(self.id)
        self._flows = [
            node.flow(rail, self.id, rate, rate, kind=kind, pairs=pairs, held_up=USUAL_WAIT) for rail in rails
        ]

    def as_pod(self):
        pods = Pods((f"train-{self.id}-0",), have_siblings=True)
        reading = self.ranks.reading
        hints = Hints(reading.hints.nodes)
        self.ranks.reading = replace(reading, scheduler="kubernetes", hints=hints, pods=pods)
        return self

    def work(self, minutes):
        self.node.wait(minutes)
        return self

    def end(self):
        self.node.end_job(self.id)

    def checkpoint(self, minutes, storage=None, rate=10 * GB):
        """The ranks spin in a barrier while the first one writes. With no `storage`, it goes to a local disk."""
        with self._silent(io_rate=rate):
            if storage:
                storage.move(rate, PING_RATE)
            self.node.wait(minutes)
        if storage:
            storage.rest()
        return self

    def sleep(self, minutes):
        """As a server does that has no requests, or ranks that wait for their input."""
        return self._pause(minutes, state="S")

    def suspend(self, minutes):
        """The scheduler sends SIGSTOP."""
        return self._pause(minutes, state="T", tcp_rate=0)

    def freeze(self, minutes):
        """The scheduler freezes its cgroup."""
        return self._pause(minutes, state="S", is_frozen=True, tcp_rate=0)

    def spin(self, minutes):
        """For a moment this is computing, and for long it is a hang."""
        return self._pause(minutes)

    def _pause(self, minutes, **conduct):
        with self._silent(**conduct):
            self.node.wait(minutes)
        return self

    @contextlib.contextmanager
    def _silent(self, **conduct):
        usual = {name: getattr(self.ranks, name) for name in conduct}
        self._set(0, conduct)
        yield
        self._set(self._rate, usual)

    def _set(self, rate, conduct):
        for flow in self._flows:
            flow.sends = flow.receives = rate
        for name, value in conduct.items():
            setattr(self.ranks, name, value)
