"""Takes a job and its last reading, and returns a new reading of its processes, owner and hints.

This runs on a worker, because a job's processes can make it hang.
"""

import os
import pwd
import threading
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import asdict, replace

from ibexporter import config
from ibexporter.inspector.client import HelperUnreachable, Inspector
from ibexporter.kernel.cgroups import MOST_PROCESSES, CgroupTree, Members
from ibexporter.kernel.files import as_text
from ibexporter.kernel.procfs import read_status
from ibexporter.model.records import Record
from ibexporter.model.workload import Hints, JobReading, KnownProcess, Process, Runtime
from ibexporter.sampler.workers import STALE_SECONDS
from ibexporter.schedulers.base import Job, Place, Scheduler

# Ranks mostly have the same settings and libraries, or one set for each rail.
MOST_RUNTIMES = 512
# A job sets its own node lists and names, so these limits bound what it can make the daemon keep.
MOST_HOST_LISTS = 10
LONGEST_LABEL_CHARACTERS = 128
# A job's first few processes may be root's, but looking at all of them for its user would cost too much.
OWNER_PROCESSES = 8
# However many of one user's jobs are stuck, they tie up only this many threads.
MOST_READS_PER_USER = 4


class Inspected(Record, frozen=True):
    # The reading is None if no process is left in the job. Its ID is empty until the job's is known.
    reading: JobReading | None
    postponed: bool = False


class Inspection:
    def __init__(self, tree: CgroupTree, procfs: str, inspector: Inspector, settings: config.Config) -> None:
        self._tree = tree
        self._place = Place(procfs, lambda uid: inspector.pod_name(self.settings.jobs.pod_logs, uid))
        self._inspector = inspector
        self.settings = settings
        self._lock = threading.Lock()
        # For each thread that is reading, this holds the job's user and the time at which it began.
        self._under_way: dict[int, tuple[object, float]] = {}

    def read(self, job: Job, before: JobReading, is_thorough: bool) -> Inspected:
        """A thorough reading looks again at the descriptors that were files."""
        scheduler = job.scheduler
        if job.cgroups:
            members = self._tree.members(job.cgroups, scheduler.supervisor_cgroup)
        else:
            members = Members(job.pids[:MOST_PROCESSES], is_cut_short=len(job.pids) > MOST_PROCESSES)
        if not members.pids and not members.supervisors:
            return Inspected(None)
        job_id = before.id or scheduler.resolve_id(job.name, members, self._place)
        before = replace(before, id=job_id, pids=members.pids, cgroup_ids=members.cgroup_ids, pods=job.pods)
        statuses = (read_status(self._place.procfs, pid) for pid in members.pids[:OWNER_PROCESSES])
        uid = before.uid or next((status.uid for status in statuses if status and status.uid), 0)
        # On Kubernetes, a namespace is the nearest thing to a user.
        owner = job.name.partition("/")[0] if job.pods else uid
        now = time.monotonic()
        with self._lock:
            others = [began for user, began in self._under_way.values() if user == owner]
            if len(others) >= MOST_READS_PER_USER:
                is_stuck = now - max(others) > STALE_SECONDS
                return Inspected(
                    replace(before, obstacle="processes_stuck") if is_stuck else before, postponed=True
                )
            self._under_way[threading.get_ident()] = (owner, now)
        try:
            return Inspected(self._read_processes(job, members, before, is_thorough))
        finally:
            with self._lock:
                del self._under_way[threading.get_ident()]

    def _read_processes(
        self, job: Job, members: Members, before: JobReading, is_thorough: bool
    ) -> JobReading:
        scheduler = job.scheduler
        known = {process.pid: process for process in before.processes}
        wanted = {pid: known[pid].known if pid in known else KnownProcess() for pid in members.pids}
        if is_thorough:
            wanted = {pid: KnownProcess(process.version) for pid, process in wanted.items()}
        try:
            fresh = self._inspector.read(wanted)
            trusted = Hints() if before.processes else scheduler.trusted_hints(job.name, self._place)
        except HelperUnreachable:
            return replace(before, obstacle="inspector_unreachable")
        processes = _with_runtimes([p for p in fresh if not _is_supervisor(p, scheduler)], known)

        uid = _job_uid(before.uid, processes, scheduler)
        user = before.user if uid == before.uid else _user_name(uid)
        if job.pods:  # A pod's containers choose their own users, who are not the node's.
            uid, user = 0, ""
        hints = _merge(before.hints, trusted)
        for runtime in {id(p.runtime): p.runtime for p in processes if p.runtime and p.uid == uid}.values():
            hints = _merge(hints, scheduler.hints(runtime.environment))
        owned = [process for process in processes if job.pods or uid in (process.uid, None)]
        is_first_reading = before.uid is None or (bool(job.pods) and not before.processes)
        obstacle = ""
        if owned and not any(process.readable for process in owned):
            obstacle = "no_permission"
        elif members.pids and not fresh and is_first_reading:
            obstacle = "processes_hidden"
        steps = {}
        if prefix := scheduler.step_prefix:
            steps = {pid: as_text(name).removeprefix(prefix) for pid, name in members.branches.items()}
        return replace(
            before,
            uid=uid,
            user=user,
            hints=hints,
            processes=processes,
            steps=steps,
            output=before.output or next((p.output for p in owned if p.output.startswith("/")), ""),
            is_cut_short=members.is_cut_short
            or any(p.is_cut_short or (p.readable and not p.runtime) for p in processes),
            exempt=self._is_exempt(before.id, uid, user),
            obstacle=obstacle,
        )

    def _is_exempt(self, job_id: str, uid: int | None, user: str) -> bool:
        """An exemption rests only on what the job cannot forge."""
        exempt = self.settings.exempt
        if (
            exempt.everything
            or job_id in exempt.jobs
            or (user and not {user, str(uid)}.isdisjoint(exempt.users))
        ):
            return True
        try:
            marker = os.lstat(f"{exempt.directory}/{job_id}") if exempt.directory and job_id else None
        except OSError:
            return False
        return marker is not None and marker.st_uid in (0, os.getuid())


