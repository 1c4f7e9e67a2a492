"""Who can have used a device, and which of them queue pairs can measure."""

from collections.abc import Mapping

from ibexporter.analysis.link.lane_use import LaneRequest
from ibexporter.model.hardware import Device
from ibexporter.model.records import Record
from ibexporter.model.usage import Outsider, Owner, Usage, Watch

# Lustre's driver moves all its data by sends and RDMA WRITEs, so its send queues lead outwards.
WRITING_MODULES = frozenset({"ko2iblnd"})
# With more queue pairs than this, a job is better given what the others leave than queried.
MANY_PAIRS = 1000


class JobAccess(Record, frozen=True):
    """A job, as far as it bears on who can use a device."""

    device_files: frozenset[str] = frozenset()
    can_hide: bool = False
    is_single_node: bool = False
    is_unreadable: bool = False
    # Its verdict turns on whether its own queue pairs move.
    wants_proof: bool = False
    lane_request: LaneRequest | None = None  # once its settings are known


class Owners(Record, frozen=True):
    holders: frozenset[str] = frozenset()  # the jobs that have the device open, which is not yet use
    measured: frozenset[Owner] = frozenset()
    unmeasured: frozenset[Owner] = frozenset()
    # Those of the unmeasured that no query could measure.
    hidden: frozenset[Owner] = frozenset()
    writers: frozenset[Owner] = frozenset()
    watch: Watch = Watch()
    # Another job could be among them, but for its word that it has one node.
    rests_on_hint: bool = False
    # Without RDMA netlink, nothing shows who else there is.
    is_blind: bool = False
    lane_requests: Mapping[str, LaneRequest] = {}

    @property
    def everyone(self) -> frozenset[Owner]:
        return self.measured | self.unmeasured


NOBODY = Owners()


class NodeProcesses(Record, frozen=True):
    """Every process on the node that may use a device."""

    jobs: Mapping[str, JobAccess] = {}
    job_of: Mapping[int, str] = {}  # by PID
    plain_outsiders: frozenset[int] = frozenset()  # processes outside any job that are known not to hide
    hiding_outsiders: frozenset[int] = frozenset()  # those that are known to


def find_owners(
    device: Device, usage: Usage | None, population: NodeProcesses, can_measure: bool, counts_bytes: bool
) -> Owners:
    jobs, job_of = population.jobs, population.job_of
    opened = {
        job_id: files
        for job_id, job in jobs.items()
        if (files := job.device_files.intersection(device.files))
    }
    if not usage:
        unreadable = [Outsider.UNREADABLE] * any(job.is_unreadable for job in jobs.values())
        blind: frozenset[Owner] = frozenset([*opened, *unreadable])
        return Owners(frozenset(opened), unmeasured=blind, hidden=blind, is_blind=True) if blind else NOBODY

    holders = frozenset(opened).union(job_of[pid] for pid in usage.holders if pid in job_of)
    processes: dict[int, Owner] = {pid: job_of.get(pid, Outsider.NO_JOB) for pid in usage.users if pid}
    hidden = _hidden(device, usage, population, processes, opened, holders)
    everyone = {*processes.values(), *hidden, *[Outsider.KERNEL] * bool(usage.modules)}
    if not can_measure:
        hidden = everyone
    # A single-node job sends nothing to peers. That is a hint, so it never outweighs what can be measured.
    alone = {owner for owner in hidden if isinstance(owner, str) and jobs[owner].is_single_node}
    excused = alone if any(isinstance(owner, str) for owner in everyone - alone) else set()
    everyone, hidden = everyone - excused, hidden - excused

    if not any(isinstance(owner, str) for owner in everyone):
        # No job has a stake in how these are split.
        return Owners(holders, unmeasured=frozenset(everyone if len(everyone) < 2 else [Outsider.NO_JOB]))
    unmeasured = hidden or (_left_out(everyone, processes, usage, jobs) if counts_bytes else set())
    measured = frozenset(everyone - unmeasured)
    # A process outside any job counts as hidden until it has been read. Its first query need not wait for that.
    unread = processes.keys() - job_of.keys() - population.plain_outsiders - population.hiding_outsiders
    watched = {
        pid: owner for pid, owner in processes.items() if owner in measured or (can_measure and pid in unread)
    }
    return Owners(
        holders,
        measured,
        frozenset(unmeasured),
        frozenset(hidden),
        frozenset([Outsider.KERNEL] * (usage.modules <= WRITING_MODULES)),
        Watch(watched, Outsider.KERNEL in measured, is_everyone=not unmeasured),
        rests_on_hint=bool(excused),
        lane_requests={
            owner: lane_request
            for owner in everyone
            if isinstance(owner, str) and (lane_request := jobs[owner].lane_request)
        },
    )


def _hidden(
    device: Device,
    usage: Usage,
    population: NodeProcesses,
    processes: Mapping[int, Owner],
    opened: Mapping[str, frozenset[str]],
    holders: frozenset[str],
) -> set[Owner]:
    # PSM has a device file of its own, and makes nothing that verbs would track.
    hidden: set[Owner] = {
        job for job, files in opened.items() if not all(f.startswith("uverbs") for f in files)
    }
    if 0 in usage.users:  # a protection domain that names nobody could be any holder's
        hidden.update(holders or [Outsider.NO_JOB])
    if device.allows_hiding:
        for pid, owner in processes.items():
            if (
                population.jobs[owner].can_hide
                if isinstance(owner, str)
                else pid not in population.plain_outsiders
            ):
                hidden.add(owner)
    return hidden


def _left_out(
    everyone: set[Owner], processes: Mapping[int, Owner], usage: Usage, jobs: Mapping[str, JobAccess]
) -> set[Owner]:
    """Where nobody hides, one owner need not be queried: it gets what the others cannot have moved."""
    if len(everyone) == 1:
        return everyone
    pairs = {owner: 0 for owner in everyone if isinstance(owner, str)}
    for pid, owner in processes.items():
        if isinstance(owner, str) and owner in pairs:
            pairs[owner] += usage.users[pid]
    largest = max(sorted(pairs), key=pairs.__getitem__)
    if pairs[largest] > MANY_PAIRS or (len(pairs) == 1 and not jobs[largest].wants_proof):
        return {largest}
    return set()
