"""Takes a recording's header and samples, and gives copies with pseudonyms for all that names a person or a site."""

from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import cache, partial
from typing import IO, Any

from msgspec.structs import replace

from ibexporter.analysis.tcp.peers import Site
from ibexporter.config import Peers
from ibexporter.diagnoses.catalogue import UNKNOWN_REASONS
from ibexporter.kernel import allowlist
from ibexporter.model.hardware import Device, DeviceReading, Link, PortId, PortInfo, PortReading
from ibexporter.model.hostlist import HostList
from ibexporter.model.networking import Address, NetworkReading, Socket
from ibexporter.model.profile import WORLD_SIZES
from ibexporter.model.readings import Readings, SourceStatus
from ibexporter.model.usage import QueuePair, Usage, Watch
from ibexporter.model.workload import Activity, Hints, JobReading, Pods, Process, Runtime, SettingsFile
from ibexporter.recording.codec import SHARED_RECORDS, fields_of
from ibexporter.recording.file_format import Header, RecordingReader, RecordingWriter
from ibexporter.recording.pseudonyms import Pseudonyms

Replacer = Callable[[Any], Any]

# The other variables that the sampler reads only name the job, and their values are left out.
KEPT_VARIABLES = frozenset(
    [
        *allowlist.TRANSPORT_VARIABLES,
        *(name.decode() for name in allowlist.MARKER_VARIABLES),
        *(name for pair in WORLD_SIZES for name in pair),
    ]
)


def keep(value: Any) -> Any:
    """For text that comes from the kernel, a driver or ibexporter itself."""
    return value


def each(replacer: Replacer) -> Replacer:
    return lambda items: type(items)(map(replacer, items))


def keys_and_values(for_key: Replacer, for_value: Replacer) -> Replacer:
    return lambda mapping: {for_key(key): for_value(value) for key, value in mapping.items()}


