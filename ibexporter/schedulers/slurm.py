"""Recognises Slurm's jobs by their cgroups or step daemons, and takes hints from their environment.

All sources are on the node: the controller is never asked.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from ibexporter.kernel.cgroups import Members
from ibexporter.kernel.procfs import ProcessTable, read_title
from ibexporter.model.hostlist import HostList
from ibexporter.model.workload import Hints, count
from ibexporter.schedulers.base import Job, Place, Scheduler

STEP_DAEMON = "slurmstepd"
# A job can set a node list of any size, so its count is capped, far above any real cluster.
MOST_NODES = 10**9

_V1_HOME = r"/slurm(?:_[^/]+)?"
_V2_HOME = r"/[^/]*slurmstepd\.scope"
_SLUID = r"s[0-9A-HJKMNP-TV-Z]{13}"
# This matches `[123.0]`, `[123.0+1]` and `[123.extern stepmgr]`, but not `[123:namespace]`.
_TITLE = re.compile(r"slurmstepd: \[([0-9]{1,10})\.")


def _job_in_title(procfs: str, pid: int) -> str:
    match = _TITLE.match(read_title(procfs, pid))
    return match[1] if match else ""


def _resolve_id(name: str, members: Members, place: Place) -> str:
    """From 26.05 a job's cgroup is named by its SLUID, but its step daemons still show the number."""
    if name.isdecimal():
        return name
    return next(filter(None, (_job_in_title(place.procfs, pid) for pid in members.supervisors)), "")


@lru_cache(maxsize=16)
def _node_count(lists: tuple[str, ...]) -> int:
    return min(HostList(lists).size, MOST_NODES)


def _hints(environment: Mapping[str, str]) -> Hints:
    def get(name: str) -> str:
        return environment.get(f"SLURM_{name}", "")

    array, task = get("ARRAY_JOB_ID"), get("ARRAY_TASK_ID")
    lists = tuple(value for name, value in environment.items() if name.startswith("SLURM_JOB_NODELIST"))
    return Hints(
        # The count may be a step's, or one component's of a heterogeneous job.
        nodes=max(_node_count(lists), count(get("JOB_NUM_NODES")) or 0, count(get("HET_SIZE")) or 0) or None,
        host_lists=lists,
        name=get("JOB_NAME"),
        account=get("JOB_ACCOUNT"),
        partition=get("JOB_PARTITION"),
        array_id=f"{array}_{task}" if re.fullmatch("[0-9]{1,10}_[0-9]{1,10}", f"{array}_{task}") else "",
    )


SLURM = Scheduler(
    "slurm",
    job=re.compile(rf"(?:{_V1_HOME}/uid_\d+/job_|{_V2_HOME}/(?:job_|(?=s)))(?P<id>\d+|{_SLUID})$"),
    home=re.compile(f"(?:{_V1_HOME}|{_V2_HOME})$"),
    supervisor_cgroup=re.compile(r"/step_[^/]+/slurm"),
    step_prefix="step_",
    supervisors=(STEP_DAEMON,),
    resolve_id=_resolve_id,
    hints=_hints,
)


def jobs_without_cgroups(procfs: str, table: ProcessTable) -> Iterator[Job]:
    """Under `proctrack/linuxproc` or `pgid`, a job is whatever descends from its step daemons."""
    daemons: dict[str, list[int]] = {}
    for pid, status in table.processes.items():
        if status.name == STEP_DAEMON and status.uid == 0 and (job_id := _job_in_title(procfs, pid)):
            daemons.setdefault(job_id, []).append(pid)
    for job_id, pids in daemons.items():
        yield Job(SLURM, job_id, run=0, pids=(*pids, *table.descendants(pids)))
