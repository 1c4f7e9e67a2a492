"""Asks Prometheus, or anything that speaks its query API. Each failure is one line that names the cause."""

import base64
import http.client
import json
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from ibexporter import config, tls
from ibexporter.errors import UsageError
from ibexporter.model.records import Record

# A query over a large cluster's month is slow, but a person should not wait on a dead server for longer.
TIMEOUT_SECONDS = 60
# This only keeps a wrong URL, or a broken server, from filling the memory.
LARGEST_ANSWER_BYTES = 1 << 29


class Row(Record, frozen=True, gc=False):
    metric: dict[str, str]
    value: tuple[float, float] = (0, 0)
    values: list[tuple[float, float]] = []

    def __getitem__(self, label: str) -> str:
        return self.metric.get(label, "")


class _Data(Record, frozen=True):
    result: list[Row] = []


class _Answer(Record, frozen=True):
    status: str
    data: _Data = _Data()
    error: str = ""


class Query(NamedTuple):
    expression: str
    at: float
    # A query with a step is for the range from `start` to `at`.
    start: float = 0
    step: float = 0


def quote(text: str) -> str:
    """Returns the text as a PromQL string."""
    return json.dumps(text, ensure_ascii=False)


def literal(text: str) -> str:
    """Returns a regular expression that matches only this text."""
    return re.sub(r"[][\\.+*?()|{}^$]", r"\\\g<0>", text)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A login page is no answer, and must not get the password."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


def _read_secret(key: str, path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise UsageError(f"prometheus.{key}: {path}: {error.strerror}") from None


def _tls(settings: config.Prometheus) -> ssl.SSLContext:
    try:
        context = tls.client_context(settings.ca_file)
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file or None, password="")
    except OSError as error:
        files = " or ".join(filter(None, (settings.ca_file, settings.cert_file, settings.key_file)))
        raise UsageError(f"prometheus: cannot use {files}: {error.strerror}") from None
    return context


class Client:
    def __init__(
        self, settings: config.Prometheus, token: str = "", timeout_seconds: float = TIMEOUT_SECONDS
    ) -> None:
        try:
            parts = urllib.parse.urlsplit(settings.url if "//" in settings.url else f"http://{settings.url}")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError("the Prometheus URL is not of the form http://HOST:PORT or https://HOST/PATH")
        # Without the password, since messages show it. People paste the address of the page that they are on.
        path = re.sub(r"(/(graph|query|api/v1))?/*$", "", parts.path)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self._timeout_seconds = timeout_seconds
        self._headers = {"X-Scope-OrgID": settings.tenant} if settings.tenant else {}
        if parts.username:
            self._log_in(urllib.parse.unquote(parts.username), urllib.parse.unquote(parts.password or ""))
        elif token or settings.bearer_token_file:
            token = token or _read_secret("bearer_token_file", settings.bearer_token_file)
            self._headers["Authorization"] = f"Bearer {token}"
        elif settings.username:
            self._log_in(settings.username, _read_secret("password_file", settings.password_file))
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise UsageError("the Prometheus token and tenant must each be one line of ASCII")
        # Loading the system's certificates is slow, and plain HTTP has no use for them.
        context = _tls(settings) if parts.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=context))

    def _log_in(self, user: str, password: str) -> None:
        self._headers["Authorization"] = f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"

    def ask_all(self, *queries: Query) -> list[list[Row]]:
        with ThreadPoolExecutor(len(queries)) as pool:
            return list(pool.map(self.ask, queries))

    def ask(self, query: Query) -> list[Row]:
        ranged = {"start": query.start, "end": query.at, "step": query.step}
        form = {"query": query.expression, **(ranged if query.step else {"time": query.at})}
        address = f"{self.url}/api/v1/{'query_range' if query.step else 'query'}"
        request = urllib.request.Request(address, urllib.parse.urlencode(form).encode(), self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout_seconds) as response:
                answer = _decode(response.read(LARGEST_ANSWER_BYTES))
        except urllib.error.HTTPError as error:
            raise UsageError(f"Prometheus at {self.url} {self._refusal(error)}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, ssl.SSLCertVerificationError):
                reason = f"its certificate is not trusted ({reason.verify_message}); set prometheus.ca_file"
            raise UsageError(
                f"cannot reach Prometheus at {self.url}: {getattr(reason, 'strerror', None) or reason}"
            ) from None
        if not answer or answer.status != "success":
            raise UsageError(f"{self.url} does not answer as Prometheus does; check the URL")
        return answer.data.result

    def _refusal(self, error: urllib.error.HTTPError) -> str:
        if error.code in (401, 403):
            if "Authorization" in self._headers:
                return f"refuses these credentials (HTTP {error.code})"
            return f"wants credentials (HTTP {error.code}); set prometheus.username or bearer_token_file"
        if answer := _decode(error.read(1 << 16)):
            return f"refuses the query: {answer.error[:200]}"
        moved = f", to {error.headers['Location']}" if "Location" in error.headers else ""
        return f"answers HTTP {error.code} {error.reason}{moved}"


def _decode(body: bytes) -> _Answer | None:
    try:
        return msgspec.json.decode(body, type=_Answer, strict=False)  # numbers come as strings
    except msgspec.DecodeError:
        return None
