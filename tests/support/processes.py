import contextlib
import os
import signal
import subprocess


class Processes(contextlib.ExitStack):
    """Starts processes, and ends each with its children on the way out."""

    def start(self, command, **options):
        options.setdefault("stdin", subprocess.DEVNULL)
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, text=True, **options)
        self.callback(end, process)
        return process


def end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError), process:
        pass  # leaving the block closes the pipes and waits
