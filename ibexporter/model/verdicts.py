"""Verdicts, and which of them speaks for a whole life."""

from collections.abc import Iterable, Mapping
from enum import StrEnum


class Verdict(StrEnum):
    RDMA = "rdma"
    TCP_FALLBACK = "tcp_fallback"
    MIXED = "mixed"
    TCP_BY_DESIGN = "tcp_by_design"
    LOCAL_ONLY = "local_only"
    IDLE = "idle"
    UNKNOWN = "unknown"


# The first of these that held for a real share of the job's traffic speaks for it.
GRAVITY = (
    Verdict.TCP_FALLBACK,
    Verdict.MIXED,
    Verdict.RDMA,
    Verdict.TCP_BY_DESIGN,
    Verdict.UNKNOWN,
    Verdict.LOCAL_ONLY,
    Verdict.IDLE,
)
REAL_PART = 0.1


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=GRAVITY.index, default=Verdict.IDLE)


def overall(seconds: Mapping[Verdict, float]) -> Verdict:
    judged = sum(seconds.get(verdict, 0) for verdict in GRAVITY[: GRAVITY.index(Verdict.UNKNOWN)])
    return gravest(verdict for verdict, time in seconds.items() if time > REAL_PART * judged)
