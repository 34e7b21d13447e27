"""Write a Markdown report with its plots and CSV files."""

import csv
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import check_writable, lock_directory, write_atomically
from sb3_nr._utils.spreadsheets import escape_formula
from sb3_nr.evaluation.campaign import Outcome
from sb3_nr.evaluation.campaign.cache_key import compute_file_digest, get_revision
from sb3_nr.evaluation.results import FORMAT_VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MANIFEST_FILE = ".report-files"  # a line for each file of the last report: its name, a tab and its digest
_REPORT_FILE = "report.md"
_VERDICTS = {True: "holds", False: "fails", None: "not tested"}


@dataclass(frozen=True)
class Claim:
    """A published statement, compared with our own measurement. The field names are keys of the JSON output."""

    source: str  # the section or figure that makes the statement
    paper: str  # the statement
    measured: str  # the result of the reproduction
    holds: bool | None  # None if it could not be tested
    differs: bool = False  # it holds qualitatively, but not as stated

    @property
    def verdict(self) -> str:
        """`holds`, `fails`, `differs` or `not tested`."""
        return "differs" if self.differs else _VERDICTS[self.holds]


def _escape_markdown(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.4g}" if isinstance(value, float) else format(value)
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))


def format_markdown_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a table whose values render as plain text.

    :param headers: The column headers.
    :param rows: The values of each row. Floats get four significant digits, and None becomes a dash.
    """
    lines = ["| " + " | ".join(map(_escape_markdown, row)) + " |" for row in (headers, *rows)]
    lines.insert(1, "|---" * len(headers) + "|")
    return "\n".join(lines)


def _format_table_section(heading: str, headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    """Return the blocks of a section with one table, or none if the table is empty."""
    if not rows:
        return []
    return [f"## {heading}", format_markdown_table(headers, rows)]


def _list_previous_report_files(directory: Path) -> list[Path]:
    """Return the files of the directory's last report that have not been modified."""
    manifest = directory / _MANIFEST_FILE
    if not manifest.exists():
        return []
    digests = {}
    for line in manifest.read_text(encoding="utf-8").splitlines():
        name, _, digest = line.partition("\t")  # the manifest of version 0.1 has no digests
        digests[directory / Path(name).name] = digest
    return [path for path, digest in digests.items() if path.is_file() and digest in ("", compute_file_digest(path))]


def check_output_directory(directory: str | os.PathLike[str], file_names: Sequence[str]) -> None:
    """Raise an `InputError` if a report cannot be written to a directory without overwriting the user's files.

    :param directory: The output directory. It is created if necessary.
    :param file_names: The report's files besides report.md. They may be glob patterns, such as `run-*.png`.
    """
    check_writable(directory, is_directory=True)
    # A report publishes its manifest first. Without one, no report is being published, and no lock file is created.
    if _glob_report_files(Path(directory), file_names):
        with lock_directory(directory) if Path(directory, _MANIFEST_FILE).exists() else nullcontext():
            _check_conflicts(Path(directory), file_names)


def _glob_report_files(directory: Path, file_names: Sequence[str]) -> set[Path]:
    return {path for name in (*file_names, _REPORT_FILE) for path in directory.glob(name)}


def _check_conflicts(directory: Path, file_names: Sequence[str]) -> None:
    conflicts = _glob_report_files(directory, file_names) - set(_list_previous_report_files(directory))
    if conflicts:
        raise InputError(
            f"{min(conflicts)}: the report needs this name, and sb3-nr did not write this file or it has been changed "
            "since; move it, or choose another directory"
        )


