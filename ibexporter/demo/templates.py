"""The simulated jobs. They follow the clock, so several demo nodes run the same multi-node jobs."""

import math
from dataclasses import dataclass, field

from ibexporter.model.workload import Hints, JobReading, Process, Runtime

GB = 1e9
NETWORK = 1
VERBS = ("/usr/lib/libibverbs.so.1", "/usr/lib/libmlx5.so.1")
PYTORCH = ("/opt/torch/libtorch_cpu.so", "/opt/torch/libnccl.so.2", "nccl-")
OPEN_MPI = ("/opt/ompi/libmpi.so.40", "/opt/ucx/libucp.so.0", "/opt/ucx/libuct_ib.so.0", *VERBS, "sm_segment")


@dataclass(frozen=True)
class Template:
    name: str
    period: int  # seconds from one run's start to the next
    seconds: int
    mapped: tuple[str, ...] = ()
    settings: dict[str, str] = field(default_factory=dict)
    rails: tuple[int, ...] = ()
    rdma_rate: float = 0  # on each rail, in each direction
    lane: int = 0
    tcp_rate: float = 0
    nodes: int = 4


TEMPLATES = (
    Template("train-llm", 7200, 7200, PYTORCH + VERBS, {"NCCL_IB_SL": "1"}, (0, 1, 2, 3), 32 * GB, lane=1),
    Template("finetune", 1800, 1800, PYTORCH, {"NCCL_IB_DISABLE": "1"}, tcp_rate=1.1 * GB),
    Template("weather", 3600, 3600, OPEN_MPI, {"UCX_IB_PKEY": "0x8002"}, (4,), 14 * GB),
    Template("molecules", 2400, 2400, OPEN_MPI, {"UCX_IB_PKEY": "0x8005"}, (4,), 5 * GB),
    Template("seismic", 900, 900, OPEN_MPI, rails=(6, 7), rdma_rate=12 * GB),
    Template("sweep", 45, 30, OPEN_MPI, rails=(5,), rdma_rate=20 * GB),
    Template("dask-etl", 240, 150, tcp_rate=0.2 * GB),
    Template("notebook", 400, 330, nodes=1),
)


@dataclass
class SimulatedJob:
    number: int
    template: Template
    sequence: int = 0  # packets on each of its queue pairs
    tcp_bytes: int = 0

    def __post_init__(self) -> None:
        template, index = self.template, TEMPLATES.index(self.template)
        files = {f"uverbs{rail}": True for rail in range(9)}
        runtime = Runtime(template.settings, template.mapped, device_files=files)
        devices = tuple(f"uverbs{rail}" for rail in template.rails)
        rank = Process(
            self.number, "python", 2000 + index, 0, True, NETWORK, (self.number,), devices, 1, runtime
        )
        hints = Hints(template.nodes, (f"gpu[01-{template.nodes:02}]",), template.name, "simulated", "gpu")
        self.reading = JobReading(
            str(self.number), "slurm", 0, rank.uid, f"user{index}", hints, (rank.pid,), (rank,)
        )

    def pace(self, clock: float) -> float:
        """Jobs compute and communicate in turn."""
        return 0.75 + 0.25 * math.sin(clock / 7 + self.number)


def running(clock: float) -> dict[int, Template]:
    """By job number."""
    return {
        100_000 + int(clock // template.period) % 10_000 * 10 + index: template
        for index, template in enumerate(TEMPLATES)
        if clock % template.period < template.seconds
    }
