"""A campaign never reuses a result after one of its inputs has changed."""

import base64
import json
import os
import py_compile
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path
from types import ModuleType

import cloudpickle
import pytest

import sb3_nr
from sb3_nr.evaluation.campaign import Campaign, Job, cache_key
from sb3_nr.evaluation.campaign.jobs import TaskFactory
from sb3_nr.evaluation.campaign.user_modules import list_python_files
from sb3_nr.evaluation.comparison_jobs import JobFactory, resolve_compared_scheduler
from sb3_nr.evaluation.run_length import resolve_run_length
from sb3_nr.evaluation.training import create_training_job

SCENARIO = "{bandwidth_mhz: 10, numerology: 1, ues: [{channel: {trace: drive.csv}, traffic: {rate_mbps: 2}}]}"
TRACE = "time_s,cqi\n0,9\n1,11\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def run_jobs(*jobs):
    return [(outcome.value, outcome.reused) for outcome in Campaign("out", workers=1).run(jobs)]


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def create_task(job):
    return TaskFactory().create_task(job)


def create_comparison_task(scheduler="pf", scenario="busy-cell", user_metrics=None, warmup_s=None):
    scenario = sb3_nr.load_scenario(scenario)
    factory = JobFactory(
        first_seed=0, requested_duration_s=1, user_metrics=user_metrics or {}, included_files=[], inputs_declared=False
    )
    run = {"scenario": "cell", "load": 1.0, "scheduler": "scheduler", "seed": 0}
    length = resolve_run_length(scenario, 1, warmup_s)
    (job,) = factory.create_jobs(run, scenario, resolve_compared_scheduler(scenario, scheduler, {}), length)
    return create_task(job)


def create_training_task(*zoo_args, env_id="NRQuota-v0", **options):
    return create_task(create_training_job("maskeddqn", env_id, 0, zoo_args, **options))


