"""The records in which attribution tells a job what it has done on the ports in one sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ibexporter.analysis.rdma.job_use import RdmaUse
from ibexporter.analysis.rdma.lane_split import LaneShare
from ibexporter.model.hardware import PortId
from ibexporter.model.records import Pair, Record


class JobPorts(Record, frozen=True):
    """The ports that a running job holds."""

    opened: frozenset[PortId] = frozenset()  # The job has their devices open, which is not yet use.
    # For each port on which the job has resources, these are the bytes that may yet prove to be its own.
    undecided: Mapping[PortId, int] = {}
    undecided_since: float = math.inf


@dataclass(slots=True)
class JobPortUse:
    ports: JobPorts | None = None  # This is None for a job that has ended.
    credits: list[tuple[PortId, str, Pair]] = field(default_factory=list)  # Each names its kind of account.
    # Each has the job's rate, the link's rate, and the part of that which can carry data.
    rates: list[tuple[PortId, float, float, float]] = field(default_factory=list)
    lanes: list[tuple[PortId, LaneShare]] = field(default_factory=list)
    errors: list[tuple[PortId, Mapping[str, int]]] = field(default_factory=list)
    bounds: list[RdmaUse] = field(default_factory=list)  # The verdict rests on these, and not on the credits.
