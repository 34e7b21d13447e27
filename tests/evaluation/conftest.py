"""Fixtures for campaigns: a user's job function, and a local Ray cluster."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

STARTUP_TIMEOUT_S = 120
SHUTDOWN_TIMEOUT_S = 30

STUDY_SOURCE = """
import os, time
from pathlib import Path
from lab import constants

call_count = 0

def compute_value(directory, x, data=None, wait_for=None):
    global call_count
    call_count += 1
    with open("started.txt", "a") as log:
        log.write(f"{x}\\n")
    print("job output")
    while wait_for and not Path(wait_for).exists():
        time.sleep(0.02)
    if x == "raise":
        raise KeyError("broken")
    if x == "crash":
        os._exit(7)
    if x == "edit":
        data.write_text("0")
        return 0
    (directory / "note.txt").write_text(str(x))
    return x * constants.FACTOR * call_count + (int(data.read_text()) if data else 0)
"""


@pytest.fixture
def job_function(tmp_path, monkeypatch):
    """A user's function in a namespace package of the working directory. It imports a second module."""
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/study.py").write_text(STUDY_SOURCE)
    (tmp_path / "lab/constants.py").write_text("FACTOR = 10")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    from lab.study import compute_value

    yield compute_value
    for name in ("lab", "lab.study", "lab.constants"):
        del sys.modules[name]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def ray_addresses():
    """A real one-node cluster on loopback, started in its own directory so that it sees none of a test's modules.

    Yields the address for the cluster's nodes, and the address for Ray's client.
    """
    # Ray reads these when it is imported. The first keeps it on loopback.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))  # generated for this cluster alone
    assert not pytest.importorskip("ray._private.ray_constants").ENABLE_RAY_CLUSTER
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port = first.getsockname()[1]
        client_port = second.getsockname()[1]
    # Not pytest's directory: the paths of Ray's Unix sockets must be short.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home,
        socket.socket() as closed_socket,
    ):
        # With usage statistics off, the head still reports that they are off. Send that to a closed local port.
        closed_socket.bind(("127.0.0.1", 0))
        report_url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}/"
        loopback_environment = {"RAY_USAGE_STATS_REPORT_URL": report_url, "no_proxy": "127.0.0.1"}
        # Without this file the head asks cloud metadata addresses where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=2"),
            *("--node-ip-address=127.0.0.1", f"--port={port}", f"--temp-dir={home}", "--object-store-memory=80000000"),
            *(
                "--include-dashboard=false",
                "--disable-usage-stats",
                "--no-monitor",
                f"--ray-client-server-port={client_port}",
            ),
        ]
        log = Path(home, "head.log")
        with log.open("w") as output:
            environment = os.environ | loopback_environment | {"HOME": home, "PYTHONUNBUFFERED": "1"}
            head = subprocess.Popen(
                command, cwd=home, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_S
            # The head logs this before its client server listens.
            while "Ray runtime started" not in log.read_text() or not is_listening(client_port):
                assert head.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"127.0.0.1:{port}", f"ray://127.0.0.1:{client_port}"
        finally:
            head.terminate()
            try:
                head.wait(SHUTDOWN_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                os.killpg(head.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def ray_address(ray_addresses):
    return ray_addresses[0]
