"""Whether a job's ranks have stopped exchanging data, or have never begun to."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from ibexporter.diagnoses.causes import host
from ibexporter.diagnoses.entry import OPERATOR, Diagnosis
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.diagnoses.findings.ports import RETRANSMITTING, SICK_LINK
from ibexporter.diagnoses.findings.settings import bad_gid, restriction, sparse_gids
from ibexporter.diagnoses.requests import check_requests
from ibexporter.model.hardware import PortId
from ibexporter.model.port_load import FabricUse, Load
from ibexporter.model.snapshot import Finding
from ibexporter.model.usage import QUEUE_PAIR_STATES, RTR, RTS, SQD
from ibexporter.model.workload import RankState

# From outside, a long compute phase looks like a hang. So silence must last this long, and this many of the job's
# longest pauses, where nothing else points to one.
STALL_SECONDS = 90
STALL_PAUSES = 10
# A link that failed at the same time explains the silence, so much less will do.
EXPLAINED_STALL_SECONDS = 10
EXPLAINED_STALL_PAUSES = 2
# Traffic that lasted less may only have been the job's start-up.
STEADY_SECONDS = 30
# Large jobs take minutes to connect. Where a fault fits, the shorter time will do.
CONNECT_SECONDS = 300
EXPLAINED_CONNECT_SECONDS = 40
# The ranks' activity and queue pairs are asked for this early, because reading them takes a few samples.
QUIET_SECONDS = 5
SLOW_TO_CONNECT_SECONDS = 30
# A link's fault is noticed up to a sweep before or after the traffic stops.
COINCIDENCE_SECONDS = 20
STOPPING_PROBLEMS = {
    "down": "went down",
    "no_subnet_manager": "lost its subnet manager",
    "flapping": "began to flap",
}
WHERE_THEY_WAIT = "gdb -p PID -batch -ex bt, or py-spy dump --pid PID, on a rank"

STALLED = Diagnosis(
    "stalled",
    "Steady traffic has stopped for far longer than the job's own pauses.",
    "If a link failed, have it repaired, and restart the job from its checkpoint. Otherwise see where the "
    "ranks wait.",
    severity="bad",
    condition="With a link that failed at that time: after 10 seconds, and twice its longest pause. Otherwise it is "
    "inferred, after 90 seconds and ten times its longest pause. Ranks that wait for a peer spin, so it is "
    "not inferred while all ranks sleep, while the job reads or writes 1 MB/s of files, or while storage is "
    "at work on its ports. A suspended job never gets it, and vLLM and SGLang, which spin between requests, "
    "only from a link. A job's first long compute phase looks like a hang, as does waiting for a checkpoint "
    "that another node writes. Once traffic resumes it is forgotten, and counts as a pause. A hang in which "
    "every rank sleeps is missed.",
)
NEVER_CONNECTED = Diagnosis(
    "never_connected",
    "The ranks are up, but have exchanged nothing with the job's other nodes.",
    "Any one node can hold it up, so run `ibexporter doctor` on each. Mend what is wrong, and restart the "
    "job.",
    severity="bad",
    condition="Always inferred. After 40 seconds if something fits: a dead port, a GID, a partition key, retries, queue"
    " pairs that are not ready, or a low limit on locked memory. Otherwise after five minutes in which the "
    "ranks have tried to connect and have not slept or read files, unless storage's pings may hide that. NCCL"
    " with no queue pair is taken to use NVLink alone. It is forgotten if the ranks connect.",
)
# A job with one of these gets nowhere.
STUCK_CODES = (STALLED.code, NEVER_CONNECTED.code)


class Progress:
    """Remembers when one set of ranks had traffic, and holds the rules of the two entries above."""

    def __init__(self, now: float) -> None:
        self.began = now
        self._traffic: tuple[float, float] | None = None  # the first and the last
        self._longest_pause = 0.0
        self._idle_seconds = 0.0  # of this pause, in which the ranks were suspended or asleep
        # When the ranks were last seen at all, and suspended, and with any good reason to be silent.
        self._seen_at = self._suspended_at = self._excused_at = now
        self._problems: dict[tuple[PortId, str], float] = {}  # since when

    def see_traffic(self, now: float) -> None:
        first, last = self._traffic or (now, now)
        # A night without requests says nothing of how long the job computes, and must not hide a later hang.
        self._longest_pause = max(self._longest_pause, now - last - self._idle_seconds)
        self._traffic, self._idle_seconds = (first, now), 0

    def see_ranks(self, now: float, doing: RankState, is_busy: bool) -> None:
        if doing in (RankState.SUSPENDED, RankState.ASLEEP):
            self._idle_seconds += now - self._seen_at
        if doing is RankState.SUSPENDED:
            self._suspended_at = now
        if is_busy or doing in (RankState.SUSPENDED, RankState.ASLEEP, RankState.FILE_IO):
            self._excused_at = now
        self._seen_at = now

    def has_gone_quiet(self, now: float) -> bool:
        return self._traffic is not None and now - self._traffic[1] >= QUIET_SECONDS

    def is_slow_to_connect(self, now: float) -> bool:
        return now - self.began >= SLOW_TO_CONNECT_SECONDS

    def stalled(self, now: float, facts: JobFacts, used: Collection[PortId]) -> Iterator[Finding]:
        present = ((p.id, name) for p in facts.ports for name in p.problems if name in STOPPING_PROBLEMS)
        self._problems = {key: self._problems.get(key, now) for key in present if key[0] in used}
        if not self._traffic:
            return
        first, last = self._traffic
        changes = [
            f"{port} {STOPPING_PROBLEMS[name]}"
            for (port, name), since in self._problems.items()
            if abs(since - last) <= COINCIDENCE_SECONDS
        ]
        pause = max(1, self._longest_pause)
        evidence = (
            f"It has sent nothing for {now - last:.0f} s. Its longest pause until then was {pause:.0f} s."
        )
        running, unexplained = now - max(last, self._suspended_at), now - max(last, self._excused_at)
        if changes and running >= max(EXPLAINED_STALL_SECONDS, EXPLAINED_STALL_PAUSES * pause):
            yield STALLED.found(f"{evidence} At that time, {' and '.join(changes)}.", actor=OPERATOR)
        elif last - first >= STEADY_SECONDS and unexplained >= max(STALL_SECONDS, STALL_PAUSES * pause):
            yield STALLED.found(f"{evidence} Nothing changed on this node's links.", confirm=WHERE_THEY_WAIT)

    def never_connected(
        self,
        now: float,
        facts: JobFacts,
        pids: Collection[int],
        fabric: FabricUse,
        has_sent: bool,
        has_received: bool,
    ) -> Iterator[Finding]:
        """For ranks that have received nothing, or only what may be storage's pings."""
        if now - self._suspended_at < EXPLAINED_CONNECT_SECONDS:
            return
        states = fabric.queue_pairs(pids)
        domains = [name for name, usage in fabric.usages.items() if not usage.users.keys().isdisjoint(pids)]
        suspects = _suspects(facts, domains, fabric.loads)
        is_half_made = any(state not in (RTR, RTS, SQD) for state in states)
        # Independent ranks never try to connect. UCX makes some queue pairs before it has any peer.
        has_tried = has_sent or (bool(states) and not facts.library("libuct_ib"))
        is_overdue = has_tried and not has_received and now - self._excused_at >= CONNECT_SECONDS
        if not (suspects or is_half_made or is_overdue):
            return
        waited, reach = now - self.began, _how_far(facts, domains, states)
        amount = "next to nothing" if has_received else "nothing"
        fits = f" What fits: {' '.join(suspect.evidence for suspect in suspects)}" if suspects else ""
        yield NEVER_CONNECTED.found(
            f"In {waited:.0f} s the ranks have received {amount} from the other nodes. {reach}{fits}",
            [command for suspect in suspects for command in suspect.commands],
            WHERE_THEY_WAIT,
            suspects[0].actor if suspects else "",
        )


