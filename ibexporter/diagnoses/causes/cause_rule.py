"""Joins a cause's entry to its rule: a job's facts go in, and a finding or None comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ibexporter.diagnoses.entry import OPERATOR, USER, Diagnosis
from ibexporter.diagnoses.facts import Commands, JobFacts
from ibexporter.model.snapshot import Finding

# A test returns its evidence, as a sentence, if the cause applies.
Test = Callable[[JobFacts], str | None]


@dataclass(frozen=True, kw_only=True)
class Rule(Diagnosis):
    test: Test
    commands_for: Commands = lambda facts: ()
    # A rule that is only sometimes an inference returns its confirming command from here.
    doubt: Callable[[JobFacts], str] = lambda facts: ""
    # Where this holds, the user's own commands would not be enough.
    needs_operator: Callable[[JobFacts], bool] = lambda facts: False

    def apply(self, facts: JobFacts) -> Finding | None:
        if not (evidence := self.test(facts)):
            return None
        confirm = self.confirm or self.doubt(facts)
        if self.needs_operator(facts):
            return self.found(evidence, confirm=confirm, actor=OPERATOR)
        return self.found(evidence, self._commands(facts), confirm)

    def _commands(self, facts: JobFacts) -> Sequence[str]:
        """Where only the environment is wrong, the settings in the site's files should come back into force."""
        runtime = facts.runtime
        kept = {name: value for name, value in runtime.environment.items() if not facts.file_of(name)}
        by_files_alone = replace(facts, runtime=replace(runtime, environment=kept))
        if kept != runtime.environment and not self.test(by_files_alone):
            facts = replace(facts, runtime=replace(runtime, files=()))
        return self.commands_for(facts)


def rule(
    summary: str,
    fix: str,
    actor: str = USER,
    commands: Commands = lambda facts: (),
    confirm: str = "",
    doubt: Callable[[JobFacts], str] = lambda facts: "",
    needs_operator: Callable[[JobFacts], bool] = lambda facts: False,
) -> Callable[[Test], Rule]:
    """Makes a rule of a test. The function's name is the cause's code, which users rely on."""
    return lambda test: Rule(
        test.__name__,
        summary,
        fix,
        actor,
        confirm=confirm,
        severity="bad",
        test=test,
        commands_for=commands,
        doubt=doubt,
        needs_operator=needs_operator,
    )
