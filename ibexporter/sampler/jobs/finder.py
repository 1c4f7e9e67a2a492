"""Finds every scheduler's jobs in the cgroup tree or, failing that, in the process table.

A *home* is a cgroup under which a scheduler makes its jobs' cgroups. Known homes are listed at every call.
A *search* of the whole tree finds new homes, and a *scan* of all processes finds jobs without cgroups.
Those two cost more, so each has a timer.
"""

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
from ibexporter.sampler.timer import Timer
from ibexporter.schedulers import SCHEDULERS, flux, pbs, slurm
from ibexporter.schedulers.base import FoundJobs, Job, Scheduler
from ibexporter.schedulers.kubernetes import KUBERNETES

# Each job adds series to every scrape, so jobs beyond this number are only counted.
MOST_JOBS = 1024
# This limit bounds the time that one walk of the cgroup tree can take.
MOST_DIRECTORIES = 20_000
# The pause after a search or a scan grows with its size, which keeps its cost about the same on any node.
DIRECTORIES_PER_SECOND = 20
PROCESSES_PER_SECOND = 100
# However large the node is, a first job should not go unseen for longer than this.
LONGEST_PAUSE_SECONDS = 10
# Where a scheduler runs without cgroups, a scan must find its jobs almost as promptly as a listing would.
SCHEDULER_SCAN_SECONDS = 3
# A glance must stay cheap, so it starts a search or a scan only this long after jobs were last looked for.
GLANCE_PAUSE_SECONDS = 3
# A node runs one batch scheduler. Once its home is known, others are seldom looked for.
SETTLED_PAUSE_SECONDS = 60
# A tree that seems unchanged, and the processes of a node whose jobs have cgroups, rarely show anything new.
SELDOM_SECONDS = 600

# Only a configured cgroup pattern can recognise the jobs of these schedulers.
OTHER_SUPERVISORS = {"sge_shepherd": "gridengine", "condor_starter": "htcondor"}

_USER_SLICE = re.compile(r"/user\.slice/user-(\d+)\.slice$")


@dataclass
class _Walk:
    # Each job's cgroup path leads to its scheduler, its name and its inode.
    jobs: dict[str, tuple[Scheduler, str, int]] = field(default_factory=dict)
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
        self._pbs_tasks = PbsTasks(inspector)
        self._schedulers = (*(Scheduler("custom", re.compile(f"(?:{p})$")) for p in patterns), *SCHEDULERS)
        self._table = ProcessTable(procfs)
        self._hosting_pods: set[str] = set()
        self._searches = Timer()
        self._unchanged_searches = Timer()
        self._scans = Timer()
        self._glance_finds = Timer()
        self._last_search = self._last_listing = _Walk()
        self._found = FoundJobs()
        self._lock = threading.Lock()  # Glances come from another thread.
        self._without_cgroups: list[Job] = []
        self._unrecognised: dict[str, int] = {}

    def find(self, now: float) -> FoundJobs:
        with self._lock:
            self._found = self._find(now)
            return self._found

    def has_news(self, now: float) -> bool:
        """Whether `find` would give something else than it last did."""
        # Once one home is known, the search for another can wait for a sample.
        is_search_due = not self._last_search.homes and self._searches.has_run_out(now)
        is_due = (is_search_due or self._scans.has_run_out(now)) and self._glance_finds.has_run_out(now)
        if not is_due and not self._pods.is_waiting and self._last_listing.stamps.hold():
            return False
        with self._lock:
            return self._find(now) != self._found

    def _find(self, now: float) -> FoundJobs:
        self._glance_finds.restart(now, GLANCE_PAUSE_SECONDS)
        in_cgroups = self._jobs_in_cgroups(now)
        jobs = [job for job in in_cgroups if job.scheduler is not KUBERNETES]
        jobs += self._pods.group([job for job in in_cgroups if job.scheduler is KUBERNETES], now)
        # A node runs one batch scheduler, so any job of one shows that its layout is known.
        if any(not job.scheduler.hosts_others for job in jobs):
            self._without_cgroups, self._unrecognised = [], {}
        elif self._scans.has_run_out(now):
            self._scan_processes(now)
        jobs += self._without_cgroups
        return FoundJobs(tuple(jobs[:MOST_JOBS]), self._unrecognised, max(0, len(jobs) - MOST_JOBS))

    def _jobs_in_cgroups(self, now: float) -> list[Job]:
        is_due = self._searches.has_run_out(now)
        if is_due and (self._unchanged_searches.has_run_out(now) or not self._last_search.stamps.hold()):
            search = self._last_search = self._walk(self._tree.roots, thorough=True)
            self._unchanged_searches.restart(now, SELDOM_SECONDS)
            # A pod with Slurm inside is not a job: the Slurm jobs in it are.
            self._hosting_pods = {
                path for path in search.jobs if any(home.startswith(f"{path}/") for home in search.homes)
            }
        walk = self._walk(self._last_search.homes, thorough=False)
        if is_due:
            self._searches.restart(now, self._search_pause_seconds())
        # With cgroup v1 a job has one cgroup under each controller.
        jobs: dict[tuple[str, str], Job] = {}
        for path, (scheduler, name, inode) in sorted(walk.jobs.items()):
            if path not in self._hosting_pods:
                earlier = jobs.get((scheduler.name, name), Job(scheduler, name, inode))
                steps = earlier.steps
                if scheduler.step_prefix:
                    steps = steps.union(entry.name for entry in walk.list(path))
                jobs[scheduler.name, name] = Job(
                    scheduler, name, earlier.run, (*earlier.cgroups, path), steps=steps
                )
        self._last_listing = walk
        return list(jobs.values())

    def _search_pause_seconds(self) -> float:
        if self._has_batch_home:
            return SETTLED_PAUSE_SECONDS
        if self._last_search.homes:
            return LONGEST_PAUSE_SECONDS
        return min(self._last_search.directories / DIRECTORIES_PER_SECOND, LONGEST_PAUSE_SECONDS)

    def _walk(self, tops: Iterable[str], thorough: bool) -> _Walk:
        """A thorough walk enters every trusted directory. Any other stays within the homes."""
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
            s.home.search(home)
            for s in (slurm.SLURM, pbs.PBS, pbs.TORQUE)
            for home in self._last_search.homes
        )

    @cached_property
    def _tree_owner(self) -> int:
        """The owner is root, except in a captured tree."""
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
        if self._has_batch_home:
            pause: float = SELDOM_SECONDS
        else:
            has_scheduler = any(status.name in ("slurmd", pbs.MOM) for status in processes.values())
            longest = SCHEDULER_SCAN_SECONDS if has_scheduler else LONGEST_PAUSE_SECONDS
            pause = min(len(processes) / PROCESSES_PER_SECOND, longest)
        self._scans.restart(now, pause)
        self._without_cgroups = []
        if not self._has_batch_home:
            self._without_cgroups += slurm.jobs_without_cgroups(self._procfs, self._table)
            if tasks := pbs.tasks(self._table):
                job_ids = self._pbs_tasks.job_ids(tasks, now)
                self._without_cgroups += pbs.jobs_without_cgroups(job_ids, self._table)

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
        # An unrecognised process may only belong to a job that is starting or ending.
        if self._unrecognised:
            self._scans.restart(now, min(pause, LONGEST_PAUSE_SECONDS))
