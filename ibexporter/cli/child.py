"""Runs the command of `ibexporter run` so that neither it nor its caller can tell that it is wrapped.

The command gets the caller's environment, files and signals, and the caller gets the command's exit status.
"""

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

# These are prctl's options, from linux/prctl.h.
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
# A shell exits with these statuses, and with 128 plus the number of the signal that killed a command.
STATUS_CANNOT_RUN = 126
STATUS_NOT_FOUND = 127
STATUS_SIGNALLED = 128
# The signals that stop a process are not caught, so that a shell still sees its job stop.
CAUGHT_SIGNALS = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# Python ignores these signals, and the command would inherit that.
RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
# A scheduler signals a job's processes one after another. A longer wait for the last of them would delay
# every signal that is passed on.
GROUP_SIGNAL_SECONDS = 0.05


def become(command: Sequence[str]) -> int:
    """Replaces this process with the command. If that fails, it returns the status that a shell would give."""
    for number in RESTORED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), _given_environment())
    except OSError as error:
        with contextlib.suppress(OSError):
            print(f"ibexporter: {printable(command[0])}: {error.strerror}", file=sys.stderr, flush=True)
        return STATUS_NOT_FOUND if isinstance(error, FileNotFoundError) else STATUS_CANNOT_RUN


def _given_environment() -> dict[bytes, bytes]:
    """Reads the environment from the kernel, because in the C locale Python adds LC_CTYPE to `os.environ`."""
    try:
        entries = read_bytes("/proc/self/environ", sys.maxsize).split(b"\0")
    except OSError:
        return dict(os.environb)
    return dict(entry.partition(b"=")[::2] for entry in entries if entry.find(b"=") > 0)


class GroupSignalDetector:
    """Tells a signal that was sent to the whole process group or job from one sent to this process alone.

    The command has already received the first kind, so passing it on would deliver it twice. The detector
    keeps an idle process with blocked signals in the group, and looks at which are pending there.
    """

    def __init__(self) -> None:
        self._process = self._start()
        self._pending_mask = 0

    def reached_group(self, number: int) -> bool:
        bit = 1 << (number - 1)
        if self._process and not self._pending_mask & bit:
            time.sleep(GROUP_SIGNAL_SECONDS)
            found = re.search(r"ShdPnd:\s*(\w+)", read_text(f"/proc/{self._process.pid}/status", 1 << 20))
            if pending := int(found[1], 16) if found else 0:
                self._pending_mask |= pending
                # Another process's pending signals cannot be cleared, so the process is replaced.
                self.close()
                self._process = self._start()
        was_pending = bool(self._pending_mask & bit)
        self._pending_mask &= ~bit
        return was_pending

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        """The process is `cat` and not a fork of this one, which `pkill ibexporter` would signal too."""
        try:
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
        except OSError:
            return None


class Child:
    """A forked process that waits until `start` is called, and then becomes the command.

    It must be made before any thread is, because threads inherit the signal mask.
    """

    def __init__(self, command: Sequence[str]) -> None:
        prctl = ctypes.CDLL(None).prctl
        # Processes that detach from their parents stay descendants of this one, and so part of the job.
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT_SIGNALS)
        # While SIGCHLD is ignored, the kernel keeps no exit status.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        start_socket, self._start_socket = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            self._start_socket.close()
            if not start_socket.recv(1):
                os._exit(STATUS_CANNOT_RUN)
            signal.signal(signal.SIGCHLD, on_child)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            status = become(command)
            # A successful exec closes the socket, so the parent reads a byte only after a failure.
            start_socket.send(b"!")
            os._exit(status)
        start_socket.close()
        _close_inherited_files()
        self._group_signals = GroupSignalDetector()

    def start(self) -> bool:
        """Returns whether the command could be started. If not, `wait` gives the status."""
        with self._start_socket, contextlib.suppress(OSError):
            self._start_socket.send(b"!")
            return not self._start_socket.recv(1)
        return False

    def wait(self) -> int:
        """Passes signals on until the command ends, and returns its exit code, or its signal negated."""
        while True:
            received = signal.sigwaitinfo(CAUGHT_SIGNALS)
            if received.si_signo != signal.SIGCHLD:
                self._pass_on(received)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._group_signals.close()
                    return os.waitstatus_to_exitcode(ended[1])

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number, is_from_kernel = received.si_signo, received.si_code > 0
        if received.si_pid == os.getpid() or (number == signal.SIGXCPU and is_from_kernel):
            return  # The signal is about this process's own pipes or limits.
        with contextlib.suppress(OSError):
            if self._group_signals.reached_group(number) and os.getpgid(self._pid) == os.getpgrp():
                return
            # A signal from the command was meant for its parent, which it takes to be the caller.
            os.kill(os.getppid() if received.si_pid == self._pid else self._pid, number)


def _close_inherited_files() -> None:
    """A pipe must close when the command closes it. Only standard error stays open, for the report."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in list_numbers("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def exit_like(status: int) -> int:
    """Dies of the signal that the command died of, or returns its exit code."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Only the command's core dump is of use.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return status if status >= 0 else STATUS_SIGNALLED - status
