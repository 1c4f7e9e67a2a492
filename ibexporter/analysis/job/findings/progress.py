"""Whether a job's ranks have stopped exchanging data, or have never begun to."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from ibexporter.analysis.job.causes import host
from ibexporter.analysis.job.causes.case import OPERATOR, Case
from ibexporter.analysis.job.findings import kinds
from ibexporter.analysis.job.findings.loads import Fabric, Load
from ibexporter.analysis.job.findings.settings import bad_gid, restriction, sparse_gids
from ibexporter.analysis.job.requests import check_requests
from ibexporter.model.hardware import PortId
from ibexporter.model.snapshot import Finding
from ibexporter.model.usage import QUEUE_PAIR_STATES, RTR, RTS, SQD

# From outside, a long compute phase looks like a hang. So it takes much longer where nothing else points to one.
STALL_SECONDS, STALL_PAUSES = 90, 10
EXPLAINED_STALL_SECONDS, EXPLAINED_STALL_PAUSES = 10, 2
STEADY_SECONDS = 30
CONNECT_SECONDS, EXPLAINED_CONNECT_SECONDS = 300, 40
# A link's fault is noticed up to a sweep before or after the traffic stops.
COINCIDENCE_SECONDS = 20
STOPPING_PROBLEMS = {
    "down": "went down",
    "no_subnet_manager": "lost its subnet manager",
    "flapping": "began to flap",
}
WHERE_THEY_WAIT = "gdb -p PID -batch -ex bt, or py-spy dump --pid PID, on a rank"


class Progress:
    """Of one set of ranks."""

    def __init__(self, now: float) -> None:
        self.began = now
        self._traffic: tuple[float, float] | None = None  # the first and the last
        self._longest_pause = 0.0
        self._busy_at = now
        self._problems: dict[tuple[PortId, str], float] = {}  # since when

    def see_traffic(self, now: float) -> None:
        first, last = self._traffic or (now, now)
        self._traffic, self._longest_pause = (first, now), max(self._longest_pause, now - last)

    def stalled(self, now: float, case: Case, used: Collection[PortId], is_busy: bool) -> Iterator[Finding]:
        """`is_busy`: with storage, with light messages, or with bytes that have no owner yet."""
        present = ((p.id, name) for p in case.ports for name in p.problems if name in STOPPING_PROBLEMS)
        self._problems = {key: self._problems.get(key, now) for key in present if key[0] in used}
        self._busy_at = now if is_busy else self._busy_at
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
        if changes and now - last >= max(EXPLAINED_STALL_SECONDS, EXPLAINED_STALL_PAUSES * pause):
            yield kinds.STALLED.found(f"{evidence} At that time, {' and '.join(changes)}.", actor=OPERATOR)
        elif last - first >= STEADY_SECONDS and now - max(last, self._busy_at) >= max(
            STALL_SECONDS, STALL_PAUSES * pause
        ):
            yield kinds.STALLED.found(
                f"{evidence} Nothing changed on this node's links.", confirm=WHERE_THEY_WAIT
            )

    def never_connected(
        self, now: float, case: Case, pids: Collection[int], fabric: Fabric, is_plain: bool
    ) -> Iterator[Finding]:
        """For ranks that have received nothing or, unless it `is_plain`, what may be only storage's pings."""
        loads, usages = fabric
        if (waited := now - self.began) < EXPLAINED_CONNECT_SECONDS:
            return
        states: Counter[int] = Counter()
        for usage in usages.values():
            for pid, state, number in usage.states:
                states[state] += number * (pid in pids)
        domains = [name for name, usage in usages.items() if not usage.users.keys().isdisjoint(pids)]
        suspects = _suspects(case, {port: load for port, load in loads.items() if port.device in domains})
        is_half_made = any(number and state not in (RTR, RTS, SQD) for state, number in states.items())
        if not (suspects or is_half_made) and (waited < CONNECT_SECONDS or not is_plain):
            return
        reach = _how_far(case, domains, +states)
        amount = "nothing" if is_plain else "next to nothing"
        fits = f" What fits: {' '.join(suspect.evidence for suspect in suspects)}" if suspects else ""
        yield kinds.NEVER_CONNECTED.found(
            f"In {waited:.0f} s the ranks have received {amount} from the other nodes. {reach}{fits}",
            [command for suspect in suspects for command in suspect.commands],
            WHERE_THEY_WAIT,
            suspects[0].actor if suspects else "",
        )


def _how_far(case: Case, domains: Sequence[str], states: Mapping[int, int]) -> str:
    if not domains:
        return (
            "They have a device open, and no protection domain."
            if case.holds_device
            else "They have no RDMA device open."
        )
    pairs = ", ".join(
        f"{number} in {QUEUE_PAIR_STATES.get(state, state)}" for state, number in sorted(states.items())
    )
    unready = " Only those in RTR or RTS are connected." * any(
        state not in (RTR, RTS, SQD) for state in states
    )
    return f"They have a protection domain on {', '.join(domains)}, and " + (
        f"these queue pairs: {pairs}.{unready}" if pairs else "no queue pair that the kernel lists."
    )


def _suspects(case: Case, loads: Mapping[PortId, Load]) -> list[Finding]:
    dead = [
        f"{port.id} {STOPPING_PROBLEMS[name]}."
        for port in case.ports
        for name in port.problems
        if name in STOPPING_PROBLEMS
    ]
    bare = [port for port in restriction(case)[1] if port.info.gids and not port.info.has_ip_gid]
    if bare and len(bare) == len(restriction(case)[1]):
        dead.append(f"{bare[0].id} has no GID with an IP address.")
    found = (
        kinds.SICK_LINK.found(" ".join(dead)) if dead else None,
        bad_gid(case) or sparse_gids(case),
        *(
            kinds.RETRANSMITTING.found(
                f"{port.id} retries in vain, as with no route, or packets over its MTU of {port.info.mtu}."
            )
            for port in case.active
            if port.id in loads
            and loads[port.id].retry_rate
            and not any(map(any, loads[port.id].owners.values()))
        ),
        *(fault for fault in check_requests(case)[1] if fault.code.startswith(("pkey", "service"))),
        host.low_memlock.apply(case) if case.library("libibverbs") else None,
    )
    return [finding for finding in found if finding]
