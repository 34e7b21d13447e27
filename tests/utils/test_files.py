"""Output files: path checks, atomic writes, report directories, and saving after SIGTERM."""

import ntpath
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from sb3_nr import simulate
from sb3_nr._utils import files
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import check_writable, write_atomically
from sb3_nr._utils.signals import interrupt_on_sigterm
from sb3_nr.evaluation.report import Report, check_output_directory


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("path", "is_directory", "cause"),
    [
        ("file", True, "file is a file"),
        ("file/plot.png", False, "file is a file"),
        ("file/deep/er", True, "Not a directory"),
        ("directory", False, "Is a directory"),
        ("x" * 300 + ".zip", False, "File name too long"),
    ],
)
def test_unwritable_path_is_rejected_by_name(path, is_directory, cause):
    Path("file").touch()
    Path("directory").mkdir()
    with pytest.raises(InputError, match=f"^{path}: cannot write there: {cause}"):
        check_writable(path, is_directory)


def test_check_writable_leaves_an_existing_file_unchanged():
    path = Path("new", "x" * 250 + ".zip")
    check_writable(path)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("kept")
    check_writable(path)
    assert [file.read_text() for file in Path("new").iterdir()] == ["kept"]


def test_failed_write_names_the_target_path():
    with pytest.raises(OSError, match=r"No space left: 'model\.zip'"), write_atomically("model.zip"):
        raise OSError(28, "No space left")


def write_report(value):
    report = Report("out", "Title", {})
    report.add_csv("ues", [{"value": value}])
    report.add_csv("cell", [{"value": value}])
    report.write()


@pytest.mark.parametrize("name", ["cell.csv", "report.md"])
@pytest.mark.parametrize("has_previous_report", [False, True])
def test_report_never_moves_or_overwrites_a_foreign_file(name, has_previous_report):
    Path("out").mkdir()
    if has_previous_report:
        write_report(1)
    Path("out", name).write_text("foreign")
    with pytest.raises(InputError, match=f"^out/{name}: .* did not write"):
        check_output_directory("out", ["ues.csv", "c*.csv"])
    with pytest.raises(InputError, match=f"^out/{name}: .* did not write"):
        write_report(2)
    assert Path("out", name).read_text() == "foreign"


def read_report_values(directory):
    return [path.read_text().split()[1] for path in sorted(directory.glob("*.csv"))]


def test_interleaved_reports_do_not_mix():
    reports = [Report("out", "Title", {}) for _ in range(2)]
    for name in ("ues", "cell"):
        for value, report in enumerate(reports):
            report.add_csv(name, [{"value": value}])
    for report in reports:
        report.write()
    assert read_report_values(Path("out")) == ["1", "1"]
    assert [read_report_values(directory) for directory in Path("out/earlier").iterdir()] == [["0", "0"]]


def test_concurrent_reports_are_all_kept_whole():
    def check_and_write_report(value):
        check_output_directory("out", ["ues.csv", "cell.csv"])
        write_report(value)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(check_and_write_report, range(8)))
    directories = [Path("out"), *Path("out/earlier").iterdir()]
    assert sorted(map(read_report_values, directories)) == [[str(value)] * 2 for value in range(8)]


@contextmanager
def limit_file_size(size_bytes):
    """Make a write past `size_bytes` fail without a file name, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_failed_report_names_its_file_and_keeps_the_previous_report():
    write_report(1)
    expected_paths = set(Path("out").iterdir())
    report = Report("out", "Title", {})
    report.add_csv("ues", [{"value": 2}])
    with pytest.raises(OSError, match=r"'out/cell\.csv'"), limit_file_size(100):
        report.add_csv("cell", [{"value": 2}] * 100)
    assert set(Path("out").iterdir()) == expected_paths
    assert read_report_values(Path("out")) == ["1", "1"]


def test_full_disk_names_the_log_directory_and_a_failed_save_keeps_the_logs():
    result = simulate("busy-cell", "pf", duration_s=0.1, logs="logs")
    with pytest.raises(OSError, match="'other-logs'"), limit_file_size(100):
        simulate("busy-cell", "pf", duration_s=0.1, logs="other-logs")
    write_report(1)
    Path("out/earlier").touch()  # so that archiving fails
    with pytest.raises(NotADirectoryError):
        result.save("out", "logs")
    assert sorted(path.name for path in Path("logs").iterdir()) == ["grants.csv", "packets.csv"]


def test_report_of_format_1_is_archived():
    write_report(1)
    Path("out/.report-files").write_text("ues.csv\ncell.csv\nreport.md")
    Path("out/notes.txt").touch()
    write_report(2)
    assert sorted(path.name for path in Path("out").glob("earlier/*/*")) == ["cell.csv", "report.md", "ues.csv"]


def test_repeated_sigterm_interrupts_only_once():
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray leaves a handler of its own
    try:
        with interrupt_on_sigterm():
            pass
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        with pytest.raises(KeyboardInterrupt), interrupt_on_sigterm():
            os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_path_on_another_drive_stays_absolute(monkeypatch):
    monkeypatch.setattr(files, "os", SimpleNamespace(path=ntpath))
    assert str(files.get_relative_path(r"C:\study\log.csv", r"C:\study")) == "log.csv"
    assert str(files.get_relative_path(r"D:\data\log.csv", r"C:\study")) == r"D:\data\log.csv"


@pytest.mark.parametrize("arguments", [("locked/cell.yml",), ("busy-cell", "locked/model.zip")])
def test_file_in_unreadable_directory_reports_permission_denied(arguments, monkeypatch):
    def stat(path, real_stat=Path.stat, **options):
        if "locked" in path.parts:
            raise PermissionError(13, "Permission denied")
        return real_stat(path, **options)

    monkeypatch.setattr(Path, "stat", stat)  # the tests may run as root
    with pytest.raises(InputError, match=r"^locked/.*Permission denied"):
        simulate(*arguments)