def _job_uid(known_uid: int | None, processes: Sequence[Process], scheduler: Scheduler) -> int | None:
    """Returns the first user other than root, or else root, or None if no process is the job's own."""
    # The scheduler may start something of root's in the job, with none of the job's variables.
    own = (
        p for p in processes if p.uid or not scheduler.step_prefix or (p.runtime and p.runtime.environment)
    )
    uids = [uid for uid in (known_uid, *(process.uid for process in own)) if uid is not None]
    return next(filter(None, uids), 0) if uids else None


def _is_supervisor(process: Process, scheduler: Scheduler) -> bool:
    return process.name in scheduler.supervisors and (
        not process.uid or _user_name(process.uid) == scheduler.service_user
    )


def _with_runtimes(fresh: Sequence[Process], known: Mapping[int, Process]) -> tuple[Process, ...]:
    """Fills in the runtimes that have not changed, and makes equal ones one object."""
    distinct: list[Runtime] = []
    processes = []
    for process in fresh:
        earlier = known.get(process.pid)
        runtime = process.runtime or (
            earlier.runtime if earlier and earlier.started == process.started else None
        )
        if runtime and runtime not in distinct and len(distinct) < MOST_RUNTIMES:
            distinct.append(runtime)
        shared = next((r for r in distinct if r == runtime), None)
        is_cut_short = process.is_cut_short or bool(earlier and earlier.is_cut_short and not process.runtime)
        processes.append(replace(process, runtime=shared, is_cut_short=is_cut_short))
    return tuple(processes)


def _merge(known: Hints, seen: Hints) -> Hints:
    """Names keep their first value, so that labels stay put. Steps may cover fewer nodes than their job."""
    texts = {
        field: value or getattr(seen, field)[:LONGEST_LABEL_CHARACTERS]
        for field, value in asdict(known).items()
        if isinstance(value, str)
    }
    return Hints(
        nodes=max(known.nodes or 0, seen.nodes or 0) or None,
        host_lists=tuple(dict.fromkeys(known.host_lists + seen.host_lists))[:MOST_HOST_LISTS],
        **texts,
    )


def _user_name(uid: int | None) -> str:
    try:
        return "" if uid is None else as_text(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)
