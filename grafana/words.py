"""Codes in words, taken from the exporter. As value mappings they need no series, so they outlast the job."""

from collections.abc import Mapping
from typing import Any

from ibexporter.analysis.link.health import NOTICES, PROBLEMS
from ibexporter.diagnoses.causes import BY_CODE
from ibexporter.diagnoses.findings.kinds import KINDS
from ibexporter.diagnoses.requests import FAULTS
from ibexporter.model.snapshot import UNKNOWN_REASONS
from ibexporter.model.verdicts import GRAVITY, Verdict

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
RANKED_VERDICTS = {str(rank): VERDICTS[verdict] for rank, verdict in enumerate(GRAVITY, start=1)}

CAUSES = {code: rule.summary + " (Inferred.)" * bool(rule.confirm) for code, rule in BY_CODE.items()}
FIXES = {
    code: rule.fix + f" To confirm: {rule.confirm}" * bool(rule.confirm) for code, rule in BY_CODE.items()
}
FINDINGS = {code: kind.summary for code, kind in KINDS.items()}
LINK_PROBLEMS = {code: (text, "yellow" if code in NOTICES else "red") for code, text in PROBLEMS.items()}

# Everything that can be wrong with a job, by `label:code`: what it is, the fix, and who can make it.
TROUBLES = (
    {f"cause:{code}": (CAUSES[code], FIXES[code], rule.actor) for code, rule in BY_CODE.items()}
    | {f"finding:{code}": (kind.summary, kind.fix, kind.actor) for code, kind in KINDS.items()}
    | {
        f"fault:{code}": (text, "Correct the setting. `ibexporter job ID` names it.", "user")
        for code, text in FAULTS.items()
    }
    | {
        f"reason:{code}": ("The verdict was unknown for a time.", text, "operator")
        for code, text in UNKNOWN_REASONS.items()
    }
)


def mappings(words: Words) -> list[Any]:
    results = {
        value: {"text": word} if isinstance(word, str) else {"text": word[0], "color": word[1]}
        for value, word in words.items()
    }
    return [{"type": "value", "options": results}]