def copy_model(name, **pickled_attributes):
    """Copy a shipped model, and add pickled attributes to it as SB3 stores them."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(sb3_nr.pretrained("NRQoS-v0")) as source, zipfile.ZipFile(name, "w") as copy:
        attributes = json.loads(source.read("data"))
        for key, value in pickled_attributes.items():
            attributes[key] = {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}
        for member in source.infolist():
            copy.writestr(member, json.dumps(attributes) if member.filename == "data" else source.read(member))


# The user's code


def test_declared_job_is_reused_until_setting_file_or_module_changes(job_function, capfd):
    def run_study(x=2):
        return run_jobs(
            Job("plain", job_function, {"x": x}, inputs_declared=True),
            Job("reads", job_function, {"x": 3, "data": Path("data.txt")}, inputs_declared=True),
        )

    write_file("data.txt", "1")
    assert run_study() == [(20, False), (31, False)]
    Path("data.txt").touch()
    assert run_study() == [(20, True), (31, True)]
    write_file("data.txt", "2")
    assert run_study(x=4) == [(40, False), (32, False)]
    write_file("lab/constants.py", "FACTOR = 100")
    assert run_study() == [(200, False), (302, False)]
    write_file("lab/unrelated.py", "")
    assert run_study() == [(200, True), (302, True)]
    write_file("lab/study.py", Path("lab/study.py").read_text().replace("return x *", "return -x *"))
    assert run_study() == [(-200, False), (-298, False)]
    assert capfd.readouterr().out == ""


def test_job_with_undeclared_inputs_is_never_reused(capsys):
    job = Job("weights", lambda directory: Path("weights.txt").read_text())
    for content in ("old", "old", "new"):
        write_file("weights.txt", content)
        assert run_jobs(job) == [(content, False)]
    assert "--inputs-declared" in capsys.readouterr().err
    assert len(list(Path("out/jobs").iterdir())) == 1


def test_rerun_keeps_files_of_replaced_result(job_function):
    job = Job("writes a file", job_function, {"x": 1})
    assert run_jobs(job) == run_jobs(job) == [(10, False)]
    assert len(list(Path("out/jobs").glob("*.outdated-*/note.txt"))) == 1


@pytest.mark.parametrize("name", ["weights.txt", "../weights.txt"])
def test_copy_of_working_directory_uses_its_own_declared_files(tmp_path, monkeypatch, name):
    job = Job("weights", lambda directory: Path(name).read_text(), files=[Path(name)], inputs_declared=True)
    (tmp_path / "a/study").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/study")
    write_file(name, "old")
    run_jobs(job)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    monkeypatch.chdir(tmp_path / "b/study")
    assert run_jobs(job) == [("old", True)]
    write_file(name, "new")
    assert run_jobs(job) == [("new", False)]


def test_lazily_imported_module_from_other_directory_counts_for_every_job_of_worker(tmp_path, monkeypatch):
    def divide_value(directory, x):
        import shared_helper

        return shared_helper.VALUE // x

    # The job that imports the module first fails, and the later ones find it loaded.
    jobs = [Job(str(x), divide_value, {"x": x}, inputs_declared=True) for x in (0, 1, 2)]
    write_file("library/shared_helper.py", "VALUE = 2")
    py_compile.compile("library/shared_helper.py")
    monkeypatch.syspath_prepend(tmp_path / "library")
    assert run_jobs(*jobs) == [(None, False), (2, False), (1, False)]
    assert run_jobs(*jobs[1:]) == [(2, True), (1, True)]
    write_file("library/shared_helper.py", "VALUE = 20")
    assert run_jobs(*jobs[1:]) == [(20, False), (10, False)]

    write_file("override/shared_helper.py", "VALUE = 40")
    monkeypatch.syspath_prepend(tmp_path / "override")
    assert run_jobs(*jobs[1:]) == [(40, False), (20, False)]


def test_module_edited_during_job_invalidates_result(monkeypatch, tmp_path):
    def read_and_edit(directory):
        import edited_helper

        Path("edited_helper.py").write_text("VALUE = 20")
        return edited_helper.VALUE

    write_file("edited_helper.py", "VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    job = Job("edits", read_and_edit, inputs_declared=True)
    assert run_jobs(job) == [(1, False)]
    assert run_jobs(job) == [(20, False)]


def test_truncated_result_is_recomputed(job_function):
    job = Job("only", job_function, {"x": 1}, inputs_declared=True)
    (outcome,) = Campaign("out").run([job])
    (outcome.directory / "result.json").write_text('{"val')
    assert run_jobs(job) == [(10, False)]


def test_closure_values_change_key():
    def get_key(weight):
        return create_task(Job("closure", lambda directory: weight, inputs_declared=True)).key

    assert get_key(1) == get_key(1) != get_key(2)


def test_user_callables_are_not_reusable_by_default():
    write_file("mine.py", "def choose(offer): return 0")
    assert create_comparison_task("pf").is_reusable
    assert not create_comparison_task("mine:choose").is_reusable
    assert not create_comparison_task(lambda offer: 0).is_reusable
    assert not create_comparison_task("pf", user_metrics={"length": len}).is_reusable
    assert not create_task(Job("library function", partial(os.listdir))).is_reusable


def test_compare_reuses_user_code_only_with_declared_inputs():
    def run_comparison(**options):
        settings = {"seeds": 1, "duration_s": 0.001, "workers": 1, "out": "out", "figures": ["mine:read_score"]}
        (run,) = sb3_nr.compare("busy-cell", ["pf"], **settings, **options).runs
        return run["read_score"]

    write_file("mine.py", "def read_score(result): return float(open('score.txt').read())")
    write_file("score.txt", "1")
    assert run_comparison() == 1
    write_file("score.txt", "2")
    assert run_comparison() == 2
    write_file("score.txt", "3")
    assert run_comparison(inputs_declared=True) == 2  # the declaration is false, and so shows the reuse
    assert run_comparison(inputs_declared=True, include=["score.txt"]) == 3


# Scenarios and models


def test_scenario_and_trace_change_key():
    write_file("town.yml", SCENARIO)
    write_file("drive.csv", TRACE)
    first_task = create_comparison_task(scenario="town.yml")
    assert first_task.is_reusable
    assert create_comparison_task(scenario="town.yml").key == first_task.key
    write_file("drive.csv", TRACE + "2,12\n")
    trace_key = create_comparison_task(scenario="town.yml").key
    write_file("town.yml", SCENARIO.replace("rate_mbps: 2", "rate_mbps: 3"))
    assert len({first_task.key, trace_key, create_comparison_task(scenario="town.yml").key}) == 3


def test_warmup_changes_key():
    assert create_comparison_task().key == create_comparison_task(warmup_s=0.5).key
    assert create_comparison_task().key != create_comparison_task(warmup_s=1).key


def test_model_and_its_zoo_run_change_key():
    keys = []

    def record_key():
        task = create_comparison_task("run/model.zip")
        assert task.is_reusable
        keys.append(task.key)

    copy_model("run/model.zip")
    record_key()
    copy_model("run/model.zip", gamma=0.5)
    record_key()
    write_file("run/NRQoS-v0/args.yml", "{algo: maskeddqn, env: NRQoS-v0, env_kwargs: {table: table.csv}}")
    write_file("run/NRQoS-v0/config.yml", "{gamma: 0}")
    record_key()
    for name in ("run/NRQoS-v0/config.yml", "run/NRQoS-v0/vecnormalize.pkl", "table.csv"):
        write_file(name, "{gamma: 1}")
        record_key()
    assert len(set(keys)) == len(keys)


def test_model_with_user_code_is_not_reusable_by_default(tmp_path, monkeypatch):
    write_file("mine.py", "class Extractor: pass")
    monkeypatch.syspath_prepend(tmp_path)
    from mine import Extractor

    copy_model("by_reference/model.zip", extractor_class=Extractor)
    copy_model("by_value/model.zip", schedule=lambda progress: 0.1)
    assert not create_comparison_task("by_reference/model.zip").is_reusable
    assert not create_comparison_task("by_value/model.zip").is_reusable
    assert "mine.py" in create_comparison_task("by_reference/model.zip").files


# Training


@pytest.mark.parametrize(
    ("zoo_args", "changed_file"),
    [
        (["--env-kwargs", "scenario:'my cells/town.yml'"], "my cells/town.yml"),
        (["--env-kwargs", "scenario:'my cells/town.yml'"], "my cells/drive.csv"),
        (["--conf-file=config.yml"], "my cells/drive.csv"),
        (["--env-kwargs", "scheduler:'run/model'"], "run/model.zip"),
        (["-irun/model.zip"], "run/model.zip"),
        (["-i", "run/model.zip"], "run/replay_buffer.pkl"),
        (["-i", "run/model.zip"], "run/NRQuota-v0/vecnormalize.pkl"),
    ],
)
def test_files_named_in_zoo_arguments_change_key(zoo_args, changed_file):
    write_file("my cells/town.yml", SCENARIO)
    write_file("my cells/drive.csv", TRACE)
    write_file("config.yml", "NRQuota-v0: {env_kwargs: \"dict(scenario='my cells/town.yml')\"}")
    copy_model("run/model.zip")
    task = create_training_task(*zoo_args)
    assert task.is_reusable
    write_file(changed_file, "changed")
    assert create_training_task(*zoo_args).key != task.key


def test_trace_of_scenario_with_tab_changes_training_key():
    write_file("town.yml", f"{SCENARIO}\t# libyaml accepts this tab, and PyYAML's Python parser does not")
    write_file("drive.csv", TRACE)
    sb3_nr.load_scenario("town.yml")
    key = create_training_task("--env-kwargs", "scenario:'town.yml'").key
    write_file("drive.csv", TRACE + "2,12\n")
    assert create_training_task("--env-kwargs", "scenario:'town.yml'").key != key


@pytest.mark.parametrize(
    "zoo_args",
    [
        ["--hyperparams", "env_wrapper:'mine.Wrapper'"],
        ["--env-kwargs", "scheduler:'mine:choose'"],
        ["--env-kwargs", "scenario:os.path.join('cells', 'town.yml')"],
        ["--env-kwargs", "scenario:'town' + '.yml'"],
        ["--gym-packages", "mine"],
        ["-conf", "mine"],
        ["-conf", "mine.py"],
        ["--storage", "sqlite:///study.db", "--trial-id", "1"],
    ],
)
def test_training_with_user_code_is_reusable_only_with_declared_inputs(zoo_args):
    write_file("mine.py", "")
    assert not create_training_task(*zoo_args).is_reusable
    assert create_training_task(*zoo_args, inputs_declared=True).is_reusable


def test_training_on_env_of_other_package_is_not_reusable_by_default():
    assert not create_training_task(env_id="Other-v0").is_reusable


def test_training_with_shipped_configs_is_reusable():
    paths = list(Path(__file__).parents[2].glob("zoo_configs/**/*.yml"))
    assert paths
    for path in paths:
        assert create_training_task(config=path).is_reusable, path


# sb3-nr and the libraries


def test_package_source_changes_key(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_key, "PACKAGE_DIRECTORY", tmp_path / "package")
    keys = {create_comparison_task().key}
    for name in ("package/engine.py", "package/models/model.zip", "package/shipped/cell.yml", "zoo_configs/dqn.yml"):
        write_file(name, "")
        keys.add(create_comparison_task().key)
    assert len(keys) == 5


def test_library_version_changes_key(monkeypatch):
    key = create_comparison_task().key
    get_version = cache_key._get_library_version
    monkeypatch.setattr(cache_key, "_get_library_version", lambda name: "0" if name == "numba" else get_version(name))
    assert create_comparison_task().key != key


def test_library_checkout_changes_key(tmp_path, monkeypatch):
    checkout = ModuleType("rl_zoo3")
    checkout.__file__ = str(tmp_path / "rl_zoo3/__init__.py")
    write_file(checkout.__file__, "")
    monkeypatch.setitem(sys.modules, "rl_zoo3", checkout)
    key = create_training_task().key
    write_file("rl_zoo3/hyperparams/ppo.yml", "")
    assert create_training_task().key != key


def test_installed_package_changes_key_of_user_code_only(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_key, "get_site_directories", lambda: [tmp_path])
    write_file("mine.py", "def choose(offer): return 0")
    write_file("helper-1.0.dist-info/RECORD", "helper.py,sha256=a")
    builtin_key = create_comparison_task("pf").key
    user_key = create_comparison_task("mine:choose").key
    write_file("helper-1.0.dist-info/RECORD", "helper.py,sha256=b")
    assert create_comparison_task("pf").key == builtin_key
    assert create_comparison_task("mine:choose").key != user_key


def test_pythonpath_changes_key(monkeypatch):
    key = create_comparison_task().key
    monkeypatch.setenv("PYTHONPATH", "elsewhere", prepend=os.pathsep)
    assert create_comparison_task().key != key


@pytest.mark.parametrize(("directory", "expected"), [("site-packages", "[]"), ("mine", "['library']")])
def test_site_packages_on_pythonpath_are_not_user_modules(directory, expected, tmp_path):
    write_file(f"{directory}/library.py", "")
    script = (
        "import library; from sb3_nr.evaluation.campaign.user_modules import get_loaded_user_modules; "
        "print([name for name in get_loaded_user_modules() if name == 'library'])"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / directory)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == expected


def test_ray_upload_skips_directories_without_python_files(tmp_path):
    uploaded = {"mine.py", "helpers/ranking.py", "helpers/deep/__init__.py"}
    for name in (*uploaded, "notes.txt", "venv/lib/library.py", ".hidden/script.py"):
        write_file(name, "")
    assert {path.relative_to(tmp_path).as_posix() for path in list_python_files(tmp_path)} == uploaded
