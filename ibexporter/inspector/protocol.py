"""One request for each connection, as JSON. The reply is JSON too, with descriptors where sockets were asked for."""

from typing import Annotated

from msgspec import Meta

from ibexporter.model.hardware import Tables
from ibexporter.model.records import Record
from ibexporter.model.workload import Activity, KnownProcess, Process

Pid = Annotated[int, Meta(gt=0, lt=1 << 31)]
PodUid = Annotated[str, Meta(pattern="^[0-9a-f-]{32,36}$")]

LARGEST_REQUEST = 4 << 20


class Request(Record, frozen=True):
    processes: dict[Pid, KnownProcess] = {}
    network_of: Pid | None = None
    pod: tuple[str, PodUid] | None = None  # the folder of pods' logs, and the pod to name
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
