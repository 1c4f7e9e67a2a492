"""Turns a file in exporter-toolkit's format into a TLS context, a list of users and response headers."""

import contextlib
import logging
import os
import re
import ssl
from typing import Any, Literal

from ibexporter import yaml_file
from ibexporter.config import Section
from ibexporter.errors import UsageError
from ibexporter.serve.logins import Logins

log = logging.getLogger(__name__)

TLS_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
CLIENT_AUTH = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
SETTABLE_HEADERS = (
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
)

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-6])\$[./A-Za-z0-9]{53}")


def _refuse_unsupported(section: Section, *keys: str) -> None:
    for key in keys:
        if getattr(section, key) is not None:
            raise ValueError(f"{key} is not supported; remove it")


class Tls(Section, frozen=True):
    cert_file: str = ""
    key_file: str = ""
    client_ca_file: str = ""
    cert: str = ""
    key: str = ""
    client_ca: str = ""
    client_auth_type: str = "NoClientCert"
    client_allowed_sans: tuple[str, ...] = ()
    min_version: Literal["TLS12", "TLS13"] = "TLS12"
    max_version: Literal["TLS12", "TLS13"] = "TLS13"
    prefer_server_cipher_suites: bool = True  # Go ignores this key too.
    cipher_suites: Any = None
    curve_preferences: Any = None

    def __post_init__(self) -> None:
        _refuse_unsupported(self, "cipher_suites", "curve_preferences")
        if self.client_auth_type not in CLIENT_AUTH:
            raise ValueError(
                f"client_auth_type {self.client_auth_type!r} is not supported; use one of {', '.join(CLIENT_AUTH)}"
            )
        for name in ("cert", "key"):
            if bool(getattr(self, name)) == bool(getattr(self, f"{name}_file")):
                raise ValueError(f"needs one of {name}_file and {name}")
        verifies = self.client_auth_type != "NoClientCert"
        if verifies != bool(self.client_ca or self.client_ca_file):
            raise ValueError("client_ca_file and a client_auth_type that verifies go together")
        if self.client_allowed_sans and not verifies:
            raise ValueError("client_allowed_sans needs a client_auth_type that verifies")
        if self.min_version > self.max_version:
            raise ValueError("min_version is above max_version")


class Http(Section, frozen=True):
    http2: bool = False  # The server has only HTTP/1.1, which every client falls back to.
    headers: dict[str, str] = {}

    def __post_init__(self) -> None:
        for name, value in self.headers.items():
            if name not in SETTABLE_HEADERS or not value.isprintable():
                raise ValueError(
                    f"headers: {name!r} cannot be set; these can, each on one line: {', '.join(SETTABLE_HEADERS)}"
                )


class WebConfig(Section, frozen=True):
    tls_server_config: Tls | None = None
    http_server_config: Http = Http()
    basic_auth_users: dict[str, str] = {}
    rate_limit: Any = None

    @property
    def protections(self) -> tuple[object, ...]:
        """Says which kinds of protection are on, apart from their keys and passwords."""
        tls = self.tls_server_config
        return (
            tls and tls.client_auth_type,
            tls and bool(tls.client_allowed_sans),
            bool(self.basic_auth_users),
        )

    def __post_init__(self) -> None:
        _refuse_unsupported(self, "rate_limit")
        for user, hashed in self.basic_auth_users.items():
            if not _BCRYPT.fullmatch(hashed):
                raise ValueError(f"basic_auth_users: {user!r} needs a bcrypt hash, as `htpasswd -nB` makes")


def _make_context(tls: Tls, directory: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.maximum_version = (
        TLS_VERSIONS[tls.min_version],
        TLS_VERSIONS[tls.max_version],
    )
    context.verify_mode = CLIENT_AUTH[tls.client_auth_type]

    def pem(inline: str, path: str) -> bytes:
        if not path:
            return inline.encode() + b"\n"
        with open(os.path.join(directory, path), "rb") as file:
            return file.read(yaml_file.LARGEST_FILE_BYTES) + b"\n"

    # OpenSSL takes a key only from a file. This one exists in memory alone.
    with open(os.memfd_create("certificate"), "wb", buffering=0) as chain:
        chain.write(pem(tls.cert, tls.cert_file) + pem(tls.key, tls.key_file))
        context.load_cert_chain(f"/proc/self/fd/{chain.fileno()}", password="")
    if context.verify_mode != ssl.CERT_NONE:
        context.load_verify_locations(cadata=pem(tls.client_ca, tls.client_ca_file).decode("ascii", "ignore"))
    return context


class Security:
    """Follows changes to the file and to the certificates that it names."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stamp: object = None
        self.logins = Logins({})
        self.config = WebConfig()
        self.context: ssl.SSLContext | None = None
        self._load(is_first_load=True)

    def refresh(self) -> bool:
        """Returns whether anything changed. A broken file leaves the last good settings in force."""
        if self._file_stamps() == self._stamp:
            return False
        try:
            self._load(is_first_load=False)
        except UsageError as error:
            log.error("keeping the earlier web configuration: %s", error)
            return False
        log.info("reloaded %s", self._path)
        return True

    def allows_certificate(self, certificate: dict[str, Any] | None) -> bool:
        tls = self.config.tls_server_config
        if not tls or not tls.client_allowed_sans:
            return True
        return any(
            name in tls.client_allowed_sans for _, name in (certificate or {}).get("subjectAltName", ())
        )

    def _load(self, is_first_load: bool) -> None:
        self._stamp = self._file_stamps()
        config = yaml_file.load(self._path, WebConfig)
        tls = config.tls_server_config
        # A file that is half written must not turn a protection off.
        if not is_first_load and config.protections != self.config.protections:
            raise UsageError(
                f"{self._path}: turning TLS, client certificates or passwords on or off takes a restart"
            )
        if not any(config.protections):
            log.warning("%s sets neither TLS nor passwords", self._path)
        try:
            context = _make_context(tls, os.path.dirname(self._path)) if tls else None
        except ssl.SSLError as error:
            reason = error.reason or "a file is not PEM, or the key is encrypted"
            raise UsageError(f"{self._path}: cannot use the certificate, key or CA: {reason}") from None
        except (OSError, ValueError) as error:
            raise UsageError(f"{self._path}: {error}") from None
        files_changed = tls != self.config.tls_server_config
        self.config, self.context, self.logins = config, context, Logins(config.basic_auth_users)
        if files_changed:
            self._stamp = self._file_stamps()

    def _file_stamps(self) -> list[object]:
        tls = self.config.tls_server_config
        names = filter(None, (tls.cert_file, tls.key_file, tls.client_ca_file) if tls else ())
        stamps: list[object] = []
        for path in (self._path, *(os.path.join(os.path.dirname(self._path), name) for name in names)):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                stamps.append((status.st_ino, status.st_ctime_ns, status.st_size))
        return stamps
