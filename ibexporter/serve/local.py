"""Answers the command line on a Unix socket. The kernel says who is asking."""

import asyncio
import contextlib
import os
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable

import msgspec

from ibexporter.metrics.store import Store
from ibexporter.views.node.answers import Answer, Question, answer

LARGEST_QUESTION = 4096
PATIENCE_SECONDS = 5
# For each user, so that one user's flood leaves the others their answers.
MOST_CONNECTIONS = 32

_CREDENTIALS = struct.Struct("=iII")


class LocalServer:
    def __init__(self, store: Store, freshen: Callable[[], Awaitable[None]]) -> None:
        self._store = store
        self._freshen = freshen
        self._connections: Counter[int] = Counter()

    async def start(self, listener: socket.socket) -> asyncio.Server:
        return await asyncio.start_unix_server(
            self._serve, sock=listener, limit=LARGEST_QUESTION, backlog=256
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        _, uid, _ = _CREDENTIALS.unpack(credentials)
        self._connections[uid] += 1
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):  # timeouts and shutdown too
                async with asyncio.timeout(PATIENCE_SECONDS):
                    writer.write(msgspec.json.encode(await self._answer(reader, uid)) + b"\n")
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._connections -= Counter([uid])
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, uid: int) -> Answer:
        if self._connections[uid] > MOST_CONNECTIONS:
            return Answer(refusal="you have too many requests open; try again")
        try:
            question = msgspec.json.decode(await reader.readline(), type=Question)
        except (ValueError, msgspec.DecodeError):
            return Answer(refusal="the request is malformed or too long")
        self._store.note_viewer()
        await self._freshen()
        # The daemon's own user can read all that it knows anyway. In its container, that is who asks.
        caller = 0 if uid == os.getuid() else uid
        return answer(question, self._store.snapshot, caller, self._store.job_labels, self._store.age)
