"""Looks through the cgroup tree, and failing that the process table, for every scheduler's jobs."""

import math
import os
import pwd
import re
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ibexporter.inspector.client import Inspector
from ibexporter.kernel.cgroups import CgroupTree, Stamps, subdirectories
from ibexporter.kernel.files import as_text
from ibexporter.kernel.procfs import ProcessTable
from ibexporter.sampler.jobs.pbs_tasks import PbsTasks
from ibexporter.sampler.jobs.pods import PodWatch
from ibexporter.schedulers import SCHEDULERS, flux, pbs, slurm
from ibexporter.schedulers.base import FoundJobs, Job, Scheduler
from ibexporter.schedulers.kubernetes import KUBERNETES

MOST_JOBS = 1024
MOST_DIRECTORIES = 20_000
# Searching everything is paced by how much there is. Known homes are listed at every call.
DIRECTORIES_PER_SECOND, PROCESSES_PER_SECOND = 20, 100
LONGEST_PAUSE = 10
# Between samples, neither is searched more often than this.
GLANCE_PAUSE = 3
# A node runs one batch scheduler. Once its home is known, others are seldom looked for.
SETTLED_PAUSE = 60
# How often to search a tree that seems unchanged, and the processes of a node whose jobs have cgroups.
SELDOM_SECONDS = 600

# Schedulers that only a configured cgroup pattern can recognise.
OTHER_SUPERVISORS = {"sge_shepherd": "gridengine", "condor_starter": "htcondor"}

_USER_SLICE = re.compile(r"/user\.slice/user-(\d+)\.slice$")


@dataclass
class _Walk:
    jobs: dict[str, tuple[Scheduler, str, int]] = field(default_factory=dict)  # by path
    homes: set[str] = field(default_factory=set)
    directories: int = 0
    stamps: Stamps = field(default_factory=Stamps)

    def list(self, path: str) -> Sequence[os.DirEntry[str]]:
        self.stamps.add(path)
        return subdirectories(path)


