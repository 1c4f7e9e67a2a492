"""A simulated port with queue pairs, fed straight to the analysis. For what no file or socket here can show."""

import ipaddress
from collections import defaultdict
from dataclasses import dataclass

from ibexporter import config
from ibexporter.analysis.analyzer import Analyzer
from ibexporter.model.hardware import Device, DeviceReading, Ipoib, Link, PortId, PortInfo, PortReading
from ibexporter.model.networking import Address, NetworkReading, Socket
from ibexporter.model.observation import Observation
from ibexporter.model.usage import RTS, QueuePair, Resources, Usage
from ibexporter.model.workload import Hints, JobReading, Process, Runtime

MTU, HEADERS = 4096, 24
SUBNET = ipaddress.ip_network("198.51.100.0/24")
LOCAL, PEER = SUBNET[1].packed, SUBNET[2].packed
KERNEL, OUTSIDER = "kernel", "outsider"
MPI = Runtime(mapped=("/lib/libmpi.so.40",))


@dataclass
class Queue:
    number: int
    owner: object  # a job's number, KERNEL or OUTSIDER
    listed: bool = True
    connected: bool = True
    send: int = 0xFFFF00
    receive: int = 0xABCDEF


class Simulation:
    def __init__(self, hides_queue_pairs=False, listing_period=0.1, counts_sequence=True):
        self.analyzer = Analyzer(config.Peers())
        self.device = Device("hca0", hides_queue_pairs=hides_queue_pairs, counts_sequence=counts_sequence)
        self.listing_period = listing_period
        self.now = self._listed_at = 1000.0
        self.jobs, self.queues, self.tcp = {}, [], defaultdict(int)
        self.bytes, self.packets, self.ipoib = [0, 0], [0, 0], [0, 0, 0, 0]
        self.counters = {}
        self.truth = defaultdict(lambda: [0, 0])
        self.listings = self._numbers = 0
        self._listed_numbers = []
        self.tick()

    def start(self, job):
        self._numbers += 1
        rank = Process(job, "app", 1000, self._numbers, network=1, sockets=(job,), runtime=MPI)
        self.jobs[job] = JobReading(
            str(job), "slurm", uid=1000, hints=Hints(2, ("n[1-2]",)), pids=(job,), processes=(rank,)
        )

    def end(self, job):
        del self.jobs[job]
        self.queues = [queue for queue in self.queues if queue.owner != job]

    def queue(self, owner, **options):
        if isinstance(owner, int) and owner not in self.jobs:
            self.start(owner)
        self._numbers += 1
        self.queues.append(Queue(self._numbers, owner, **options))
        return self.queues[-1]

    def move(self, queue, messages, size, operation="write", initiates=True):
        """Each message is answered by one small packet: an acknowledgement, or the request for a READ."""
        packets = messages * -(-size // MTU)
        if initiates:
            queue.send += packets
        else:
            queue.receive += packets
        forth = int(initiates == (operation == "read"))
        for direction, count, payload in (
            (forth, packets, messages * size),
            (1 - forth, messages, messages * 4),
        ):
            self.packets[direction] += count
            self.bytes[direction] += payload + count * HEADERS
            self.truth[queue.owner][direction] += payload + count * HEADERS

    def move_ipoib(self, packets):
        for direction in (0, 1):
            self.ipoib[direction] += packets * 2044
            self.ipoib[2 + direction] += packets
            self.packets[direction] += packets
            self.bytes[direction] += packets * (2044 + 32)

    def tick(self, seconds=1, readable=True, listable=True):
        self.now += seconds
        numbers = [queue.number for queue in self.queues if queue.listed]
        wanted = numbers != self._listed_numbers or self.analyzer.wants.queue_pairs
        pairs = None
        if wanted and listable and self.now - self._listed_at >= self.listing_period:
            pairs = [self._listed(queue) for queue in self.queues if queue.listed]
            self._listed_at, self._listed_numbers = self.now, numbers
            self.listings += 1
        port = PortReading(
            PortId("hca0", "1"),
            PortInfo("InfiniBand", netdevs=("ib0",)),
            Link(4, 5, 50_000_000_000),
            tuple(self.bytes) if readable else (None, None),
            self.counters,
            ipoib=Ipoib(*self.ipoib),
            packets=tuple(self.packets) if readable and pairs is not None else (None, None),
        )
        usage = Usage(Resources(len(numbers), 0, 0), frozenset(self.jobs))
        device = DeviceReading(self.now, self.device, (port,), {}, usage, pairs, self.listing_period)
        sockets = [
            Socket(job, job, 0, 0, False, LOCAL, 40000, PEER, 40001, n, n, 0) for job, n in self.tcp.items()
        ]
        network = NetworkReading(self.now, {LOCAL: Address("ib0", True, SUBNET)}, sockets, frozenset(), [])
        self.snapshot = self.analyzer.update(
            Observation(
                self.now, self.now, [device], frozenset({"hca0"}), list(self.jobs.values()), {1: network}, 1
            )
        )
        return self.snapshot

    @staticmethod
    def _listed(queue):
        creator = {KERNEL: 0, OUTSIDER: 999_999}.get(queue.owner, queue.owner)
        kernel = "rpcrdma" if queue.owner == KERNEL else ""
        return QueuePair(
            queue.number,
            1,
            creator,
            kernel,
            1,
            queue.connected,
            RTS,
            queue.send % 2**24,
            queue.receive % 2**24,
        )

    def run(self, seconds, step):
        for _ in range(seconds):
            step()
            self.tick()

    def view(self, job):
        return next(view for view in self.snapshot.jobs if view.state.id == str(job))

    def verdict(self, job):
        return self.view(job).state.verdict

    def given(self, job, direction=0):
        return sum(row.bytes[direction] for row in self.view(job).rdma)

    def unattributed(self, reason, direction=0):
        return self.snapshot.traffic[0].unattributed.get(reason, (0, 0))[direction]
