"""Recognises the jobs of OpenPBS, PBS Professional and Torque, by their cgroups or their processes.

The MOM is their daemon on each node. A job's nodes come from the MOM's file, and other hints from its environment.
"""

import os
import re
from collections.abc import Iterator, Mapping

from ibexporter.kernel.files import list_directory, read_text
from ibexporter.kernel.procfs import ProcessTable
from ibexporter.model.workload import Hints, count
from ibexporter.schedulers.base import Job, Place, Scheduler

MOM = "pbs_mom"
TORQUE_HOME = "/var/spool/torque"
# A node file has a line for each rank, so it can be large.
LARGEST_NODE_FILE_BYTES = 32 << 20
# pbs.conf has only a few lines.
LARGEST_CONF_BYTES = 1 << 16

_HOME = r"/(?:[^/]+\.service/jobid|pbspro\.slice)"
_ID = r"(?P<id>\d[^/]*?)(?<!\.orphan)"


def _unescape(name: str) -> str:
    """systemd writes the `[` of an array job as `\\x5b`."""
    return re.sub(r"\\x([2-7][0-9a-f])", lambda match: chr(int(match[1], 16)), name)


def _hints(environment: Mapping[str, str]) -> Hints:
    return Hints(
        nodes=count(environment.get("PBS_NUM_NODES", "")),
        name=environment.get("PBS_JOBNAME", ""),
        account=environment.get("PBS_ACCOUNT", ""),
        partition=environment.get("PBS_QUEUE", ""),
    )


def _node_files() -> str:
    """Returns the MOM's directory of node files. PBS_NODEFILE is the job's to change, so it is not followed."""
    text = read_text(os.environ.get("PBS_CONF_FILE", "/etc/pbs.conf"), limit=LARGEST_CONF_BYTES)
    settings = dict(re.findall(r"^(PBS_(?:MOM_)?HOME)=(\S+)", text, re.MULTILINE))
    return f"{settings.get('PBS_MOM_HOME') or settings.get('PBS_HOME') or TORQUE_HOME}/aux"


def _nodes(name: str, place: Place) -> Hints:
    hosts = dict.fromkeys(
        read_text(f"{_node_files()}/{name.partition('@')[0]}", LARGEST_NODE_FILE_BYTES).split()
    )
    return Hints(len(hosts), (",".join(hosts),)) if hosts else Hints()


PBS = Scheduler(
    "pbs",
    job=re.compile(rf"{_HOME}/(?:pbspro-)?{_ID}(?:\.slice)?$"),
    home=re.compile(f"{_HOME}$"),
    supervisors=(MOM,),
    tidy_id=_unescape,
    hints=_hints,
    trusted_hints=_nodes,
)

TORQUE = Scheduler(
    "torque",
    job=re.compile(f"/torque/{_ID}$"),
    home=re.compile("/torque$"),
    supervisors=(MOM,),
    hints=_hints,
    trusted_hints=_nodes,
)


def tasks(table: ProcessTable) -> list[int]:
    """Without cgroups, a job is whatever descends from the users' processes that root's MOM has started."""
    processes = table.processes
    return [
        pid
        for pid, status in processes.items()
        if status.uid and (parent := processes.get(status.parent)) and (parent.name, parent.uid) == (MOM, 0)
    ]


def jobs_without_cgroups(job_ids: Mapping[int, str], table: ProcessTable) -> Iterator[Job]:
    """`job_ids` has each task's PBS_JOBID. That can be forged, so two users' tasks are never one job."""
    known_to_mom = set(list_directory(_node_files()))
    jobs: dict[str, dict[int, list[int]]] = {}
    for pid, job_id in job_ids.items():
        if job_id in known_to_mom:
            jobs.setdefault(job_id, {}).setdefault(table.processes[pid].uid, []).append(pid)
    for job_id, users in jobs.items():
        for uid, pids in users.items():
            name = job_id if len(users) == 1 else f"{job_id}@{uid}"
            yield Job(PBS, name, run=0, pids=(*pids, *table.descendants(pids)))
