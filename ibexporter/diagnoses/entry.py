"""Defines the one kind of entry that the catalogue holds, and the finding that a rule makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ibexporter.model.snapshot import Finding

USER = "user"
OPERATOR = "operator"

Severity = Literal["bad", "warn", "note"]


@dataclass(frozen=True)
class Diagnosis:
    """Its words hold for any job, so they may be shown to anyone. What is private goes in a finding's evidence."""

    code: str
    summary: str
    fix: str
    actor: str = USER
    commands: tuple[str, ...] = ()  # These lines to paste are right wherever the diagnosis holds.
    confirm: str = ""  # A diagnosis that is always inferred names the command that would confirm it.
    severity: Severity = "warn"
    condition: str = ""  # The manual prints this, to say exactly when the rule applies.

    @property
    def summary_and_fix(self) -> str:
        return f"{self.summary} {self.fix}".strip()

    def found(
        self, evidence: str, commands: Sequence[str] = (), confirm: str = "", actor: str = "", fix: str = ""
    ) -> Finding:
        """Makes a finding. What a rule passes for one job takes the place of the entry's own."""
        confirm = confirm or self.confirm
        lines = tuple(commands or self.commands)
        return Finding(
            self.code, evidence, fix or self.fix, actor or self.actor, lines, bool(confirm), confirm
        )


def by_code(*entries: Diagnosis) -> dict[str, Diagnosis]:
    return {entry.code: entry for entry in entries}