class JobFinder:
    def __init__(
        self,
        tree: CgroupTree,
        procfs: str,
        inspector: Inspector,
        pods: PodWatch,
        patterns: Sequence[str] = (),
    ) -> None:
        self._tree = tree
        self._procfs = procfs
        self._pods = pods
        self._claims = PbsTasks(inspector)
        self._schedulers = (*(Scheduler("custom", re.compile(f"(?:{p})$")) for p in patterns), *SCHEDULERS)
        self._table = ProcessTable(procfs)
        self._hosts: set[str] = set()
        self._next_search = self._next_scan = self._searched_at = self._found_at = -math.inf
        self._search = self._last = _Walk()
        self._found = FoundJobs()
        self._lock = threading.Lock()  # glances come from another thread
        self._without_cgroups: list[Job] = []
        self._unrecognised: dict[str, int] = {}

    def find(self, now: float) -> FoundJobs:
        with self._lock:
            self._found = self._find(now)
            return self._found

    def has_news(self, now: float) -> bool:
        """Whether `find` would give something else than it last did."""
        next_search = (
            math.inf if self._search.homes else self._next_search
        )  # another home can wait for a sample
        is_due = now >= max(min(next_search, self._next_scan), self._found_at + GLANCE_PAUSE)
        if not is_due and not self._pods.is_waiting and self._last.stamps.hold():
            return False
        with self._lock:
            return self._find(now) != self._found

    def _find(self, now: float) -> FoundJobs:
        self._found_at = now
        in_cgroups = self._jobs_in_cgroups(now)
        jobs = [job for job in in_cgroups if job.scheduler is not KUBERNETES]
        jobs += self._pods.group([job for job in in_cgroups if job.scheduler is KUBERNETES], now)
        # A node runs one batch scheduler, so any job of one shows that its layout is known.
        if any(not job.scheduler.hosts_others for job in jobs):
            self._without_cgroups, self._unrecognised = [], {}
        elif now >= self._next_scan:
            self._scan_processes(now)
        jobs += self._without_cgroups
        return FoundJobs(tuple(jobs[:MOST_JOBS]), self._unrecognised, max(0, len(jobs) - MOST_JOBS))

    def _jobs_in_cgroups(self, now: float) -> list[Job]:
        is_due = now >= self._next_search
        if is_due and (now >= self._searched_at + SELDOM_SECONDS or not self._search.stamps.hold()):
            search = self._search = self._walk(self._tree.roots, thorough=True)
            self._searched_at = now
            # A pod with Slurm inside is not a job: the Slurm jobs in it are.
            self._hosts = {
                path for path in search.jobs if any(home.startswith(f"{path}/") for home in search.homes)
            }
        walk = self._walk(self._search.homes, thorough=False)
        if is_due:
            pause = min(self._search.directories / DIRECTORIES_PER_SECOND, LONGEST_PAUSE)
            pause = LONGEST_PAUSE if self._search.homes else pause
            self._next_search = now + (SETTLED_PAUSE if self._has_batch_home else pause)
        # With cgroup v1 a job has one cgroup under each controller.
        jobs: dict[tuple[str, str], Job] = {}
        for path, (scheduler, name, inode) in sorted(walk.jobs.items()):
            if path not in self._hosts:
                earlier = jobs.get((scheduler.name, name), Job(scheduler, name, inode))
                steps = earlier.steps.union(
                    e.name for e in (walk.list(path) if scheduler.step_prefix else ())
                )
                jobs[scheduler.name, name] = Job(
                    scheduler, name, earlier.run, (*earlier.cgroups, path), steps=steps
                )
        self._last = walk
        return list(jobs.values())

    def _walk(self, tops: Iterable[str], thorough: bool) -> _Walk:
        walk = _Walk()
        queue = [(top, False) for top in tops]
        seen = {top for top, _ in queue}
        for parent, in_home in queue:
            for entry in walk.list(parent):
                walk.directories += 1
                path = entry.path
                if path in seen or walk.directories > MOST_DIRECTORIES:
                    continue
                if job := self._job_at(path):
                    walk.jobs[path] = (*job, entry.inode())
                    if not in_home:
                        walk.homes.add(parent)
                    if thorough and job[0].hosts_others and self._is_trusted(entry):
                        queue.append((path, False))
                elif self._is_trusted(entry):
                    if is_home := self._is_home(path):
                        walk.homes.add(path)
                    # Between searches, a home that is an ordinary slice is listed but not descended.
                    if thorough or in_home or self._is_home(parent):
                        queue.append((path, in_home or is_home or not thorough))
        return walk

    def _is_home(self, path: str) -> bool:
        return any(scheduler.home.search(path) for scheduler in self._schedulers)

    def _job_at(self, path: str) -> tuple[Scheduler, str] | None:
        for scheduler in self._schedulers:
            match = scheduler.job.search(path)
            if match and match["id"] and (scheduler is flux.FLUX or "/user.slice/" not in path):
                return scheduler, scheduler.tidy_id(as_text(match["id"]))
        return None

    def _is_trusted(self, entry: os.DirEntry[str]) -> bool:
        """Users can make cgroups of any name wherever they own one, so the search never goes there."""
        if match := _USER_SLICE.search(entry.path):
            return int(match[1]) == self._flux_uid
        try:
            return entry.stat().st_uid in (0, self._tree_owner, self._flux_uid)
        except OSError:
            return False

    @property
    def _has_batch_home(self) -> bool:
        return any(
            s.home.search(home) for s in (slurm.SLURM, pbs.PBS, pbs.TORQUE) for home in self._search.homes
        )

    @cached_property
    def _tree_owner(self) -> int:
        """Root, except in a captured tree."""
        return os.stat(self._tree.roots[0]).st_uid

    @cached_property
    def _flux_uid(self) -> int | None:
        try:
            return pwd.getpwnam(flux.SERVICE_USER).pw_uid
        except KeyError:
            return None

    def _scan_processes(self, now: float) -> None:
        self._table.refresh()
        processes = self._table.processes
        has_cgroups = self._has_batch_home
        # Without cgroups, jobs must be found almost as promptly as with them.
        longest = (
            3 if any(status.name in ("slurmd", pbs.MOM) for status in processes.values()) else LONGEST_PAUSE
        )
        self._next_scan = now + (
            SELDOM_SECONDS if has_cgroups else min(len(processes) / PROCESSES_PER_SECOND, longest)
        )
        self._without_cgroups = (
            [] if has_cgroups else list(slurm.jobs_without_cgroups(self._procfs, self._table))
        )
        if not has_cgroups and (tasks := pbs.tasks(self._table)):
            self._without_cgroups += pbs.jobs_without_cgroups(self._claims.of(tasks, now), self._table)

        names = OTHER_SUPERVISORS | {name: s.name for s in reversed(SCHEDULERS) for name in s.supervisors}
        recognised = {pid for job in self._without_cgroups for pid in job.pids}
        self._unrecognised = dict(
            Counter(
                names[parent.name]
                for pid, status in processes.items()
                if status.uid and pid not in recognised
                if (parent := processes.get(status.parent)) and parent.name in names
            )
        )
        if self._unrecognised:  # it may be only a job that is starting or ending
            self._next_scan = min(self._next_scan, now + LONGEST_PAUSE)
