"""Runs the command of `ibexporter run` so that neither it nor its caller can tell that it is wrapped."""

import contextlib
import ctypes
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from ibexporter.kernel.files import list_numbers, read_bytes, read_text
from ibexporter.printable import printable

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# Those that stop a process keep doing so, so that a shell sees its job stop.
CAUGHT = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# Python ignores these, and a child would inherit that.
RESTORED = (signal.SIGPIPE, signal.SIGXFSZ)
# A scheduler signals a job's processes one after another.
WITNESS_SECONDS = 0.05


def become(command: Sequence[str]) -> int:
    """Returns only if the command cannot start, with the status that a shell would give."""
    for number in RESTORED:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), _given_environment())
    except OSError as error:
        with contextlib.suppress(OSError):
            print(f"ibexporter: {printable(command[0])}: {error.strerror}", file=sys.stderr, flush=True)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _given_environment() -> dict[bytes, bytes]:
    """In the C locale, Python has added LC_CTYPE to `os.environ`."""
    try:
        entries = read_bytes("/proc/self/environ", sys.maxsize).split(b"\0")
    except OSError:
        return dict(os.environb)
    return dict(entry.partition(b"=")[::2] for entry in entries if entry.find(b"=") > 0)


class Witness:
    """An idle process beside the command. A signal that reaches it too went to the whole group or job."""

    def __init__(self) -> None:
        self._process = self._start()
        self._pending = 0

    def saw(self, number: int) -> bool:
        bit = 1 << number - 1
        if self._process and not self._pending & bit:
            time.sleep(WITNESS_SECONDS)
            found = re.search(r"ShdPnd:\s*(\w+)", read_text(f"/proc/{self._process.pid}/status", 1 << 20))
            if pending := int(found[1], 16) if found else 0:
                self._pending |= pending
                self.close()  # nothing else clears them
                self._process = self._start()
        was_seen, self._pending = bool(self._pending & bit), self._pending & ~bit
        return was_seen

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        """It inherits the blocked signals, so they stay pending. Under our name, `pkill` would hit it too."""
        try:
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
        except OSError:
            return None


class Child:
    """Make it before any thread, because threads inherit the signal mask. The command runs from `start`."""

    def __init__(self, command: Sequence[str]) -> None:
        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # processes that detach from their parents stay in sight
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
        # While it is ignored, the kernel keeps no exit status.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gate, self._gate = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            self._gate.close()
            if not gate.recv(1):
                os._exit(126)
            signal.signal(signal.SIGCHLD, on_child)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            status = become(command)
            gate.send(b"!")
            os._exit(status)
        gate.close()
        _let_go_of_inherited_files()
        self._witness = Witness()

    def start(self) -> bool:
        """Whether the command could be started. If not, `wait` gives the status."""
        with self._gate, contextlib.suppress(OSError):
            self._gate.send(b"!")
            return not self._gate.recv(1)
        return False

    def wait(self) -> int:
        """The command's exit code, or its signal negated."""
        while True:
            received = signal.sigwaitinfo(CAUGHT)
            if received.si_signo != signal.SIGCHLD:
                self._pass_on(received)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._witness.close()
                    return os.waitstatus_to_exitcode(ended[1])

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number, is_from_kernel = received.si_signo, received.si_code > 0
        if received.si_pid == os.getpid() or (number == signal.SIGXCPU and is_from_kernel):
            return  # about this process's own pipes and limits
        with contextlib.suppress(OSError):
            if self._witness.saw(number) and os.getpgid(self._pid) == os.getpgrp():
                return
            os.kill(os.getppid() if received.si_pid == self._pid else self._pid, number)


def _let_go_of_inherited_files() -> None:
    """So that a pipe closes when the command closes it. Standard error stays, for the report."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in list_numbers("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def exit_like(status: int) -> int:
    """Dies of the signal that the command died of, or returns its exit code."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command has left its own
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
