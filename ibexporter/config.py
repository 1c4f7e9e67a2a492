"""The sections of the optional configuration file, with their defaults and the checks of their values."""

import ipaddress
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

JobLabel = Literal["user", "account", "name"]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


def _check_pattern(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(f"(?:{pattern})")
    except re.error as error:
        raise ValueError(f"{key}: {pattern!r} is not a regular expression: {error.msg}") from None


class Devices(Section, frozen=True):
    include: str = ".*"
    exclude: str = ""

    def __post_init__(self) -> None:
        _check_pattern("include", self.include)
        _check_pattern("exclude", self.exclude)

    def wants(self, name: str) -> bool:
        return bool(re.fullmatch(self.include, name)) and not re.fullmatch(self.exclude, name)


class Sampling(Section, frozen=True):
    traffic_seconds: Annotated[float, Meta(ge=0.1, le=1)] = 1
    counters_seconds: Annotated[float, Meta(ge=1, le=3600)] = 15
    quiet_counters_seconds: Annotated[float, Meta(ge=1, le=3600)] = 60
    queue_pairs_per_second: Annotated[int, Meta(ge=0, le=100_000)] = 200


class Jobs(Section, frozen=True):
    labels: tuple[JobLabel, ...] = ()
    cgroup_patterns: tuple[str, ...] = ()
    pod_logs: str = "/var/log/pods"

    def __post_init__(self) -> None:
        for pattern in self.cgroup_patterns:
            if "id" not in _check_pattern("cgroup_patterns", pattern).groupindex:
                raise ValueError(f"cgroup_patterns: {pattern!r} needs a group (?P<id>...) for the job's ID")


class Peers(Section, frozen=True):
    subnets: tuple[str, ...] = ()
    name_templates: tuple[str, ...] = ()
    service_ports: tuple[Annotated[int, Meta(ge=1, le=65535)], ...] = ()

    def __post_init__(self) -> None:
        for subnet in self.subnets:
            ipaddress.ip_network(subnet, strict=False)
        for template in self.name_templates:
            if template.count("{node}") != 1:
                raise ValueError(f"name_templates: {template!r} needs {{node}} once")


class Exempt(Section, frozen=True):
    users: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    directory: str = ""
    everything: bool = False


class Prometheus(Section, frozen=True):
    url: str = ""
    cluster: str = ""
    tenant: str = ""
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    username: str = ""
    password_file: str = ""
    bearer_token_file: str = ""

    def __post_init__(self) -> None:
        if bool(self.username) != bool(self.password_file):
            raise ValueError("username and password_file go together")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")


class Kubernetes(Section, frozen=True):
    """A daemon that runs in a pod needs none of these keys."""

    url: str = ""
    node: str = ""
    token_file: str = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    ca_file: str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"

    def __post_init__(self) -> None:
        if self.url and not re.fullmatch(r"https://[\w.:\[\]-]+/?", self.url):
            raise ValueError(f"url: {self.url!r} is not of the form https://host:port")


class Config(Section, frozen=True):
    devices: Devices = Devices()
    sampling: Sampling = Sampling()
    jobs: Jobs = Jobs()
    peers: Peers = Peers()
    exempt: Exempt = Exempt()
    kubernetes: Kubernetes = Kubernetes()
    prometheus: Prometheus = Prometheus()
