"""The errors that a command shows as one line."""


class UsageError(Exception):
    """Something that the user can put right. It is shown as one line, never as a traceback."""


class NotFound(UsageError):
    """There is no such job."""
