"""Replaces one name, path or address at a time, always in the same way, and keeps what the analysis reads in it."""

import errno
import hashlib
import ipaddress
import os
import re
import secrets
import string
from collections import defaultdict

from ibexporter.diagnoses.causes.openmpi import CONDA_DIRECTORIES
from ibexporter.kernel.allowlist import LIBRARIES, SHARED_MEMORY
from ibexporter.model.profile import LAUNCHERS, MPI_DIRECTORIES

# These are the words of drivers, interfaces and stacks' settings. Any other word may be a name.
PUBLIC_WORDS = frozenset("""
    all any auto default discovery none void yes no y n on off true false enable disable try
    mlx bnxt re efa hfi qib irdma erdma ionic mana hns rxe siw cxgb qedr mthca usnic ocrdma vmw pvrdma cxi rdmap
    ib roce iw opa hsn eth en em e p lo bond team br vlan veth net docker virbr rail rep smi rdma
    tcp udp sock sockets socket ssm rdssm shm sm self vader posix sysv cma knem xpmem mm loopback
    rc ud dc x v verbs srd ugni gga cuda rocm gdr copy ipc rcqp dct dcsrq dci cq srq rcsrq
    ob cm ucx uct ofi ofa openib psm opx rxm rxd tmi dapl scm ucm mcm smcuda rdmacm udcm portals libfabric aws
    loc nvl nvb pix pxb phb sys ibext gib plugin ext spcx tuner gin nvlink ascend
    batch extern interactive so cpython linux gnu aarch ibgda ibdevx
""".split())  # fmt: skip  # noqa: SIM905
# These say where software is installed, and nothing about who installed it.
PUBLIC_DIRECTORIES = frozenset("""
    usr local lib lib64 opt etc home dev shm bin share x86_64-linux-gnu aarch64-linux-gnu site-packages
    libibverbs libfabric ucx intel oneapi mpi mooncake
""".split())  # fmt: skip  # noqa: SIM905
# Such a word in a directory's name tells which MPI it holds.
_DIRECTORY_WORDS = [
    re.compile(f"(?<![a-z0-9])(?:{pattern})(?![a-z])")
    for pattern in (*MPI_DIRECTORIES.values(), *CONDA_DIRECTORIES)
]
_WORD = re.compile(f"[^ {re.escape(string.punctuation)}]+")
_NUMBER = re.compile(r"[0-9]{1,6}[a-z]?|0[xX][0-9a-fA-F]{1,4}")
# udev names an interface or a device for its slot, as in enp3s0f1np1, ibP1s2 and rdmap16s27.
_SLOT_NAME = re.compile(r"(?:en|ib|roce|iw|op|rdma)(?:(?:np|[Ppsfodvnu])[0-9]{1,5})*[Ppso]?")
# An item of a list that is a path, a URL, an IP or MAC address or a GUID is replaced as a whole.
_LOCATOR = re.compile(r"[/@]|::|[0-9]+(?:[._-][0-9]+){3}|(?:[0-9a-fA-F]{2,4}[:-]){3}|(?:[0-9a-fA-F]+:){5}")
_PLAIN_JOB_ID = re.compile(r"[0-9]{1,20}(?:_[0-9]{1,10}|\[[0-9]{0,10}\])?")
_SYSTEM_ERRORS = sorted(map(os.strerror, errno.errorcode), key=len, reverse=True)
# Linux gives the first ordinary user this ID.
FIRST_UID = 1000


class Pseudonyms:
    """Nothing that leads back from a pseudonym is ever stored."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[object, int]] = defaultdict(dict)
        self._address_key = secrets.token_bytes(32)
        self._addresses: dict[bytes, bytes] = {}

    def _number(self, kind: str, original: object) -> int:
        numbers = self._numbers[kind]
        return numbers.setdefault(original, len(numbers) + 1)

    def name(self, kind: str, text: str) -> str:
        """Gives `user1`, `user2` and so on for the kind `user`. Empty text stays empty."""
        return f"{kind}{self._number(kind, text)}" if text else ""

    def uid(self, uid: int | None) -> int | None:
        """Root stays root, since the analysis takes 0 for a socket whose owner is unknown."""
        return FIRST_UID - 1 + self._number("uid", uid) if uid else uid

    def job_id(self, text: str) -> str:
        """A number stays. Other IDs hold the name of a server, a namespace or a workload."""
        return text if _PLAIN_JOB_ID.fullmatch(text) else self.name("job", text)

    def address(self, address: bytes) -> bytes:
        """Addresses share as many leading bits as they did before, so each stays in its subnets and in no others."""
        if address not in self._addresses:
            number, width, flips = int.from_bytes(address), 8 * len(address), 0
            for length in range(width):
                prefix = f"{width} {length} {number >> (width - length)}".encode()
                flips = flips << 1 | hashlib.blake2s(prefix, key=self._address_key).digest()[0] & 1
            self._addresses[address] = (number ^ flips).to_bytes(len(address))
        return self._addresses[address]

    def subnet(self, subnet: object) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
        network = ipaddress.ip_network(str(subnet), strict=False)
        start = ipaddress.ip_address(self.address(network.network_address.packed))
        return ipaddress.ip_network(f"{start}/{network.prefixlen}", strict=False)

    def words(self, text: str) -> str:
        """For a setting's value, and for the names of the devices and interfaces that it must still match."""
        return re.sub("[^,; ]+", lambda item: self._item(item[0]), text)

    def _item(self, item: str) -> str:
        return self.name("place", item) if _LOCATOR.search(item) else _WORD.sub(self._word, item)

    def _word(self, match: re.Match[str]) -> str:
        word = match[0]
        if _NUMBER.fullmatch(word) or _SLOT_NAME.fullmatch(word):
            return word
        # The index is kept apart, so that `fast` is still the start of `fast0`.
        stem = re.sub("(?<![0-9])[0-9]{1,3}$", "", word)
        if stem.lower() in PUBLIC_WORDS:
            return word
        # The last letter keeps one pseudonym from being the start of another.
        return f"{self.name('word', stem)}x{word.removeprefix(stem)}"

    def path(self, path: str) -> str:
        *directories, file = path.split("/")
        return "/".join([*map(self._directory, directories), self.name("file", file)])

    def mapped(self, entry: str) -> str:
        """For a library's path, or a kind of shared memory."""
        if "/" not in entry:
            return entry if SHARED_MEMORY.fullmatch(entry.encode()) else self.name("segment", entry)
        *directories, file = entry.split("/")
        encoded = entry.encode()
        match = LIBRARIES.match(encoded, len(encoded) - len(file.encode()))
        known = match[0].decode() if match else ""
        rest = _WORD.sub(self._word, file.removeprefix(known))
        return "/".join([*map(self._directory, directories), known + rest])

    def _directory(self, name: str) -> str:
        if not name or name in PUBLIC_DIRECTORIES:
            return name
        if name.lower() in PUBLIC_DIRECTORIES:
            return name.lower()
        found = [match[0] for pattern in _DIRECTORY_WORDS if (match := pattern.search(name.lower()))]
        return "-".join([self.name("dir", name), *found])

    def program(self, name: str) -> str:
        """A launcher keeps just enough of its name to be known as one."""
        if not LAUNCHERS.fullmatch(name):
            return self.name("program", name)
        return next(name[:length] for length in range(len(name) + 1) if LAUNCHERS.fullmatch(name[:length]))

    def error(self, text: str) -> str:
        """Only the system's own words for the error stay."""
        return next((words for words in _SYSTEM_ERRORS if words in text), None) or self.name("error", text)
