"""Defines how a scheduler's jobs are recognised, and the records in which found jobs are returned."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ibexporter.kernel.cgroups import Members
from ibexporter.model.records import Record
from ibexporter.model.workload import Hints, Pods

NOWHERE = re.compile("(?!)")


class Place(Record, frozen=True):
    """Says where a job's trusted details can be looked up."""

    procfs: str
    # This returns the namespace and name of the pod with this UID.
    pod_name: Callable[[str], tuple[str, str]]


@dataclass(frozen=True)
class Scheduler:
    name: str
    # This matches the end of a job's cgroup path. Its group `id` names the job.
    job: re.Pattern[str]
    # This matches the end of the path of the cgroup that new jobs appear under.
    home: re.Pattern[str] = NOWHERE
    # This matches, below a job's cgroup, one that holds only the scheduler's own processes.
    supervisor_cgroup: re.Pattern[str] = NOWHERE
    # The name of each step's cgroup, just below the job's, begins with this.
    step_prefix: str = ""
    # These programs have children only while they run jobs.
    supervisors: tuple[str, ...] = ()
    # The supervisors run as this user, if not as root.
    service_user: str = ""
    # Whether another scheduler may run inside one of its jobs.
    hosts_others: bool = False
    tidy_id: Callable[[str], str] = str
    # Where a cgroup is not named by the job's ID, this returns the ID, or "" if it is not known yet.
    resolve_id: Callable[[str, Members, Place], str] = lambda name, members, place: name
    hints: Callable[[Mapping[str, str]], Hints] = lambda environment: Hints()
    trusted_hints: Callable[[str, Place], Hints] = lambda job_id, place: Hints()


class Job(Record, frozen=True):
    """A job is found by its cgroups, or else by its processes."""

    scheduler: Scheduler
    name: str
    # This number differs when a job is requeued under the same name.
    run: int
    cgroups: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    steps: frozenset[str] = frozenset()
    pods: Pods | None = None


class FoundJobs(Record, frozen=True):
    jobs: tuple[Job, ...] = ()
    # For each scheduler with no job recognised, this counts the processes that it runs all the same.
    unrecognised: dict[str, int] = {}
    over_limit: int = 0
