"""Codes in words, taken from the exporter. As value mappings they need no series, so they outlast the job."""

from collections.abc import Mapping
from typing import Any

from ibexporter.diagnoses import catalogue
from ibexporter.diagnoses.entry import Diagnosis
from ibexporter.model.verdicts import BY_SEVERITY, Verdict

Words = Mapping[str, str | tuple[str, str]]  # by value: its text, or its text and colour

VERDICTS = {
    Verdict.TCP_FALLBACK: ("Fell back to TCP", "red"),
    Verdict.MIXED: ("Partly on TCP", "orange"),
    Verdict.RDMA: ("On RDMA", "green"),
    Verdict.TCP_BY_DESIGN: ("TCP by design", "blue"),
    Verdict.UNKNOWN: ("Unknown", "yellow"),
    Verdict.LOCAL_ONLY: ("Within one node", "purple"),
    Verdict.IDLE: ("Idle", "text"),
}
# As recording.yml numbers them.
RANKED_VERDICTS = {str(rank): VERDICTS[verdict] for rank, verdict in enumerate(BY_SEVERITY, start=1)}


def _summary(entry: Diagnosis) -> str:
    return f"{entry.summary} (Inferred.)" if entry.confirm else entry.summary


def _fix(entry: Diagnosis) -> str:
    return f"{entry.fix} To confirm: {entry.confirm}" if entry.confirm else entry.fix


CAUSES = {code: _summary(entry) for code, entry in catalogue.CAUSES.items()}
FIXES = {code: _fix(entry) for code, entry in catalogue.CAUSES.items()}
FINDINGS = {code: entry.summary for code, entry in catalogue.FINDINGS.items()}
LINK_PROBLEMS = {
    code: (entry.summary, "red" if entry.severity == "bad" else "yellow")
    for code, entry in catalogue.PORT_PROBLEMS.items()
}

# This has everything that can be wrong with a job, by `label:code`: what it is, the fix, and who can make it.
_TABLES = {"cause": catalogue.CAUSES, "finding": catalogue.FINDINGS, "fault": catalogue.REQUEST_FAULTS}
TROUBLES = {
    f"{label}:{code}": (_summary(entry), _fix(entry), entry.actor)
    for label, entries in _TABLES.items()
    for code, entry in entries.items()
} | {
    f"reason:{code}": ("The verdict was unknown for a time.", entry.summary_and_fix, entry.actor)
    for code, entry in catalogue.UNKNOWN_REASONS.items()
}


def mappings(words: Words) -> list[Any]:
    results = {
        value: {"text": word} if isinstance(word, str) else {"text": word[0], "color": word[1]}
        for value, word in words.items()
    }
    return [{"type": "value", "options": results}]
