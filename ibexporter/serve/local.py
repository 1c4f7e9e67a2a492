"""Answers the commands on a Unix socket, with one line of JSON each way. The kernel says who is asking."""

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

# A question holds little more than a job's ID.
LARGEST_QUESTION_BYTES = 4096
# A client that neither asks nor reads loses its connection after this long.
TIMEOUT_SECONDS = 5
# The limit is for each user, so that one user's flood leaves the others their answers.
MOST_CONNECTIONS_PER_USER = 32

# This is `struct ucred`: a process ID, a user ID and a group ID.
_CREDENTIALS = struct.Struct("=iII")


class LocalServer:
    def __init__(self, store: Store, freshen: Callable[[], Awaitable[None]]) -> None:
        self._store = store
        self._freshen = freshen
        self._connections: Counter[int] = Counter()

    async def start(self, listener: socket.socket) -> asyncio.Server:
        return await asyncio.start_unix_server(
            self._serve, sock=listener, limit=LARGEST_QUESTION_BYTES, backlog=256
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        _, uid, _ = _CREDENTIALS.unpack(credentials)
        self._connections[uid] += 1
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):  # A timeout is an OSError.
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    writer.write(msgspec.json.encode(await self._answer(reader, uid)) + b"\n")
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._connections -= Counter([uid])
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, uid: int) -> Answer:
        if self._connections[uid] > MOST_CONNECTIONS_PER_USER:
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
