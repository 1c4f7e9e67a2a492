"""Checks a request's `Authorization` header against the users' password hashes.

bcrypt is slow on purpose, so results are cached, and an address that keeps failing is rate-limited.
"""

import asyncio
import base64
import hashlib
import time
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

# This bounds the memory that clients can take, in cached results and in limited addresses.
MOST_CACHE_ENTRIES = 1024
# One address's failures may take this share of a core, once it has had its free tries.
FAILURES_CPU_SHARE = 0.002
# A person who mistypes a password a few times is not made to wait.
FREE_TRIES = 10


class Login(Enum):
    RIGHT = "right"
    WRONG = "wrong"
    TOO_MANY = "too many"


class _RateLimit(NamedTuple):
    """One address's leaky bucket. Each failure moves `empty_at` further into the future."""

    empty_at: float = 0
    next_try_at: float = 0


class Logins:
    """The cache holds for one list of users, so a changed list needs a new instance."""

    def __init__(self, users: Mapping[str, str]) -> None:
        self._users = users
        self._right: set[bytes] = set()
        self._wrong: set[bytes] = set()
        self._limits: dict[object, _RateLimit] = {}
        self._checking = asyncio.Lock()

    async def check(self, authorization: str, address: object) -> Login:
        digest = hashlib.sha256(authorization.encode(errors="replace")).digest()
        if known := self._without_bcrypt(digest, address):
            return known
        async with self._checking:
            # A check that held the lock meanwhile may have settled this one.
            if known := self._without_bcrypt(digest, address):
                return known
            is_right, cpu_seconds = await asyncio.to_thread(self._timed_check, authorization)
        digests = self._right if is_right else self._wrong
        if len(digests) >= MOST_CACHE_ENTRIES:
            digests.clear()
        digests.add(digest)
        if not is_right:
            self._note_failure(address, cpu_seconds / FAILURES_CPU_SHARE)
        return Login.RIGHT if is_right else Login.WRONG

    def _without_bcrypt(self, digest: bytes, address: object) -> Login | None:
        if not self._users or digest in self._right:
            return Login.RIGHT
        if digest in self._wrong:
            return Login.WRONG
        return (
            Login.TOO_MANY if time.monotonic() < self._limits.get(address, _RateLimit()).next_try_at else None
        )

    def _note_failure(self, address: object, seconds: float) -> None:
        empty_at = max(self._limits.pop(address, _RateLimit()).empty_at, time.monotonic()) + seconds
        self._limits[address] = _RateLimit(empty_at, empty_at - (FREE_TRIES - 1) * seconds)
        if len(self._limits) > MOST_CACHE_ENTRIES:
            del self._limits[next(iter(self._limits))]

    def _timed_check(self, authorization: str) -> tuple[bool, float]:
        began = time.thread_time()
        return _is_right(self._users, authorization), time.thread_time() - began


def _is_right(users: Mapping[str, str], authorization: str) -> bool:
    import bcrypt

    scheme, _, token = authorization.partition(" ")
    try:
        name, _, password = base64.b64decode(token, validate=True).partition(b":")
    except ValueError:
        return False
    hashed = users.get(name.decode(errors="replace"))
    # An unknown user takes as long as a known one, so that timing names nobody. bcrypt uses 72 bytes at most.
    matches = scheme.lower() == "basic" and bcrypt.checkpw(
        password[:72], (hashed or min(users.values())).encode()
    )
    return matches and hashed is not None
