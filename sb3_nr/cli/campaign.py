"""Interruption and failure handling for the commands that run campaigns: `compare`, `train` and `reproduce`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from sb3_nr.cli.exit_status import ExitStatus
from sb3_nr.cli.output import redirect_stdout_to_stderr

_MAX_PRINTED_ERRORS = 10


@contextmanager
def manage_campaign_output() -> Iterator[None]:
    """Redirect standard output while a campaign runs, and explain on Ctrl-C how to resume it."""
    try:
        with redirect_stdout_to_stderr():
            yield
    except KeyboardInterrupt:
        print(
            "sb3-nr: interrupted. Finished jobs are kept, and the same command runs the rest. "
            "Jobs that ran your own code are reused only with --inputs-declared.",
            file=sys.stderr,
        )
        raise


def exit_on_failures(failures: Sequence[Mapping[str, Any]]) -> None:
    """Print the failed jobs, grouped by error, and exit if there are any.

    :param failures: The failures of a campaign. The exit status is 2 if any was caused by invalid input, and else 1.
    """
    if not failures:
        return
    failures_by_error: dict[str, list[Mapping[str, Any]]] = {}
    for failure in failures:
        failures_by_error.setdefault(failure["error"], []).append(failure)
    for error, (first_failure, *other_failures) in list(failures_by_error.items())[:_MAX_PRINTED_ERRORS]:
        job_names = first_failure["job"]
        if other_failures:
            job_names += f" and {len(other_failures)} more"
        print(f"sb3-nr: {job_names} failed: {error}", file=sys.stderr)
        if not first_failure["bad_input"]:
            print(f"  log: {first_failure['log']}", file=sys.stderr)
    if len(failures_by_error) > _MAX_PRINTED_ERRORS:
        print(f"sb3-nr: the report lists {len(failures_by_error) - _MAX_PRINTED_ERRORS} more errors", file=sys.stderr)
    has_input_error = any(failure["bad_input"] for failure in failures)
    raise typer.Exit(ExitStatus.INPUT_ERROR if has_input_error else ExitStatus.FAILURE)