def _how_far(facts: JobFacts, domains: Sequence[str], states: Mapping[int, int]) -> str:
    if not domains:
        return (
            "They have a device open, and no protection domain."
            if facts.holds_device
            else "They have no RDMA device open."
        )
    pairs = ", ".join(
        f"{number} in {QUEUE_PAIR_STATES.get(state, state)}" for state, number in sorted(states.items())
    )
    unready = "" if set(states) <= {RTR, RTS, SQD} else " Only those in RTR or RTS are connected."
    return f"They have a protection domain on {', '.join(domains)}, and " + (
        f"these queue pairs: {pairs}.{unready}" if pairs else "no queue pair that the kernel lists."
    )


def _suspects(facts: JobFacts, domains: Collection[str], loads: Mapping[PortId, Load]) -> list[Finding]:
    dead = [
        f"{port.id} {STOPPING_PROBLEMS[name]}."
        for port in facts.ports
        for name in port.problems
        if name in STOPPING_PROBLEMS and (port.id.device in domains or not facts.active)
    ]
    bare = [port for port in restriction(facts)[1] if port.info.gids and not port.info.has_ip_gid]
    if bare and len(bare) == len(restriction(facts)[1]):
        dead.append(f"{bare[0].id} has no GID with an IP address.")
    found = (
        SICK_LINK.found(" ".join(dead)) if dead else None,
        bad_gid(facts) or sparse_gids(facts),
        *(
            RETRANSMITTING.found(
                f"{port.id} retries in vain, as with no route, or packets over its MTU of {port.info.mtu}."
            )
            for port in facts.active
            if port.id.device in domains
            and port.id in loads
            and loads[port.id].retry_rate
            and not any(map(any, loads[port.id].owners.values()))
        ),
        *(fault for fault in check_requests(facts)[1] if fault.code.startswith(("pkey", "service"))),
        host.low_memlock.apply(facts) if facts.library("libibverbs") else None,
    )
    return [finding for finding in found if finding]
