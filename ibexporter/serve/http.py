"""Answers HTTP from the latest snapshot: `/metrics`, the node's page and the health endpoints."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from importlib import resources

import msgspec
from aiohttp import web
from prometheus_client.exposition import gzip_accepted

from ibexporter.metrics.exposition import choose_format
from ibexporter.metrics.store import Store, Variant
from ibexporter.serve.logins import Login
from ibexporter.serve.security import Security
from ibexporter.views.node import overview
from ibexporter.views.node.recent_rates import RecentRates

# A node has a few real clients. A higher limit would let a flood take more memory and descriptors.
MOST_CONNECTIONS = 256
# This is longer than the slowest usual scrape interval, so that Prometheus keeps its connection.
IDLE_SECONDS = 130
# A TLS handshake gets as long as Prometheus gives a whole scrape by default.
HANDSHAKE_SECONDS = 10
# An older snapshot fails the health check. A lower limit would have a busy node's daemon restarted.
UNHEALTHY_SECONDS = 30
# From this many ports and jobs on, encoding would hold up the event loop, so it is worth a thread.
THREADED_PORTS_AND_JOBS = 32
# A client that is refused waits this long, so that its retries cost next to nothing.
REFUSAL_SECONDS = 0.5

PAGE_FILES = (
    "index.html",
    "page.css",
    "page.js",
    "plots.js",
    "words.js",
    "uplot/uPlot.iife.min.js",
    "uplot/uPlot.min.css",
)
CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}

# aiohttp logs a traceback for each malformed request, which any client could fill the journal with.
_request_log = logging.getLogger("ibexporter.malformed-requests")
_request_log.addFilter(
    lambda record: not record.exc_info or "aiohttp" not in type(record.exc_info[1]).__module__
)


@lru_cache(maxsize=32)
def _negotiate(accept: str, accept_encoding: str) -> tuple[Variant, dict[str, str]]:
    variant = Variant(choose_format(accept), gzip_accepted(accept_encoding))
    headers = {"Content-Type": variant.form.content_type}
    if variant.compressed:
        headers["Content-Encoding"] = "gzip"
    return variant, headers


class HttpServer:
    def __init__(
        self,
        store: Store,
        freshen: Callable[[], Awaitable[None]],
        recent_rates: RecentRates,
        security: Security | None,
    ) -> None:
        self._store = store
        self._freshen = freshen
        self._recent_rates = recent_rates
        self._security = security
        self._server = web.Server(
            self._handle_securely if security else self._handle,
            access_log=None,
            logger=_request_log,
            keepalive_timeout=IDLE_SECONDS,
            lingering_time=0,
        )
        self._accepting: list[asyncio.Task[None]] = []
        # The connection that has gone longest without a request comes first.
        self._connections: dict[web.RequestHandler, socket.socket] = {}
        self._setups: set[asyncio.Task[None]] = set()
        # These addresses failed a handshake within the last REFUSAL_SECONDS.
        self._failed_handshakes: set[str] = set()

    def start(self, listeners: Sequence[socket.socket]) -> None:
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in listeners]

    async def stop(self) -> None:
        for task in (*self._accepting, *self._setups):
            task.cancel()
        self._server.pre_shutdown()
        await self._server.shutdown(timeout=1)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                connection, (address, *_) = await loop.sock_accept(listener)
            except OSError:  # The process is out of descriptors.
                self._drop_idlest(len(self._connections) // 2)
                await asyncio.sleep(0.1)
                continue
            self._drop_idlest(MOST_CONNECTIONS - 1)
            handler = self._server()
            self._connections[handler] = connection
            setup = asyncio.create_task(self._set_up(handler, connection, address))
            self._setups.add(setup)
            setup.add_done_callback(self._setups.discard)
            await asyncio.sleep(0)  # A flood of connections must not keep the loop from serving.

    def _drop_idlest(self, most: int) -> None:
        """Keeps at most `most` connections, so that slow and half-open clients cannot lock a scraper out."""
        self._connections = {handler: s for handler, s in self._connections.items() if s.fileno() >= 0}
        while len(self._connections) > most:
            handler = next(iter(self._connections))
            connection = self._connections.pop(handler)
            if handler.transport:
                handler.transport.abort()
            else:
                _abort_handshake(connection)

    async def _set_up(self, handler: web.RequestHandler, connection: socket.socket, address: str) -> None:
        if address in self._failed_handshakes:
            await asyncio.sleep(REFUSAL_SECONDS)
        # Each connection gets the settings of the moment, which is how certificates rotate.
        context: ssl.SSLContext | None = self._security.context if self._security else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: handler,
                connection,
                ssl=context,
                ssl_handshake_timeout=HANDSHAKE_SECONDS if context else None,
            )
        except OSError:
            connection.close()
            if address not in self._failed_handshakes:
                self._failed_handshakes.add(address)
                asyncio.get_running_loop().call_later(
                    REFUSAL_SECONDS, self._failed_handshakes.discard, address
                )

    def drop_connections(self) -> None:
        """Makes every client connect again, and so meet the current TLS settings."""
        self._server.pre_shutdown()

    async def _handle_securely(self, request: web.BaseRequest) -> web.StreamResponse:
        assert self._security
        if (refusal := await _refusal(self._security, request)) is not None:
            await asyncio.sleep(REFUSAL_SECONDS)
        response = await self._handle(request) if refusal is None else refusal
        response.headers.update(self._security.config.http_server_config.headers)
        return response

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if connection := self._connections.pop(request.protocol, None):
            self._connections[request.protocol] = connection
        store, path = self._store, request.path
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="Only GET is allowed.\n", headers={"Allow": "GET, HEAD"})
        if path == "/metrics":
            variant, headers = _negotiate(
                request.headers.get("Accept", ""), request.headers.get("Accept-Encoding", "")
            )
            store.note_scraper(variant, request.remote)
            await self._freshen()
            body = store.ready_body(variant)
            if not body:
                is_small = len(store.snapshot.ports) + len(store.snapshot.jobs) < THREADED_PORTS_AND_JOBS
                body = store.body(variant) if is_small else await asyncio.to_thread(store.body, variant)
            return web.Response(body=body, headers=headers)
        if path in ("/-/healthy", "/-/ready"):
            if store.age > UNHEALTHY_SECONDS:
                return web.Response(status=503, text="Sampling has stopped.\n")
            return web.Response(text="OK\n")
        if path == "/overview.json":
            store.note_viewer()
            await self._freshen()
            return _json(overview.summarise(store.snapshot, store.job_labels, store.age))
        if path == "/plots.json":
            after = request.query.get("after", "")
            return _json(self._recent_rates.after(int(after) if after.isdecimal() and len(after) < 19 else 0))
        if (name := path[1:] or "index.html") in PAGE_FILES:
            page = (resources.files("ibexporter.serve") / "page" / name).read_bytes()
            content_type = CONTENT_TYPES[name.rpartition(".")[2]]
            return web.Response(body=page, content_type=content_type, charset="utf-8", headers=PAGE_HEADERS)
        return web.Response(status=404, text="Not found. Metrics are at /metrics.\n")


async def _refusal(security: Security, request: web.BaseRequest) -> web.Response | None:
    if not security.allows_certificate(request.get_extra_info("peercert")):
        return web.Response(status=403, text="This client certificate is not allowed.\n")
    login = await security.logins.check(request.headers.get("Authorization", ""), request.remote)
    if login is Login.TOO_MANY:
        return web.Response(status=429, text="Too many wrong passwords from this address. Try again later.\n")
    if login is Login.WRONG:
        return web.Response(status=401, text="Unauthorized.\n", headers={"WWW-Authenticate": "Basic"})
    return None


def _json(value: object) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value),
        content_type="application/json",
        headers={"Cache-Control": "no-store"},
    )


def _abort_handshake(connection: socket.socket) -> None:
    """The handshake then fails, and `_set_up` closes the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
