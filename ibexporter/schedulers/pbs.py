"""OpenPBS and PBS Professional with the cgroup hook, and Torque."""

import re
from collections.abc import Mapping

from ibexporter.model.workload import Hints, count
from ibexporter.schedulers.base import Scheduler

_HOME = r"/(?:[^/]+\.service/jobid|pbspro\.slice)"
_ID = r"(?P<id>\d[^/]*?)(?<!\.orphan)"


def _unescape(name: str) -> str:
    """systemd writes the `[` of an array job as `\\x5b`."""
    return re.sub(r"\\x([2-7][0-9a-f])", lambda match: chr(int(match[1], 16)), name)


def _hints(environment: Mapping[str, str]) -> Hints:
    # The node list is in a file at a path that the job chooses, so it is not read.
    return Hints(
        nodes=count(environment.get("PBS_NUM_NODES", "")),
        name=environment.get("PBS_JOBNAME", ""),
        account=environment.get("PBS_ACCOUNT", ""),
        partition=environment.get("PBS_QUEUE", ""),
    )


PBS = Scheduler(
    "pbs",
    job=re.compile(rf"{_HOME}/(?:pbspro-)?{_ID}(?:\.slice)?$"),
    home=re.compile(f"{_HOME}$"),
    supervisors=("pbs_mom",),
    tidy_id=_unescape,
    hints=_hints,
)

TORQUE = Scheduler(
    "torque",
    job=re.compile(f"/torque/{_ID}$"),
    home=re.compile("/torque$"),
    supervisors=("pbs_mom",),
    hints=_hints,
)