class Report:
    """Collects sections in order. `write` puts them into report.md, after the failures and the claims.

    The files stay hidden until `write` publishes them under a lock, so concurrent reports never mix.
    The directory's previous report moves to the subdirectory `earlier` with all its files, unless the new one is
    equal. No other file is moved or overwritten: call `check_output_directory` to detect a conflict early.

    :param directory: The output directory.
    :param title: The report's heading.
    :param settings: The settings that produced the results, which the report lists at its end.
    :param reference_name: Who makes the claims, for the headers of their table.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        title: str,
        settings: Mapping[str, Any],
        reference_name: str = "The paper",
    ) -> None:
        self.directory = Path(directory)
        self.path = self.directory / _REPORT_FILE
        self.title = title
        self.reference_name = reference_name
        self.settings = dict(settings)
        self.revision = get_revision()
        self.claims: list[Claim] = []
        self.departures: list[tuple[str, str]] = []  # (what the paper says or omits, what we do)
        self.failures: list[dict[str, Any]] = []  # from `Outcome.describe_failure`
        self.files: list[str] = []  # names of the files written so far
        self._manifest = ""
        self._blocks: list[str] = []
        self._pending_files = ExitStack()  # a `write_atomically` for each file

    @contextmanager
    def create_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which `write` renames to a file of the report.

        :param name: The file's name in the report's directory.
        """
        # An error discards all pending files. Otherwise `pop_all` keeps them pending.
        with self._pending_files as pending_files:
            temporary_path = pending_files.enter_context(write_atomically(self.directory / name))
            yield temporary_path
            self._manifest += f"{name}\t{compute_file_digest(temporary_path)}\n"
            self._pending_files = pending_files.pop_all()
        self.files.append(name)

    def _publish_files(self) -> None:
        """Replace the directory's previous report by the pending files."""
        with lock_directory(self.directory):
            archive_directory = self.directory / "earlier" / f"{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
            # The stack renames the files in reverse order, so the manifest lists each file before that appears.
            with self._pending_files as pending_files:
                _check_conflicts(self.directory, self.files)
                manifest_path = pending_files.enter_context(write_atomically(self.directory / _MANIFEST_FILE))
                manifest_path.write_text(self._manifest, encoding="utf-8")
                for path in _list_previous_report_files(self.directory):
                    archive_directory.mkdir(parents=True, exist_ok=True)
                    path.rename(archive_directory / path.name)
            self._delete_archive_if_equal(archive_directory)

    def _delete_archive_if_equal(self, archive_directory: Path) -> None:
        archived = {path.name: path for path in archive_directory.glob("*")}
        if archived.keys() != set(self.files):
            return
        for name, path in archived.items():
            if not path.is_file() or path.read_bytes() != (self.directory / name).read_bytes():
                return
        shutil.rmtree(archive_directory)
        with suppress(OSError):  # it holds other reports
            archive_directory.parent.rmdir()

    def add_outcomes(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """List the failed jobs in the report.

        :param outcomes: Outcomes of a campaign.
        :return: Those of the jobs that succeeded.
        """
        outcomes = list(outcomes)
        self.failures += [outcome.describe_failure() for outcome in outcomes if outcome.error is not None]
        return [outcome for outcome in outcomes if outcome.error is None]

    def add_section(self, heading: str, markdown: str = "") -> None:
        """Start a section.

        :param heading: Its heading, as plain text.
        :param markdown: Its first paragraph.
        """
        self._blocks += [f"## {_escape_markdown(heading)}", markdown]

    def add_text(self, markdown: str) -> None:
        """Append a paragraph.

        :param markdown: The paragraph.
        """
        self._blocks.append(markdown)

    def add_table(self, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Append a table.

        :param headers: The column headers.
        :param rows: The values of each row.
        """
        self._blocks.append(format_markdown_table(headers, rows))

    def add_figure(self, name: str, figure: Figure, caption: str) -> None:
        """Save a plot as PNG, and append it.

        :param name: The file's name, without its suffix.
        :param figure: The plot.
        :param caption: The image's alternative text.
        """
        from sb3_nr._utils.plotting import save_figure

        with self.create_file(f"{name}.png") as path:
            save_figure(figure, path)
        self._blocks.append(f"![{_escape_markdown(caption)}]({name}.png)")

    def add_csv(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Save a CSV file, and append a link to it.

        :param name: The file's name, without its suffix.
        :param rows: The rows. Each key that any row has becomes a column.
        """
        with self.create_file(f"{name}.csv") as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows({key: escape_formula(value) for key, value in row.items()} for row in rows)
        self._blocks.append(f"Raw data: [{name}.csv]({name}.csv)")

    def write(self) -> None:
        """Write report.md, and publish all files of the report."""
        failure_rows = [(failure["job"], failure["error"]) for failure in self.failures]
        claim_headers = ("Where", self.reference_name, "Our figure", "Verdict")
        claim_rows = [(claim.source, claim.paper, claim.measured, claim.verdict) for claim in self.claims]
        setting_rows = list((self.settings | self.revision).items())
        blocks = [
            f"# {_escape_markdown(self.title)}",
            *_format_table_section("Failed jobs, which the results exclude", ("Job", "Error"), failure_rows),
            *_format_table_section(f"{self.reference_name}'s claims", claim_headers, claim_rows),
            *self._blocks,
            *_format_table_section("Departures from the paper", ("The paper", "What we do"), self.departures),
            *_format_table_section("Settings and revision", ("Setting", "Value"), setting_rows),
        ]
        with self.create_file(self.path.name) as path:
            path.write_text("\n\n".join(block for block in blocks if block) + "\n", encoding="utf-8")
        self._publish_files()

    def to_dict(self) -> dict[str, Any]:
        """Return the report's paths, claims, failures, settings and revision as a JSON document."""
        return {
            "format_version": FORMAT_VERSION,
            "report": str(self.path),
            "files": [str(self.directory / name) for name in self.files],
            "claims": [asdict(claim) for claim in self.claims],
            "failures": self.failures,
            "settings": self.settings,
            "revision": self.revision,
        }
