"""The records of a job's whole life on all its nodes. Apart from `job`, their fields are the report's JSON."""

from ibexporter.cluster.archive import Identity
from ibexporter.model.records import Pair, Record
from ibexporter.model.verdicts import BY_SEVERITY, Verdict


class Use(Record, frozen=True):
    """Use of RDMA. The two shares are of the links' data rates, in the busier direction."""

    transmitted_bytes: int = 0
    received_bytes: int = 0
    possible_transmitted_bytes: int = 0
    possible_received_bytes: int = 0
    transmitted_packets: int = 0
    received_packets: int = 0
    mean_use: float | None = None
    peak_use: float | None = None

    @property
    def least(self) -> int:
        return self.transmitted_bytes + self.received_bytes

    @property
    def most(self) -> int:
        return self.least + self.possible_transmitted_bytes + self.possible_received_bytes


class JobOnNode(Record, frozen=True):
    node: str
    verdict: Verdict
    cause: str
    seconds_by_verdict: dict[Verdict, float]
    rdma: Use
    tcp_transmitted_bytes: int  # to the job's other nodes
    partial: bool


class Cause(Record, frozen=True):
    """Why the job fell back or was slow, and on which nodes."""

    code: str
    summary: str
    fix: str
    actor: str
    nodes: list[str]
    inferred: bool = False
    confirm: str = ""


class Fault(Record, frozen=True):
    node: str
    port: str
    name: str
    seconds: float = 0  # of a problem
    count: int = 0  # of errors


class Neighbour(Record, frozen=True):
    job_id: str  # "" for storage
    nodes: int
    bytes: int
    possible_bytes: int


class Moment(Record, frozen=True):
    time: float  # its end
    verdict: Verdict
    rdma_rate: float  # sent, by all nodes together
    possible_rate: float
    tcp_rate: float


class WholeJob(Record, frozen=True):
    job: Identity
    end: float
    ended: bool
    simulated: bool
    verdict: Verdict
    causes: list[Cause]  # the job's first, then those that only other nodes name
    findings: list[Cause]
    rdma: Use
    nodes: list[JobOnNode]
    stated_nodes: int
    rails: dict[str, Use]
    lanes: dict[str, Pair]
    transmit_wait: int  # its share, on all its ports
    pause_seconds: float
    odd_node: str
    faults: list[Fault]
    neighbours: list[Neighbour]
    timeline: list[Moment]
    notes: list[str]

    @property
    def node_seconds(self) -> dict[Verdict, float]:
        return {
            v: time
            for v in BY_SEVERITY
            if (time := sum(node.seconds_by_verdict.get(v, 0) for node in self.nodes))
        }
