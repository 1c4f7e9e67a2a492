"""How much of a simulated port's bytes reach their jobs, over a grid of realistic nodes."""

import itertools
import statistics

from tests.benchmarks.harness import row
from tests.support.simulation import GB, KERNEL, MB, Node

SECONDS = 120
RATES, MTUS, RHYTHMS = (20 * MB, GB, 20 * GB), (1024, 4096, 8192), (None, (3, 2))
MPI = {"read_in": 1, "read_out": 1, "handshakes": True, "message": 256 << 10}


def lustre(node, rate, **options):
    node.flow(KERNEL, rate / 5, rate, pairs=400, busy=32, **options)


def nccl(node, job, rate, **options):
    node.job(job, "nccl")
    node.flow(job, rate, **{"pairs": 64, "busy": 16} | options)


NODES = {
    "UCX beside idle Lustre": lambda n, rate, **o: (n.ucx("A", 2 * rate, 128, **o), lustre(n, 0)),
    "UCX beside busy Lustre": lambda n, rate, **o: (n.ucx("A", rate, 128, **o), lustre(n, rate / 2, **o)),
    "20,000 listed pairs beside busy Lustre": lambda n, rate, **o: (
        n.flow("A", rate, pairs=20_000, **o),
        lustre(n, rate / 2, **o),
    ),
    "UCX beside NCCL": lambda n, rate, **o: (n.ucx("A", rate, **o), nccl(n, "B", rate / 2, **o)),
    "Two NCCL jobs": lambda n, rate, **o: (nccl(n, "A", rate, **o), nccl(n, "B", rate / 4, **o)),
    "Four MPI jobs on listed pairs": lambda n, rate, **o: [
        n.flow(job, rate / (1 + at), pairs=16, **MPI, **o) for at, job in enumerate("ABCD")
    ],
    "Full packets beside messages of 2,000 bytes": lambda n, rate, **o: (
        n.flow("A", rate, pairs=16, **o),
        n.flow("B", rate / 4, pairs=16, message=2000, **o),
    ),
    "Sixteen NCCL jobs": lambda n, rate, **o: [
        nccl(n, str(j), rate / 10, pairs=8, busy=2, **o) for j in range(16)
    ],
    "Two UCX jobs": lambda n, rate, **o: (n.ucx("A", rate, **o), n.ucx("B", rate / 4, **o)),
}


def attribution(directory):
    row("Node", "Attributed: median", "lowest", "A job's error: lowest", "highest", "Queries a second")
    for name, build in NODES.items():
        attributed, errors, queries = [], [], []
        for seed, (rate, mtu, phases) in enumerate(itertools.product(RATES, MTUS, RHYTHMS)):
            node = Node(seed, mtu=mtu)
            build(node, rate, phases=phases)
            node.play(SECONDS)
            attributed.append(sum(map(node.given, node.jobs)) / sum(map(node.true, node.jobs)))
            errors += [node.share(job) - 1 for job in node.jobs]
            queries.append(node.queries / SECONDS)
        shares = (f"{share:.0%}" for share in (statistics.median(attributed), min(attributed)))
        row(name, *shares, f"{min(errors):+.0%}", f"{max(errors):+.0%}", f"{statistics.mean(queries):.0f}")
