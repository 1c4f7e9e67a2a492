"""Finds who can have used a device, and which of them queue pairs can measure.

The device's protection domains and the node's processes go in. `Owners` comes out, with what the sampler
should query.
"""

from collections.abc import Mapping

from ibexporter.model.hardware import Device, LaneRequest
from ibexporter.model.records import Record
from ibexporter.model.usage import Outsider, Owner, Usage, Watch

# Lustre's driver moves all its data by sends and RDMA WRITEs, so its send queues lead outwards.
WRITING_MODULES = frozenset({"ko2iblnd"})
# With more queue pairs than this, a job is better given what the others leave than queried.
MOST_QUERIED_PAIRS = 1000


class JobAccess(Record, frozen=True):
    """A job, as far as it bears on who can use a device."""

    device_files: frozenset[str] = frozenset()
    can_hide: bool = False
    is_single_node: bool = False
    is_unreadable: bool = False
    # The job's verdict depends on whether its own queue pairs move.
    wants_proof: bool = False
    lane_request: LaneRequest | None = None  # This is None until the job's settings are known.


class Owners(Record, frozen=True):
    """Those who can have used a device. An owner is measured if its queue pairs are queried."""

    # These jobs have the device open, which does not show that they use it.
    holders: frozenset[str] = frozenset()
    measured: frozenset[Owner] = frozenset()
    unmeasured: frozenset[Owner] = frozenset()
    # No query could measure these. They are among the unmeasured.
    hidden: frozenset[Owner] = frozenset()
    # These never READ, so their send queues count sent packets and their receive queues received ones.
    writers: frozenset[Owner] = frozenset()
    watch: Watch = Watch()
    # A job was ruled out only because it says that it has one node.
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
    job_of: Mapping[int, str] = {}  # The keys are PIDs.
    # These processes outside any job are known not to hide their queue pairs, and known to hide them.
    plain_outsiders: frozenset[int] = frozenset()
    hiding_outsiders: frozenset[int] = frozenset()


def find_owners(
    device: Device, usage: Usage | None, node: NodeProcesses, can_measure: bool, counts_bytes: bool
) -> Owners:
    jobs, job_of = node.jobs, node.job_of
    opened = {
        job_id: files
        for job_id, job in jobs.items()
        if (files := job.device_files.intersection(device.files))
    }
    if not usage:
        return _without_netlink(frozenset(opened), jobs)

    holders = frozenset(opened).union(job_of[pid] for pid in usage.holders if pid in job_of)
    processes: dict[int, Owner] = {pid: job_of.get(pid, Outsider.NO_JOB) for pid in usage.users if pid}
    hidden = _hidden(device, usage, node, processes, opened, holders)
    everyone = {*processes.values(), *hidden}
    if usage.modules:
        everyone.add(Outsider.KERNEL)
    if not can_measure:
        hidden = everyone
    # A single-node job sends nothing to peers. That is a hint, so it never outweighs what can be measured.
    single_node = {owner for owner in hidden if isinstance(owner, str) and jobs[owner].is_single_node}
    ruled_out = single_node if any(isinstance(owner, str) for owner in everyone - single_node) else set()
    everyone, hidden = everyone - ruled_out, hidden - ruled_out

    if not any(isinstance(owner, str) for owner in everyone):
        # No job is among the owners, so dividing their bytes is not worth any queries.
        return Owners(holders, unmeasured=frozenset(everyone if len(everyone) < 2 else [Outsider.NO_JOB]))
    unmeasured = hidden
    if not hidden and counts_bytes:
        unmeasured = _not_worth_querying(everyone, processes, usage, jobs)
    measured = frozenset(everyone - unmeasured)
    # A process outside any job counts as hidden until it has been read. Its first query need not wait for that.
    unread = processes.keys() - job_of.keys() - node.plain_outsiders - node.hiding_outsiders
    watched = {
        pid: owner for pid, owner in processes.items() if owner in measured or (can_measure and pid in unread)
    }
    return Owners(
        holders,
        measured=measured,
        unmeasured=frozenset(unmeasured),
        hidden=frozenset(hidden),
        writers=frozenset([Outsider.KERNEL]) if usage.modules <= WRITING_MODULES else frozenset(),
        watch=Watch(watched, Outsider.KERNEL in measured, is_everyone=not unmeasured),
        rests_on_hint=bool(ruled_out),
        lane_requests={
            owner: lane_request
            for owner in everyone
            if isinstance(owner, str) and (lane_request := jobs[owner].lane_request)
        },
    )


def _without_netlink(holders: frozenset[str], jobs: Mapping[str, JobAccess]) -> Owners:
    """Any job that has the device open may have used it, and none can be measured."""
    hidden: frozenset[Owner] = holders
    if any(job.is_unreadable for job in jobs.values()):
        hidden |= {Outsider.UNREADABLE}
    return Owners(holders, unmeasured=hidden, hidden=hidden, is_blind=True) if hidden else NOBODY


def _hidden(
    device: Device,
    usage: Usage,
    node: NodeProcesses,
    processes: Mapping[int, Owner],
    opened: Mapping[str, frozenset[str]],
    holders: frozenset[str],
) -> set[Owner]:
    # PSM has a device file of its own, and makes nothing that verbs would track.
    hidden: set[Owner] = {
        job for job, files in opened.items() if not all(f.startswith("uverbs") for f in files)
    }
    if 0 in usage.users:  # A protection domain that names no process could be any holder's.
        hidden.update(holders or [Outsider.NO_JOB])
    if device.allows_hiding:
        for pid, owner in processes.items():
            can_hide = (
                node.jobs[owner].can_hide if isinstance(owner, str) else pid not in node.plain_outsiders
            )
            if can_hide:
                hidden.add(owner)
    return hidden


def _not_worth_querying(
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
    if pairs[largest] > MOST_QUERIED_PAIRS or (len(pairs) == 1 and not jobs[largest].wants_proof):
        return {largest}
    return set()
