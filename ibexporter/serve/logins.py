"""Checks passwords. bcrypt is slow on purpose, so a client that keeps failing must not keep it busy."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

MOST_REMEMBERED = 1024
# One address's failures may take this share of a core, once it has had its free tries.
FAILURES_SHARE, FREE_TRIES = 0.002, 10


class Login(Enum):
    RIGHT = "right"
    WRONG = "wrong"
    TOO_MANY = "too many"


class _Debt(NamedTuple):
    paid_at: float = 0
    next_try: float = 0


class Logins:
    """For one list of users."""

    def __init__(self, users: Mapping[str, str]) -> None:
        self._users = users
        self._right: set[bytes] = set()
        self._wrong: set[bytes] = set()
        self._debts: dict[object, _Debt] = {}
        self._checking = asyncio.Lock()

    async def check(self, authorization: str, address: object) -> Login:
        digest = hashlib.sha256(authorization.encode(errors="replace")).digest()
        if known := self._known(digest, address):
            return known
        async with self._checking:
            if known := self._known(digest, address):  # by a check that went before
                return known
            is_right, cost = await asyncio.to_thread(self._timed_check, authorization)
        digests = self._right if is_right else self._wrong
        if len(digests) >= MOST_REMEMBERED:
            digests.clear()
        digests.add(digest)
        if not is_right:
            self._charge(address, cost / FAILURES_SHARE)
        return Login.RIGHT if is_right else Login.WRONG

    def _known(self, digest: bytes, address: object) -> Login | None:
        if not self._users or digest in self._right:
            return Login.RIGHT
        if digest in self._wrong:
            return Login.WRONG
        return Login.TOO_MANY if time.monotonic() < self._debts.get(address, _Debt()).next_try else None

    def _charge(self, address: object, seconds: float) -> None:
        paid_at = max(self._debts.pop(address, _Debt()).paid_at, time.monotonic()) + seconds
        self._debts[address] = _Debt(paid_at, paid_at - (FREE_TRIES - 1) * seconds)
        if len(self._debts) > MOST_REMEMBERED:
            del self._debts[next(iter(self._debts))]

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
