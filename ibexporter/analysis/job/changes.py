"""Takes the jobs' views of each sample, and gives what has changed since the sample before, and why."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from ibexporter.analysis.job.verdict import VerdictFigures
from ibexporter.model.records import Record
from ibexporter.model.snapshot import JobState, JobView


class JobChange(Record, frozen=True):
    """A job has a new verdict, or has gained or lost a cause or a finding."""

    job_id: str
    subject: str  # This is `verdict`, `cause` or `finding`.
    before: str  # This is empty for a cause or finding that has just come.
    after: str  # This is empty for a cause or finding that has just gone.
    figures: VerdictFigures | None = None  # Only a verdict that rests on traffic has these.
    evidence: str = ""

    def __str__(self) -> str:
        # A job chooses the text of its evidence, so it is quoted and cannot forge a line of the log.
        line = f"job {self.job_id!r}: {self.subject} {self.before or 'none'} -> {self.after or 'none'}"
        if self.figures:
            line += f": {self.figures}"
        if self.evidence:
            line += f": {self.evidence!r}"
        return line


class ChangeDetector:
    def __init__(self, figures_of: Callable[[str], VerdictFigures | None]) -> None:
        self._figures_of = figures_of
        self._states: Mapping[str, JobState] = {}

    def update(self, views: Iterable[JobView]) -> list[JobChange]:
        changes: list[JobChange] = []
        states = {}
        for view in views:
            state = states[view.state.id] = view.state
            earlier = self._states.get(state.id)
            # A job's state is the same object for as long as nothing in it changes.
            if state is not earlier:
                changes += self._compare(earlier or JobState(state.id, state.scheduler, 0), view)
        self._states = states
        return changes

    def _compare(self, earlier: JobState, view: JobView) -> Iterator[JobChange]:
        state = view.state
        before, after = _verdict_name(earlier), _verdict_name(state)
        if before != after:
            yield JobChange(state.id, "verdict", before, after, self._figures_of(state.id))
        causes = {cause.code: cause.evidence for cause in state.causes}
        yield from _came_and_went(state.id, "cause", [cause.code for cause in earlier.causes], causes)
        evidence = {finding.code: finding.evidence for finding in view.findings}
        findings = {code: evidence.get(code, "") for code in state.findings}
        yield from _came_and_went(state.id, "finding", list(earlier.findings), findings)


def _verdict_name(state: JobState) -> str:
    return f"{state.verdict} ({state.unknown_reason})" if state.unknown_reason else str(state.verdict)


def _came_and_went(
    job_id: str, subject: str, earlier: list[str], evidence_by_code: Mapping[str, str]
) -> Iterator[JobChange]:
    for code in earlier:
        if code not in evidence_by_code:
            yield JobChange(job_id, subject, before=code, after="")
    for code, evidence in evidence_by_code.items():
        if code not in earlier:
            yield JobChange(job_id, subject, before="", after=code, evidence=evidence)
