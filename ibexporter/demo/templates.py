"""The demo cluster's jobs. Times are seconds since the demo began, and rates are of payload, each way, on each rail."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ibexporter.demo.simulation import PYTORCH, UCX, VERBS

GB = 1e9
# The demo first simulates this long, so that every finding and the page's plots are there from the first scrape.
WARM_UP_SECONDS = 150
# From this many nodes on, the cluster has two halves, with different jobs.
SPLIT_NODES = 4
# The odd node moves this share of the others' bytes, which is little enough for `report` to name it.
ODD_NODE_SHARE = 0.2


@dataclass(frozen=True)
class Template:
    """With no jitter, a rail carries exactly `rdma_rate` plus its headers, which are 0.6 % more."""

    name: str
    half: int | None = None  # of the nodes, or else all
    mapped: tuple[str, ...] = ()
    settings: dict[str, str] = field(default_factory=dict)
    rails: tuple[int, ...] = ()
    rdma_rate: float = 0
    jitter: float = 0  # the rate dips by up to this part, and by half of it on average
    lane: int = 0
    held_up: float = 0
    tcp_rate: float = 0
    ranks: int = 1
    starts: float = -WARM_UP_SECONDS
    seconds: float = math.inf
    period: float = math.inf  # from one run's start to the next
    stalls: float = math.inf  # when its traffic stops
    has_odd_node: bool = False  # of three or more, the last moves only `ODD_NODE_SHARE` as much
    is_single_node: bool = False

    def nodes(self, cluster_size: int) -> range:
        middle = cluster_size // 2 if cluster_size >= SPLIT_NODES else cluster_size
        nodes = {None: range(cluster_size), 0: range(middle), 1: range(middle, cluster_size)}[self.half]
        return nodes[:1] if self.is_single_node else nodes

    def rate_on(self, node: int, cluster_size: int) -> float:
        nodes = self.nodes(cluster_size)
        if self.has_odd_node and len(nodes) > 2 and node == nodes[-1]:
            return self.rdma_rate * ODD_NODE_SHARE
        return self.rdma_rate


NCCL = (*PYTORCH, *VERBS, "/usr/lib/libcuda.so.1")
# fmt: off
TEMPLATES = (
    # This job fills 80 % of its links, with its headers.
    Template("train-llm", None, NCCL, {"NCCL_IB_SL": "1"}, (0, 1), 39.766 * GB, lane=1, ranks=2, has_odd_node=True),
    Template("finetune", 0, PYTORCH, {"NCCL_IB_DISABLE": "1"}, tcp_rate=1.1 * GB),
    # The next two share a port, and their lanes tell their bytes apart.
    Template("weather", 0, UCX, {"UCX_IB_SL": "2", "UCX_IB_PKEY": "0x8002"}, (2,), 36 * GB, lane=2, held_up=0.01),
    Template("molecules", 0, UCX, {"UCX_IB_SL": "3", "UCX_IB_PKEY": "0x8005"}, (2,), 6 * GB, lane=3, held_up=0.04),
    Template("seismic", 0, UCX, rails=(6, 7), rdma_rate=28 * GB, jitter=0.1, held_up=0.15, ranks=2),
    Template("sweep", 0, UCX, rails=(3,), rdma_rate=20 * GB, starts=10, seconds=30, period=120),
    Template("notebook", 0, is_single_node=True),
    # The next two share a port and a lane, so their bytes stay shared.
    Template("airflow", 1, UCX, rails=(2,), rdma_rate=12 * GB, jitter=0.6),
    Template("lattice", 1, UCX, rails=(2,), rdma_rate=8 * GB, jitter=0.6),
    Template("genome", 1, UCX, {"UCX_NET_DEVICES": "mlx5_3:1"}, (3,), 46 * GB, jitter=0.05, ranks=4),
    Template("climate", 1, UCX, rails=(4,), rdma_rate=10 * GB, jitter=0.4, stalls=-105),
    Template("inference", 1, NCCL, {"NCCL_IB_GID_INDEX": "0", "NCCL_NET_GDR_LEVEL": "LOC"}, (5,)),
    Template("dask-etl", 1, tcp_rate=0.2 * GB, starts=-100, seconds=200, period=300),
)
# fmt: on


def running(seconds: float) -> Iterator[tuple[str, Template]]:
    """Yields the jobs that run then. IDs go from 100 in the order above, and are 100 more for each later run."""
    for index, template in enumerate(TEMPLATES):
        run, age = divmod(seconds - template.starts, template.period)
        if run >= 0 and age < template.seconds:
            yield str(100 * (int(run) + 1) + index), template
