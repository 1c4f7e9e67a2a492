"""The evidence that the rules look at, and what a rule is."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ibexporter.analysis.job import profile
from ibexporter.model.snapshot import PortState
from ibexporter.model.workload import Runtime

USER, OPERATOR = "user", "operator"


@dataclass(frozen=True)
class Case:
    stacks: Sequence[str]
    runtime: Runtime
    ports: Sequence[PortState]
    holds_device: bool

    def get(self, variable: str) -> str:
        return self.runtime.environment.get(variable, "").strip()

    def show(self, *variables: str) -> str:
        """The settings as the user would have typed them."""
        return " ".join(f"{name}={shlex.quote(self.get(name))}" for name in variables if self.get(name))

    def library(self, pattern: str) -> str:
        return profile.library(self.runtime, pattern)

    def uses(self, *stacks: str) -> bool:
        return any(stack in self.stacks for stack in stacks)

    @property
    def uses_mpi(self) -> bool:
        return self.uses(profile.OPEN_MPI, profile.INTEL_MPI, profile.MPICH, profile.MVAPICH)

    @property
    def uses_nccl(self) -> bool:
        return self.uses(profile.NCCL, profile.RCCL)

    @property
    def active(self) -> list[PortState]:
        return [port for port in self.ports if port.link.active]

    @property
    def drivers(self) -> list[str]:
        return sorted({port.device.driver for port in self.active})

    @property
    def has_mellanox(self) -> bool:
        return any(driver.startswith("mlx") for driver in self.drivers)

    def port_names(self) -> str:
        return ", ".join(f"{port.id.device}:{port.id.number}" for port in self.active)


@dataclass(frozen=True)
class Rule:
    code: str
    summary: str
    # The evidence, as a sentence, if the rule applies.
    test: Callable[[Case], str | None]
    fix: str
    actor: str = USER
    commands: Callable[[Case], Sequence[str]] = lambda case: ()
    # A rule that reasons from what is absent. Only the first such counts, and only if no other rule applies.
    is_inference: bool = False


def rule(
    summary: str,
    fix: str,
    actor: str = USER,
    commands: Callable[[Case], Sequence[str]] = lambda case: (),
    is_inference: bool = False,
) -> Callable[[Callable[[Case], str | None]], Rule]:
    """Makes a rule of a test. The function's name is the cause's code, which users rely on."""
    return lambda test: Rule(test.__name__, summary, test, fix, actor, commands, is_inference)


def unset(*variables: str) -> Callable[[Case], Sequence[str]]:
    return lambda case: ["unset " + " ".join(name for name in variables if case.get(name))]


def selects(setting: str, name: str) -> bool:
    """Whether a comma-separated list, which a leading ^ negates, lets `name` through. An empty one does."""
    return not setting or (name in setting.removeprefix("^").split(",")) != setting.startswith("^")
