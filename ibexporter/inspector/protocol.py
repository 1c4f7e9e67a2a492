"""Defines the helpers' requests and replies.

A connection carries one of each, as JSON. The reply also passes descriptors where sockets were asked for.
"""

from typing import Annotated

from msgspec import Meta

from ibexporter.model.hardware import Tables
from ibexporter.model.records import Record
from ibexporter.model.workload import Activity, KnownProcess, Process

Pid = Annotated[int, Meta(gt=0, lt=1 << 31)]
PodUid = Annotated[str, Meta(pattern="^[0-9a-f-]{32,36}$")]


class Request(Record, frozen=True):
    processes: dict[Pid, KnownProcess] = {}
    network_of: Pid | None = None
    # This holds the directory of the pods' logs, and the pod to name.
    pod: tuple[str, PodUid] | None = None
    activities_of: tuple[Pid, ...] = ()


class Reply(Record, frozen=True):
    processes: list[Process] = []
    pod_name: tuple[str, str] = ("", "")
    activities: list[Activity] = []
    error: str = ""


class PortRequest(Record, frozen=True, forbid_unknown_fields=True):
    device: str
    port: int
    with_tables: bool = False


class PortReply(Record, frozen=True):
    status: str
    counters: dict[str, int] = {}
    tables: Tables | None = None
