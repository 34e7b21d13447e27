"""Running a campaign: failures, interruption and Ray."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from sb3_nr._utils.errors import InputError
from sb3_nr.evaluation.campaign import Campaign, Job, workers
from sb3_nr.evaluation.campaign.store import ResultStore

DRIVER_SOURCE = """
from lab.study import compute_value
from sb3_nr.evaluation.campaign import Campaign, Job
jobs = [
    Job(str(x), compute_value, {"x": x, "wait_for": "resume" if x >= 3 else None}, inputs_declared=True)
    for x in range(6)
]
print([outcome.value for outcome in Campaign("out", workers=2).run(jobs)])
"""
DRIVER_COMMAND = [sys.executable, "-c", DRIVER_SOURCE]


def read_started_jobs():
    """Return the `x` of each job that has started in the working directory."""
    path = Path("started.txt")
    return path.read_text().split() if path.exists() else []


def test_failed_jobs_do_not_affect_others_and_are_retried(job_function):
    Path("data.txt").write_text("1")
    jobs = [Job(f"x = {x}", job_function, {"x": x}, inputs_declared=True) for x in ("raise", "crash", 1, 2)]
    jobs.append(Job("edits its input", job_function, {"x": "edit", "data": Path("data.txt")}))
    outcomes = Campaign("out", workers=2).run(jobs)
    assert [outcome.value for outcome in outcomes] == [None, None, 10, 20, None]
    assert outcomes[0].error == "KeyError: 'broken'"
    assert "Traceback" in Path(outcomes[0].describe_failure()["log"]).read_text()
    assert "crashed" in outcomes[1].error
    assert "changed while the campaign ran" in outcomes[4].error
    assert (outcomes[3].directory / "note.txt").read_text() == "2"
    Campaign("out", workers=1).run([jobs[0], jobs[2]])
    assert read_started_jobs()[5:] == ["raise"]


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM)],
)
@pytest.mark.usefixtures("job_function")
def test_interrupted_campaign_reruns_only_unfinished_jobs(send_signal, signal_number):
    driver = subprocess.Popen(DRIVER_COMMAND, start_new_session=True, stderr=subprocess.DEVNULL)
    deadline = time.monotonic() + 60
    while len(read_started_jobs()) < 5:  # three jobs have finished, and both workers are blocked
        assert time.monotonic() < deadline
        time.sleep(0.05)
    send_signal(driver.pid, signal_number)
    assert driver.wait(30) != 0
    time.sleep(1)  # until orphaned workers have exited
    Path("resume").touch()
    second_run = subprocess.run(DRIVER_COMMAND, capture_output=True, text=True, check=True)
    assert second_run.stdout.strip() == "[0, 10, 20, 30, 40, 50]"
    assert sorted(read_started_jobs()[5:]) == ["3", "4", "5"]
    assert len(list(Path("out/jobs").iterdir())) == 6


@pytest.mark.usefixtures("job_function")
def test_concurrent_campaigns_share_an_output_directory():
    drivers = []
    deadline = time.monotonic() + 60
    for started_count in (5, 7):  # The second campaign starts while two jobs of the first are running.
        drivers.append(subprocess.Popen(DRIVER_COMMAND, stdout=subprocess.PIPE, text=True))
        while len(read_started_jobs()) < started_count and time.monotonic() < deadline:
            time.sleep(0.05)
    attempts = list(Path("out/jobs").glob("*.unfinished-*"))
    # A campaign deletes the attempts that it finds abandoned.
    abandoned_attempts = dict(ResultStore(Path("out"))._attempts)
    Path("resume").touch()
    assert [driver.communicate(timeout=60)[0].strip() for driver in drivers] == ["[0, 10, 20, 30, 40, 50]"] * 2
    assert len(attempts) == 4
    assert not abandoned_attempts
    assert len(list(Path("out/jobs").iterdir())) == 6


@pytest.mark.usefixtures("job_function")
def test_campaign_terminates_without_pgrep():
    Path("resume").touch()
    process = subprocess.run(DRIVER_COMMAND, env=os.environ | {"PATH": ""}, capture_output=True, timeout=60)
    assert process.stdout.strip() == b"[0, 10, 20, 30, 40, 50]"


def test_ray_client_is_required_outside_cluster_and_retries(job_function, ray_addresses, monkeypatch):
    from ray.util.client.worker import Worker

    def abort_once(*arguments, **options):
        monkeypatch.setattr(Worker, "_server_init", server_init)
        raise ConnectionAbortedError("Initialization failure from server")

    node_address, client_address = ray_addresses
    server_init = Worker._server_init
    monkeypatch.setattr(Worker, "_server_init", abort_once)
    monkeypatch.setattr(psutil, "process_iter", lambda _: [])
    Path("data.txt").write_text("1")
    jobs = [Job("only", job_function, {"x": 1, "data": Path("data.txt")})]
    with pytest.raises(InputError, match=r"not a node of the cluster.*ray://127\.0\.0\.1:10001"):
        Campaign("out", ray_address=node_address).run(jobs)
    (outcome,) = Campaign("out", ray_address=client_address).run(jobs)
    assert (outcome.value, outcome.error, read_started_jobs()) == (11, None, [])


def test_ray_job_with_undeclared_inputs_is_not_reused(tmp_path, ray_address):
    weights_path = tmp_path / "weights.txt"
    jobs = [Job("weights", lambda directory: weights_path.read_text())]
    for content in ("old", "new"):
        weights_path.write_text(content)
        (outcome,) = Campaign(tmp_path, ray_address=ray_address).run(jobs)
        assert (outcome.value, outcome.reused) == (content, False)


def test_ray_workers_receive_files_and_modules_and_return_output(job_function, ray_address):
    def get_input_paths(directory, data):
        return [str(data), job_function.__code__.co_filename]

    data_path = Path("data.txt")
    data_path.write_text("1")
    jobs = [Job(str(x), job_function, {"x": x, "data": data_path}, inputs_declared=True) for x in (1, "raise", 2)]
    jobs.append(Job("paths", get_input_paths, {"data": data_path}))
    outcomes = Campaign("out", ray_address=ray_address).run(jobs)
    assert [(outcome.value, outcome.error) for outcome in outcomes[:3]] == [
        (11, None),
        (None, "KeyError: 'broken'"),
        (21, None),
    ]
    assert (outcomes[2].directory / "note.txt").read_text() == "2"
    assert not any(Path(path).is_relative_to(Path.cwd()) for path in outcomes[3].value)
    assert read_started_jobs() == []

    assert Campaign("out").run(jobs[:1])[0].reused
    Path("lab/constants.py").write_text("FACTOR = 100")
    assert Campaign("out").run(jobs[:1])[0].value == 101


@pytest.mark.usefixtures("ray_address")  # which keeps Ray on loopback
def test_ray_address_without_listener_is_rejected(job_function):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        campaign = Campaign("out", ray_address=f"127.0.0.1:{closed_socket.getsockname()[1]}")
        with pytest.raises(InputError, match=r"cannot use the Ray cluster.*refused"):
            campaign.run([Job("only", job_function, {"x": 1})])


def test_incomplete_ray_output_leaves_no_result_file(tmp_path):
    (tmp_path / "model.zip").mkdir()  # so that writing it fails
    with pytest.raises(IsADirectoryError):
        workers._write_output_files(tmp_path, {"result.json": b"{}", "model.zip": b""})
    assert not (tmp_path / "result.json").exists()


def test_ray_tasks_in_flight_are_limited_to_cores_plus_queue(job_function, ray_address, monkeypatch):
    import ray

    def record_wait(references, **options):
        in_flight_counts.append(len(references))
        return original_wait(references, **options)

    in_flight_counts = []
    original_wait = ray.wait
    monkeypatch.setattr(workers, "_MAX_QUEUED_RAY_TASKS", 1)
    monkeypatch.setattr(ray, "wait", record_wait)
    outcomes = Campaign("out", ray_address=ray_address).run([Job(str(x), job_function, {"x": x}) for x in range(8)])
    assert [outcome.value for outcome in outcomes] == list(range(0, 80, 10))
    assert max(in_flight_counts) == 3
