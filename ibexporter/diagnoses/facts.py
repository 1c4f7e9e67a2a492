"""Holds the facts about a job that the rules look at, and makes the lines that clear a setting."""

import re
import shlex
from collections.abc import Callable, Collection, Sequence

from ibexporter.model import profile
from ibexporter.model.hardware import PortId
from ibexporter.model.port_load import FabricUse
from ibexporter.model.records import Record
from ibexporter.model.snapshot import JobSetup, PortState
from ibexporter.model.workload import SettingsFile

# What stands for "not set", where only the environment can undo a file's setting. For the rest it is "".
DEFAULTS = {"NCCL_IB_DISABLE": "0", "UCX_TLS": "all", "UCX_NET_DEVICES": "all"}
# No value stands for "not set": NCCL tries only the network that is named, and stops if that one fails.
WITHOUT_DEFAULT = ("NCCL_NET",)
# Without one of these, a stack may use every active port.
PORT_LISTS = ("NCCL_IB_HCA", "UCX_NET_DEVICES", "MOONCAKE_DEVICE", "MC_TE_FILTERS", "MC_MS_FILTERS")


class JobFacts(JobSetup, frozen=True):
    def file_of(self, variable: str) -> SettingsFile | None:
        """The file whose setting counts, or would if the environment had none."""
        return next((file for file in self.runtime.files if variable in (file.settings or ())), None)

    def source(self, variable: str) -> tuple[str, str]:
        """The value that the stack goes by, and the file and line that it comes from, if any."""
        exported, file = self.runtime.environment.get(variable), self.file_of(variable)
        if file and file.settings:
            value, line = file.settings[variable]
            # Launchers copy their files' settings into the environment.
            if file.overrides or exported in (None, value):
                return value, f"{file.path}:{line}"
        return (exported or "").strip(), ""

    def get(self, variable: str) -> str:
        return self.source(variable)[0]

    def numeral(self, variable: str) -> str:
        """The value of a setting that takes a number. NCCL ignores what follows one, such as a comment."""
        value = self.get(variable)
        start = re.match(r"\s*(-?(?:0[xX][0-9a-fA-F]+|[0-9]+))", value)
        return start[1] if start and variable.startswith("NCCL_") else value

    def show(self, *variables: str) -> str:
        """The settings as the user would have typed them."""
        sources = ((name, *self.source(name)) for name in variables)
        return " ".join(
            f"{name}={shlex.quote(value)}" + (f" (from {place})" if place else "")
            for name, value, place in sources
            if value
        )

    def library(self, pattern: str) -> str:
        return profile.library(self.runtime, pattern)

    def carries(self, pattern: str) -> str:
        """A library that is loaded, and that the data can go through."""
        path = self.library(pattern)
        name = path.rpartition("/")[2]
        has_plugin = self.uses_nccl and self.library("lib[nr]ccl-net")
        if (self.uses_nccl or self.uses(profile.MOONCAKE)) and not self.uses_mpi and not has_plugin:
            # Mooncake uses no other layer, and NCCL only by a plugin. UCX may run beside them.
            return path if self.uses(profile.UCX) and name.startswith("libuc") else ""
        links_both = self.library("libucp") and self.library("libfabric")
        if not (links_both and self.uses_mpi) or self.uses(profile.OPEN_MPI):
            return path
        # MPICH's family starts only one of the two, which then loads its modules.
        has_ucx = self.library("libuct_")
        if name.startswith("libfabric"):
            return path if not has_ucx or self.library(r"lib\w+-fi\.so") else ""
        return path if has_ucx or not name.startswith("libucp") else ""

    def uses(self, *stacks: str) -> bool:
        return any(stack in self.stacks for stack in stacks)

    @property
    def uses_mpi(self) -> bool:
        return self.uses(profile.OPEN_MPI, profile.INTEL_MPI, profile.MPICH, profile.MVAPICH)

    @property
    def uses_nccl(self) -> bool:
        return self.uses(profile.NCCL, profile.RCCL)

    @property
    def mpi(self) -> str:
        return self.library("libmpi") or "a statically linked MPI"

    @property
    def active(self) -> list[PortState]:
        return [port for port in self.ports if port.link.active]

    @property
    def drivers(self) -> list[str]:
        return sorted({port.device.driver for port in self.active})

    @property
    def has_mellanox(self) -> bool:
        return any(driver.startswith("mlx") for driver in self.drivers)

    @property
    def is_soft_roce(self) -> bool:
        return self.drivers == ["rxe"]

    @property
    def may_open_device(self) -> bool:
        files = self.runtime.device_files
        return files is None or any(files.values())

    def names_only_dead_ports(self, is_named: Callable[[PortState], bool]) -> bool:
        """Such a setting is right, and the other ports may lead to another network."""
        return any(map(is_named, self.ports)) and not any(map(is_named, self.active))

    def port_names(self) -> str:
        return ", ".join(f"{port.id.device}:{port.id.number}" for port in self.active)


class JobOnFabric(Record, frozen=True):
    """This is what the rules for findings look at: a running job, and the ports' recent loads."""

    id: str
    facts: JobFacts
    fabric: FabricUse
    ranks: int
    used_ports: Collection[PortId]
    has_resources: bool  # It has a protection domain on some device.
    avoids_fabric: bool  # NVLink reaches all of its peers.
    file_bytes_per_second: float | None  # This is None until its file I/O has been read for a whole window.


Commands = Callable[[JobFacts], Sequence[str]]


def clear(*variables: str) -> Commands:
    """The lines that give these variables their defaults, as far as that is safe."""
    return lambda facts: [line for name in variables if facts.get(name) and (line := _clearing(facts, name))]


def _clearing(facts: JobFacts, name: str) -> str:
    # InfiniBand beside Ethernet is two networks, and NCCL stops if a connection mixes them.
    if name in PORT_LISTS and len({port.info.link_layer for port in facts.active}) > 1:
        return ""
    if not (file := facts.file_of(name)):
        return f"unset {name}"
    # Unsetting the variable would leave the file's setting in force.
    return "" if file.overrides or name in WITHOUT_DEFAULT else f"export {name}={DEFAULTS.get(name, '')}"


def selects(setting: str, name: str) -> bool:
    """Whether a comma-separated list, which a leading ^ negates, lets `name` through. An empty one does."""
    return not setting or (name in setting.removeprefix("^").split(",")) != setting.startswith("^")
