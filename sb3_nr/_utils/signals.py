"""Checkpoints and signal handling, for long runs that a batch system or a container may stop."""

import atexit
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

CHECKPOINT_INTERVAL_S = 30
_SIGTERM_DEBOUNCE_S = 10


class CheckpointTimer:
    """Times the interval between checkpoints, so that `kill -9` loses little work."""

    def __init__(self) -> None:
        self._last_checkpoint_s = time.monotonic()

    def is_due(self) -> bool:
        """Return whether a checkpoint is due, and if so start the next interval."""
        if time.monotonic() - self._last_checkpoint_s < CHECKPOINT_INTERVAL_S:
            return False
        self._last_checkpoint_s = time.monotonic()
        return True


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, unless the program has installed a handler for it."""
    ignore_until_s = 0.0

    def raise_interrupt(*_: object) -> None:
        nonlocal ignore_until_s
        # `timeout` signals the process and then its group. The second signal would interrupt the saving.
        if time.monotonic() >= ignore_until_s:
            ignore_until_s = time.monotonic() + _SIGTERM_DEBOUNCE_S
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    finally:
        if ignore_until_s:  # the program has yet to save, and Python drops its handlers while it exits
            atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
