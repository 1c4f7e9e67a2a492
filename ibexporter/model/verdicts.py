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


# The most severe comes first. A job gets the first that held for over `LEAST_VERDICT_SHARE` of its traffic's time.
BY_SEVERITY = (
    Verdict.TCP_FALLBACK,
    Verdict.MIXED,
    Verdict.RDMA,
    Verdict.TCP_BY_DESIGN,
    Verdict.UNKNOWN,
    Verdict.LOCAL_ONLY,
    Verdict.IDLE,
)
# This share trades missing a short fallback against blaming a job for TCP at its start.
LEAST_VERDICT_SHARE = 0.1


def most_severe(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=BY_SEVERITY.index, default=Verdict.IDLE)


def overall(seconds: Mapping[Verdict, float]) -> Verdict:
    traffic_seconds = sum(
        seconds.get(verdict, 0) for verdict in BY_SEVERITY[: BY_SEVERITY.index(Verdict.UNKNOWN)]
    )
    return most_severe(
        verdict for verdict, time in seconds.items() if time > LEAST_VERDICT_SHARE * traffic_seconds
    )
