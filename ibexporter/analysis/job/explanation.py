"""Takes the verdict on a job's traffic and what its processes show, and gives the verdict to show, with its causes.

What could not be read turns a verdict into `unknown`, with the reason.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ibexporter.analysis.job.verdict import VerdictFigures, VerdictTracker
from ibexporter.diagnoses import causes
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.diagnoses.requests import check_requests, lane_request_of
from ibexporter.model.hardware import LaneRequest, PortId
from ibexporter.model.profile import NO_RUNTIME, Profile, library
from ibexporter.model.records import Record
from ibexporter.model.snapshot import Finding, JobState, PortState
from ibexporter.model.verdicts import Verdict
from ibexporter.model.workload import JobReading


class NodeState(Record, frozen=True):
    """The node at one sample, as far as it bears on verdicts."""

    now: float
    ports: Sequence[PortState]
    has_adapter: bool
    own_network: int
    # For each network namespace that can be read, this says whether its sockets were read in this sample.
    sockets_read: Mapping[int, bool]


class JobSample(Record, frozen=True):
    """One job at one sample, its traffic aside."""

    reading: JobReading
    profile: Profile
    opened_ports: frozenset[PortId]
    ranks: frozenset[tuple[int, int]]  # These are the ranks of the step, which may have gone a moment ago.
    have_ranks_gone: bool
    is_single_node: bool
    sockets_obstacle: str


class ExplainedVerdict(Record, frozen=True):
    verdict: Verdict = Verdict.IDLE
    unknown_reason: str = ""
    causes: tuple[Finding, ...] = ()
    figures: VerdictFigures | None = None


class Explainer:
    """Remembers what one job's ranks showed, because their verdict may come only after they have gone."""

    def __init__(self) -> None:
        self.explained = ExplainedVerdict()
        self.facts = JobFacts((), NO_RUNTIME, (), holds_device=False)
        # These are the facts of the last fallback, if some of the stack's files could not be read.
        self.incomplete_facts: JobFacts | None = None
        self.lane_request: LaneRequest | None = None
        # A link that fails or is repaired later does not change why the ranks chose TCP.
        self._ports_at_start: Sequence[PortState] | None = None
        self._ports_at_fallback: Sequence[PortState] | None = None
        self._last_inputs: tuple[object, ...] = ()

    def next_step(self) -> None:
        self._ports_at_start = self._ports_at_fallback = None

    def update(self, state: JobState, job: JobSample, traffic: VerdictTracker, node: NodeState) -> JobState:
        """Sets `explained`, and returns the state with what the job's processes show now."""
        verdict, reason = _verdict_and_reason(traffic.verdict, job, node)
        if self._ports_at_start is None and node.has_adapter:
            self._ports_at_start = node.ports
        # The rules for causes are slow, so they run only when something that they read has changed.
        inputs = (verdict, reason, job.reading, job.opened_ports, node.ports, job.ranks)
        if inputs == self._last_inputs:
            return state
        self._last_inputs = inputs

        profile, reading = job.profile, job.reading
        # Once the ranks have gone, what they showed still stands.
        is_current = not job.have_ranks_gone and (profile.ranks or not state.ranks)
        if is_current and profile.runtime is not NO_RUNTIME:
            self.facts = facts_of(profile, node.ports, bool(job.opened_ports), node.own_network)
            state = self._with_profile(state, job, node)
        elif self.facts.runtime is NO_RUNTIME:
            # Nothing is known of the ranks, but the ports alone may give a cause.
            self.facts = replace(self.facts, ports=node.ports)
        found: tuple[Finding, ...] = ()
        if verdict is Verdict.TCP_FALLBACK:
            found = self._explain_fallback(node.ports)
        elif verdict is Verdict.TCP_BY_DESIGN:
            found = causes.explain_design(self.facts)
        figures = traffic.figures if verdict is traffic.verdict else None
        self.explained = ExplainedVerdict(verdict, reason, found, figures)
        return replace(
            state,
            uid=reading.uid,
            user=reading.user,
            hints=replace(reading.hints, host_lists=()),
            output=reading.output,
            pods=reading.pods.names if reading.pods else (),
        )

    def _explain_fallback(self, ports: Sequence[PortState]) -> tuple[Finding, ...]:
        """Uses the ports as they were when the ranks chose: at their start, or else as they began to use TCP."""
        if self._ports_at_fallback is None:
            self._ports_at_fallback = ports
        explanations = []
        for earlier in (self._ports_at_start, self._ports_at_fallback):
            if earlier is not None:
                facts = replace(self.facts, ports=earlier)
                explanations.append((facts, causes.explain(facts)))
        certain = [(facts, found) for facts, found in explanations if _is_certain(found[0])]
        facts, found = (certain or explanations)[0]
        self.incomplete_facts = facts if any(file.settings is None for file in facts.runtime.files) else None
        return found

    def _with_profile(self, state: JobState, job: JobSample, node: NodeState) -> JobState:
        profile = job.profile
        opened = [port for port in node.ports if port.id in job.opened_ports]
        facts = causes.carrier(facts_of(profile, opened or node.ports, bool(opened), node.own_network))
        requested, faults = check_requests(facts)
        self.lane_request = lane_request_of(requested, facts) if profile.ranks else None
        return replace(
            state,
            stacks=profile.stacks,
            can_hide=profile.can_hide,
            ucx_avoids_devx=bool(library(profile.runtime, "libuct_ib")) and not profile.can_hide,
            ranks=max(len(profile.ranks), state.ranks),
            ranks_on_shared_memory=max(profile.ranks_on_shared_memory, state.ranks_on_shared_memory),
            requested=requested if profile.ranks else (),
            request_faults=faults if profile.ranks else (),
        )


def facts_of(profile: Profile, ports: Sequence[PortState], holds_device: bool, own_network: int) -> JobFacts:
    has_own_network = bool(profile.networks - {own_network})
    return JobFacts(profile.stacks, profile.runtime, ports, holds_device, has_own_network)


def _verdict_and_reason(by_traffic: Verdict, job: JobSample, node: NodeState) -> tuple[Verdict, str]:
    reading = job.reading
    # Past a limit, what was not read could change any verdict but these, whose TCP has been seen.
    if reading.is_cut_short and by_traffic not in (Verdict.TCP_FALLBACK, Verdict.MIXED):
        return Verdict.UNKNOWN, "too_large"
    if job.is_single_node and not reading.obstacle:
        return Verdict.LOCAL_ONLY, ""
    if obstacle := reading.obstacle or job.sockets_obstacle:
        return Verdict.UNKNOWN, obstacle
    if _has_device_in_pod(job, node):
        return Verdict.UNKNOWN, "device_in_pod"
    if by_traffic is Verdict.UNKNOWN:
        return Verdict.UNKNOWN, "traffic_unattributable"
    return by_traffic, ""


def _has_device_in_pod(job: JobSample, node: NodeState) -> bool:
    """In exclusive mode, a virtual function that is moved into a pod leaves the host's lists."""
    if not job.reading.pods or job.profile.networks <= {node.own_network}:
        return False
    return not job.profile.device_files <= {file for port in node.ports for file in port.device.files}


def _is_certain(cause: Finding) -> bool:
    return not cause.inferred and cause.code != causes.UNDETERMINED.code
