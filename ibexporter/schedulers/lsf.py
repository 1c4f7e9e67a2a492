"""Recognises IBM Spectrum LSF's jobs by their cgroups, and takes hints from their environment."""

import re
from collections.abc import Mapping

from ibexporter.model.workload import Hints
from ibexporter.schedulers.base import Scheduler


def _hints(environment: Mapping[str, str]) -> Hints:
    # Each host in this variable is followed by its number of slots.
    hosts = dict.fromkeys(environment.get("LSB_MCPU_HOSTS", "").split()[::2])
    return Hints(
        nodes=len(hosts) or None,
        host_lists=(",".join(hosts),) if hosts else (),
        name=environment.get("LSB_JOBNAME", ""),
        account=environment.get("LSB_PROJECT_NAME", ""),
        partition=environment.get("LSB_QUEUE", ""),
    )


LSF = Scheduler(
    "lsf",
    job=re.compile(r"/lsf/[^/]+/job\.(?P<id>\d+(?:\[\d+\])?)(?:\.[^/]*)?$"),
    home=re.compile("/lsf$"),
    supervisors=("sbatchd",),
    hints=_hints,
)
