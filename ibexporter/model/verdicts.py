"""The verdicts, and how one is chosen for a job that has had several."""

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


# These are in order of severity. A job gets the first that held for more than `REAL_PART` of its traffic's time.
GRAVITY = (
    Verdict.TCP_FALLBACK,
    Verdict.MIXED,
    Verdict.RDMA,
    Verdict.TCP_BY_DESIGN,
    Verdict.UNKNOWN,
    Verdict.LOCAL_ONLY,
    Verdict.IDLE,
)
# This share trades missing a short fallback against blaming a job for TCP at its start.
REAL_PART = 0.1


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=GRAVITY.index, default=Verdict.IDLE)


def overall(seconds: Mapping[Verdict, float]) -> Verdict:
    traffic_seconds = sum(seconds.get(verdict, 0) for verdict in GRAVITY[: GRAVITY.index(Verdict.UNKNOWN)])
    return gravest(verdict for verdict, time in seconds.items() if time > REAL_PART * traffic_seconds)
