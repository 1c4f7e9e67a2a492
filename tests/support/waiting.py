import time


def wait_for(condition, seconds=60, every=0.1):
    """The first truthy result of `condition`. Deadlines are generous: tests never assert speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(every)
    return result
