"""The command-line options with which a user declares the inputs of their own code."""

import subprocess
import sys

SCHEDULER_SOURCE = """
from pathlib import Path

def choose_ue(offer):
    Path(__file__).with_name("was_called").touch()
    return int(Path("choice.txt").read_text())
"""


def test_compare_reuses_a_user_scheduler_until_a_declared_file_changes(tmp_path):
    def run_comparison(*options):
        """Return whether the scheduler ran."""
        (tmp_path / "was_called").unlink(missing_ok=True)
        command = [sys.executable, "-m", "sb3_nr", "compare", "busy-cell", "--scheduler", "mine:choose_ue"]
        command += ["--seeds", "1", "--duration-s", "0.01", "--workers", "1", "--include", "choice.txt", *options]
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
        return (tmp_path / "was_called").exists()

    (tmp_path / "mine.py").write_text(SCHEDULER_SOURCE)
    (tmp_path / "choice.txt").write_text("0")
    assert run_comparison()
    assert not run_comparison("--inputs-declared")
    assert run_comparison()
    (tmp_path / "choice.txt").write_text("00")
    assert run_comparison("--inputs-declared")
