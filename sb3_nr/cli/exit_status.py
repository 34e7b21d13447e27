"""The exit statuses of `sb3-nr`."""

from enum import IntEnum


class ExitStatus(IntEnum):
    """The status with which a command exits."""

    SUCCESS = 0
    FAILURE = 1  # a job failed, or a checked schedule is invalid
    INPUT_ERROR = 2  # the same status as for a usage error
    INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
