"""The demo's jobs. They follow the clock, so several demo nodes run the same multi-node jobs."""

from dataclasses import dataclass, field

from ibexporter.demo.simulation import PYTORCH, UCX, VERBS

GB = 1e9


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


LISTED_UCX = {"UCX_IB_MLX5_DEVX_OBJECTS": "", "UCX_TLS": "^dc"}
TEMPLATES = (
    Template("train-llm", 7200, 7200, PYTORCH + VERBS, {"NCCL_IB_SL": "1"}, (0, 1, 2, 3), 32 * GB, lane=1),
    Template("finetune", 1800, 1800, PYTORCH, {"NCCL_IB_DISABLE": "1"}, tcp_rate=1.1 * GB),
    Template("weather", 3600, 3600, UCX, {"UCX_IB_PKEY": "0x8002"}, (4,), 14 * GB),
    Template("molecules", 2400, 2400, UCX, {"UCX_IB_PKEY": "0x8005", **LISTED_UCX}, (4,), 5 * GB),
    Template("seismic", 900, 900, UCX, rails=(6, 7), rdma_rate=12 * GB),
    Template("sweep", 45, 30, UCX, rails=(5,), rdma_rate=20 * GB),
    Template("dask-etl", 240, 150, tcp_rate=0.2 * GB),
    Template("notebook", 400, 330, nodes=1),
)


def running(clock: float) -> dict[str, Template]:
    """By job ID."""
    return {
        str(100_000 + int(clock // template.period) % 10_000 * 10 + index): template
        for index, template in enumerate(TEMPLATES)
        if clock % template.period < template.seconds
    }
