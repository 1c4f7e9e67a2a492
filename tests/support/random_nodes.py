"""Simulated nodes drawn from a seed: any mix of owners, rates, sizes and operations."""

import math
import random

from ibexporter.demo.flows import FlowKind
from tests.support.simulation import GB, KERNEL, MB, MIB, SERVICE, STACKS, Node

MESSAGES = (8, 64, 1500, 3000, 10_000, 65_536, MIB, MIB, MIB)


def between(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def traffic(chance, rate, most_pairs):
    message = chance.choice(MESSAGES)
    rate = min(rate, 5e6 * message)  # five million messages a second
    pairs = round(between(chance, 1, most_pairs))
    return {
        "sends": rate * chance.choice([1, 1, 1, 0.3, 0]),
        "receives": rate * chance.choice([1, 1, 1, 0.3]),
        "message": message,
        "pairs": pairs,
        "busy": chance.choice([pairs, min(pairs, 8), 1]),
        "phases": chance.choice([None, (0.4, 0.3), (2, 2), (8, 15)]),
        "jitter": chance.choice([0, 0.1, 0.5]),
    }


def random_node(seed):
    """Its jobs are all healthy. Some are silent, and some keep up a trickle of TCP."""
    chance = random.Random(seed)
    rate = between(chance, 20 * MB, 50 * GB)
    node = Node(
        seed,
        mtu=chance.choice([1024, 2048, 4096, 4096, 8192]),
        query_seconds=chance.choice([0.00005, 0.0002, 0.0002, 0.002]),
    )
    jobs = chance.choice([1, 1, 2, 2, 2, 3, 4, 8, 16])
    most_pairs = chance.choice([4, 64, 64, 1000, 20_000]) / jobs + 1
    resent = chance.choice([0, 0, 0, 0.01])
    for job in map(str, range(jobs)):
        stack = chance.choice(["verbs", "verbs", "verbs", "nccl", "nccl", "ucx", "datagrams"])
        own_rate = rate * between(chance, 0.05, 1) * (chance.random() > 0.15)
        flow = traffic(chance, own_rate, most_pairs) | {"resent": resent}
        if stack == "datagrams":
            flow |= {
                "kind": FlowKind.DATAGRAM,
                "sends": flow["receives"],
                "message": min(flow["message"], 1000),
                "resent": 0,
            }
        elif stack != "nccl":
            read = chance.choice([0, 0, 0.5, 1])
            flow |= {"read_in": read, "read_out": read, "handshakes": flow["message"] > 16_384}
        if stack == "ucx":
            node.ucx(job, flow.pop("sends"), **flow)
        else:
            node.job(job, stack if stack in STACKS else "verbs")
            node.flow(job, **flow)
        node.jobs[job].tcp_rate = chance.choice([0, 0, MB]) * (own_rate > 200 * MB and flow["message"] > 1000)
    if chance.random() < 0.5:
        is_lustre = chance.random() < 0.7
        storage = traffic(chance, rate * chance.choice([0, 0.1, 1]), 500) | {
            "message": chance.choice([MIB, MIB, 500])
        }
        node.flow(KERNEL, **storage, **({} if is_lustre else {"module": "rpcrdma", "read_out": 1}))
    if chance.random() < 0.2:
        node.flow(SERVICE, **traffic(chance, rate * chance.choice([0, 0.2]), 8))
    return node


def crowded_node(seed):
    """Job A beside heavier owners, and whether it has fallen back. If not, it is light and sends a log over TCP."""
    chance = random.Random(seed)
    node = Node(seed, mtu=chance.choice([1024, 4096, 4096]))
    kinds = ["ucx", "nccl", "checkpoints", "lustre", "idle lustre", "nfs"]
    neighbours = [chance.choice(kinds[:2]), chance.choice(kinds[2:])]
    for kind in chance.choice([neighbours[:1], neighbours[1:], neighbours]):
        rate = between(chance, GB, 20 * GB)
        options = {"message": chance.choice([3000, MIB]), "phases": chance.choice([None, (2, 2), (8, 15)])}
        if kind == "ucx":
            node.ucx("B", rate, **options)
        elif kind == "nccl":
            node.job("B", "nccl")
            node.flow("B", rate, pairs=16, **options)
        elif kind == "checkpoints":
            node.flow(KERNEL, rate, 0, pairs=100, busy=8, phases=(5, 20))
        elif kind == "lustre":
            node.flow(KERNEL, rate, pairs=100, busy=8, **options)
        elif kind == "idle lustre":
            node.flow(KERNEL, rate / 100, pairs=3000, busy=4)
        else:
            node.flow(KERNEL, rate, 0, pairs=4, module="rpcrdma", read_out=1, **options)

    has_fallen_back = chance.random() < 0.5
    rdma = 0 if has_fallen_back else between(chance, 20 * MB, GB)
    phases = chance.choice([None, (0.4, 0.3), (2, 2), (8, 15)])
    if chance.random() < 0.7:
        node.ucx("A", rdma, phases=phases)
    else:
        node.flow("A", rdma, pairs=8, phases=phases)
    node.jobs["A"].tcp_rate = between(chance, MB, 2 * GB) if has_fallen_back else MB
    return node, has_fallen_back