class Anonymiser:
    def __init__(self, peers: Peers, host_names: Collection[str]) -> None:
        """`host_names` are all that the recording holds, since a node list comes before the names that it matches."""
        self._pseudonyms = Pseudonyms()
        site = Site(peers)
        self._nodes_of_host = {name: set(site.node_names(name)) for name in sorted(host_names) if name}
        # The originals are held, because Python would give their IDs to others.
        self._copies: dict[int, tuple[object, object]] = {}
        self.rules = self._make_rules()

    def _make_rules(self) -> dict[type, dict[str, Replacer]]:
        """This is the allow-list: text in a field that is not named here stops the recording."""
        new = self._pseudonyms
        words, address, job_id = cache(new.words), new.address, new.job_id

        def named(kind: str) -> Replacer:
            return partial(new.name, kind)

        def kept(*fields: str) -> dict[str, Replacer]:
            return dict.fromkeys(fields, keep)

        return {
            Header: {"node": named("node"), "kernel": _kernel_version},
            Peers: {
                "subnets": each(lambda subnet: str(new.subnet(subnet))),
                "name_templates": lambda _: (),  # `_host_list` has applied them.
            },
            Readings: {
                "present": each(words),
                "excluded": each(words),
                "outsiders": partial(self._copy_once, keys_and_values(keep, self.copy)),
                "names": keys_and_values(address, named("host")),
                "activities": keys_and_values(job_id, self.copy),
                **kept("unrecognised"),
            },
            SourceStatus: {
                "device": words,
                "error": lambda text: text if text in UNKNOWN_REASONS else new.error(text),
                **kept("name"),
            },
            Device: {
                "name": words,
                "guid": named("guid"),
                "card_guid": named("guid"),
                **kept("driver", "board_id", "firmware_version", "hca_type", "files"),
                **kept("pci_address", "physical_function", "numa_node"),
            },
            DeviceReading: kept("counters"),
            PortId: {"device": words, **kept("number")},
            PortInfo: {"guid": named("guid"), "netdevs": each(words), **kept("link_layer")},
            PortReading: kept("counters", "saturated", "lanes_status"),
            Link: kept("generation"),
            Usage: kept("modules"),
            QueuePair: kept("kernel_owner"),
            Watch: {
                "processes": keys_and_values(keep, lambda who: job_id(who) if isinstance(who, str) else who)
            },
            NetworkReading: {"addresses": keys_and_values(address, self.copy)},
            Address: {"interface": words, "subnet": cache(new.subnet)},
            Socket: {"uid": new.uid, "local": address, "remote": address},
            JobReading: {
                "id": job_id,
                "uid": new.uid,
                "user": named("user"),
                "steps": keys_and_values(keep, words),
                "output": new.path,
                **kept("scheduler", "obstacle"),
            },
            Hints: {
                "host_lists": each(cache(self._host_list)),
                "name": named("name"),
                "account": named("account"),
                "partition": named("partition"),
                "array_id": job_id,
            },
            Pods: {"names": each(named("pod"))},
            Process: {"name": new.program, "uid": new.uid, "output": new.path, **kept("devices")},
            Activity: kept("state"),
            Runtime: {
                "environment": partial(_environment, words),
                "mapped": each(new.mapped),
                "threads": lambda names: tuple(name for name in names if name in allowlist.THREAD_NAMES),
                **kept("device_files"),
            },
            SettingsFile: {
                "path": new.path,
                "settings": partial(_settings, lambda setting: (words(setting[0]), setting[1])),
                **kept("prefix"),
            },
        }

    def copy(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | Enum):
            return value
        if isinstance(value, SHARED_RECORDS):
            return self._copy_once(self._copy_record, value)
        if fields_of(type(value)):  # type: ignore[arg-type]
            return self._copy_record(value)
        if isinstance(value, Mapping):
            return keys_and_values(self.copy, self.copy)(value)
        if isinstance(value, list | tuple | frozenset):
            return each(self.copy)(value)
        raise TypeError(f"no rule says how to anonymise a field that holds {type(value).__name__}")

    def _copy_once(self, replacer: Replacer, value: object) -> object:
        """The same object gives the same copy, by which the analysis knows that nothing has changed."""
        if id(value) not in self._copies:
            self._copies[id(value)] = value, replacer(value)
        return self._copies[id(value)][1]

    def _copy_record(self, record: Any) -> Any:
        kind: Any = type(record)
        rules = self.rules.get(kind, {})
        names = (field.attribute for field in fields_of(kind))
        return kind(**{name: rules.get(name, self.copy)(getattr(record, name)) for name in names})

    def _host_list(self, text: str) -> str:
        """Lists the recorded hosts that matched. Its ranges cannot stay, since a name's digits may be an address."""
        hosts = HostList([text])
        if not hosts:
            return ""
        matching = [
            name for name, nodes in self._nodes_of_host.items() if any(node in hosts for node in nodes)
        ]
        # A list that matches no recorded host must still rule the others out.
        others = self._pseudonyms.name("others", text)
        return ",".join([*(self._pseudonyms.name("host", name) for name in matching), others])


def write_anonymous(original: IO[bytes], file: IO[bytes]) -> None:
    """Copies a recording. The original is read twice: first for its host names, and then to be copied."""

    def from_start() -> RecordingReader:
        original.seek(0)
        return RecordingReader(original, "the recording")

    host_names = {name for readings in from_start().samples() for name in readings.names.values()}
    reader = from_start()
    anonymiser = Anonymiser(reader.header.peers, host_names)
    writer = RecordingWriter(file, replace(anonymiser.copy(reader.header), is_anonymous=True))
    for readings in reader.samples():
        writer.add(anonymiser.copy(readings))
    writer.finish()


def _settings(replacer: Replacer, settings: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if settings is None:
        return None
    return {name: replacer(value) for name, value in settings.items() if name in KEPT_VARIABLES}


def _environment(words: Replacer, environment: Mapping[str, str]) -> dict[str, str]:
    """An empty environment counts as wiped, so a variable whose value is left out keeps its name."""
    kept = _settings(words, environment) or {}
    return kept | {name: "" for name in environment if name not in kept and _is_sampled(name.encode())}


def _is_sampled(variable: bytes) -> bool:
    return variable in allowlist.VARIABLES or bool(allowlist.NUMBERED_VARIABLES.fullmatch(variable))


def _kernel_version(release: str) -> str:
    """A site that builds its own kernel may put its name after the numbers."""
    return release[: len(release) - len(release.lstrip("0123456789.-"))].rstrip(".-")
