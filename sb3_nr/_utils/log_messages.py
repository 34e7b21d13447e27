"""Shows the package's log messages, such as the notice of a compile, to the user of a command."""

import logging
import sys

PACKAGE_LOGGER = logging.getLogger("sb3_nr")


class _StderrHandler(logging.Handler):
    """Print each record to the current `sys.stderr`, which a progress bar redirects."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"sb3-nr: {record.getMessage()}", file=sys.stderr)


def show_log_messages() -> None:
    """Print the package's messages of level INFO and above to standard error."""
    PACKAGE_LOGGER.handlers = [_StderrHandler()]
    PACKAGE_LOGGER.setLevel(logging.INFO)
