"""The import hook: it imports nothing at startup, and an error in sb3_nr does not stop the zoo."""

import subprocess
import sys

import sb3_nr


def run_python(code, working_directory):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=True)


def test_startup_imports_only_the_hook(tmp_path):
    modules = set(run_python("import sys; print(*sys.modules)", tmp_path).stdout.split())
    assert "_sb3_nr_hook" in modules
    assert not modules & {"sb3_nr", "gymnasium", "numpy", "torch"}


def test_registration_error_warns_once_even_after_find_spec(tmp_path):
    (tmp_path / "rl_zoo3.py").write_text("ALGOS = {}")
    (tmp_path / "sb3_nr.py").write_text("raise OSError('broken install')")
    code = "import importlib.util; importlib.util.find_spec('rl_zoo3'); import rl_zoo3; print('imported')"
    result = run_python(code, tmp_path)
    assert result.stdout == "imported\n"
    assert result.stderr.count("sb3_nr could not register with rl_zoo3: OSError('broken install')") == 1


def test_register_restores_missing_algorithms_and_keeps_user_entries(monkeypatch):
    from rl_zoo3 import ALGOS
    from rl_zoo3.exp_manager import ExperimentManager

    original_learn = ExperimentManager.learn
    monkeypatch.delitem(ALGOS, "recurrentdqn")
    monkeypatch.setitem(ALGOS, "maskeddqn", dict)
    sb3_nr.register()
    assert (ALGOS["recurrentdqn"], ALGOS["maskeddqn"]) == (sb3_nr.RecurrentDQN, dict)
    assert ExperimentManager.learn is original_learn
