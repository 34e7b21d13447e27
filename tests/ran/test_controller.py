"""The controller against scripted servers on loopback: its commands, and its reaction to each kind of fault."""

import csv
import json
import logging
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from websockets.sync.server import serve

import sb3_nr
from sb3_nr.envs.quota_metrics import UeMetrics
from sb3_nr.ran.controller import Controller
from sb3_nr.ran.mock_server import MockServer
from sb3_nr.ran.policies import create_demand_policy, create_fixed_policy
from sb3_nr.ran.protocol import SliceId, build_ratio_command
from sb3_nr.ran.slice_map import SliceMap

WAIT_TIMEOUT_S = 60
SCENARIO_RATIOS = [(60, 100), (30, 100), (0, 80)]
SPLIT = [10, 20, 70]
SPLIT_RATIOS = [(10, 100), (20, 100), (70, 80)]
UE = {"rnti": 0x4605, "dl_brate": 2e6, "ul_brate": 0, "dl_bs": 100, "bsr": 0}
REPORT = {"cells": [{"ue_list": [UE]}]}


class RecordingGnb:
    """Holds the ratios that a server has set, and the highest sum that their minima have had."""

    def __init__(self, slice_map):
        self._slice_ids = slice_map.slice_ids
        self.ratios = list(SCENARIO_RATIOS)
        self.command_count = 0
        self.max_min_sum = 0

    def set_ratios(self, slice_id, min_ratio, max_ratio):
        self.ratios[self._slice_ids.index(slice_id)] = (min_ratio, max_ratio)
        self.command_count += 1
        self.max_min_sum = max(self.max_min_sum, sum(min_ratio for min_ratio, _ in self.ratios))


class ControllerRun:
    """A controller in a background thread, with the events that it has reported."""

    def __init__(self, controller, executor):
        self.controller = controller
        self.events = []
        self.future = executor.submit(controller.run, on_event=self.events.append)

    def publish_and_wait(self, server, message):
        """Publish a message, and return the event that it causes."""
        event_count = len(self.events)
        server.publish(message)
        wait_until(lambda: len(self.events) > event_count)
        return self.events[event_count]

    def stop(self):
        self.controller.stop()
        return self.future.result(WAIT_TIMEOUT_S)


def wait_until(condition):
    deadline_s = time.monotonic() + WAIT_TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.002)


@pytest.fixture
def gnb(slice_map):
    return RecordingGnb(slice_map)


@pytest.fixture
def server(gnb):
    with MockServer(gnb.set_ratios) as server:
        yield server


@pytest.fixture
def start_controller(scenario, slice_map, caplog):
    """A function that starts a controller of SPLIT, and waits for its subscription if it is given a `MockServer`."""
    caplog.set_level(logging.INFO, "sb3_nr")
    runs = []

    def start(server, policy=None, **options):
        policy = policy or create_fixed_policy(SPLIT, scenario)
        url = server if isinstance(server, str) else server.url
        runs.append(
            ControllerRun(Controller(policy, scenario, slice_map, url, **{"timeout_s": 30} | options), executor)
        )
        assert isinstance(server, str) or server.has_subscriber.wait(WAIT_TIMEOUT_S)
        return runs[-1]

    with ThreadPoolExecutor() as executor:
        yield start
        for run in runs:
            run.controller.stop()


@contextmanager
def serve_handler(handler, **options):
    """Serve on loopback with a connection handler of the test's own, and yield the URL."""
    with serve(handler, "127.0.0.1", 0, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def test_sets_only_changes_keeps_the_minima_within_100_and_restores(server, gnb, start_controller, caplog):
    run = start_controller(server)
    wait_until(lambda: "control (plmn 00101, sst 2): min 60%, max 100%" in caplog.text)
    assert gnb.command_count == 0
    run.publish_and_wait(server, REPORT)
    run.publish_and_wait(server, REPORT)
    assert (gnb.ratios, gnb.command_count) == (SPLIT_RATIOS, 3)
    assert run.stop()
    assert (gnb.ratios, gnb.max_min_sum) == (SCENARIO_RATIOS, 100)
    assert not server.has_quit.is_set()


def test_dry_run_sets_nothing(server, gnb, start_controller):
    run = start_controller(server, dry_run=True)
    assert run.publish_and_wait(server, REPORT).ratios == SPLIT_RATIOS
    assert run.stop()
    assert gnb.command_count == 0


def test_accepts_empty_lists_absent_keys_and_other_layers(server, scenario, start_controller):
    run = start_controller(server, create_demand_policy(scenario))
    server.publish({"rlc_metrics": {"ue_id": 0, "drb_id": 1}})
    server.publish({"du": {}})
    reports = [
        {"cells": []},
        {"cells": [{"cell_metrics": {"pci": 1}}]},
        {"cells": [{"ue_list": [], "event_list": [{"rnti": 1, "event_type": "ue_rem"}]}]},
        {"cells": [{"ue_list": [UE | {"cqi": -1, "pusch_snr_db": 20.5}]}]},
    ]
    events = [run.publish_and_wait(server, report) for report in reports]
    assert [(event.kind, len(event.ues[0])) for event in events] == [("set", 0), ("set", 0), ("set", 0), ("set", 1)]
    assert run.stop()


def test_reports_unknown_ues_and_reloads_the_slice_map(server, start_controller, tmp_path, caplog):
    path = tmp_path / "slices.yml"
    path.write_text(path.read_text().replace(", default: true", ""))
    run = start_controller(server)
    report = {"cells": [{"ue_list": [UE, UE | {"rnti": 0x4711}]}]}
    assert run.publish_and_wait(server, report).unknown_ue_count == 1
    assert "ignored: 0x4711" in caplog.text
    path.write_text(path.read_text().replace("17922", "17922, 0x4711"))
    assert len(run.publish_and_wait(server, report).ues[0]) == 2
    path.write_text("control: [")
    assert len(run.publish_and_wait(server, report).ues[0]) == 2
    assert "The previous slice map stays in use" in caplog.text


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("not JSON", "not a JSON object"),
        ({"cells": {}}, "cells: Input should be a valid list"),
        ({"cells": [{"ue_list": [{"rnti": 1}]}]}, "dl_brate: Field required"),
        ({"cells": [{"ue_list": [UE | {"dl_bs": None}]}]}, "dl_bs"),
        ({"cells": [{"ue_list": [UE | {"dl_brate": float("nan")}]}]}, "dl_brate"),
        ({"cells": [{"ue_list": [UE | {"bsr": -1}]}]}, "bsr"),
        (REPORT | {"timestamp": "2020-01-01T00:00:00.000"}, "stale metrics: by its timestamp"),
    ],
)
def test_restores_on_bad_metrics_and_resumes(server, gnb, start_controller, caplog, message, cause):
    run = start_controller(server)
    run.publish_and_wait(server, REPORT)
    assert run.publish_and_wait(server, message).kind == "restored"
    assert gnb.ratios == SCENARIO_RATIOS
    assert cause in caplog.text
    run.publish_and_wait(server, REPORT)
    assert gnb.ratios == SPLIT_RATIOS
    assert run.stop()


def test_restores_and_stops_if_only_other_layers_report(server, gnb, start_controller, caplog):
    run = start_controller(server, timeout_s=0.5, retry_s=0.1)
    run.publish_and_wait(server, REPORT)
    wait_until(lambda: server.publish({"du": {}}) or run.future.done())
    assert not run.future.result()
    assert (gnb.ratios, gnb.command_count) == (SCENARIO_RATIOS, 6)
    assert "stale metrics: no scheduler report" in caplog.text


def test_restores_after_a_restart_of_the_server(gnb, start_controller, caplog):
    with MockServer(gnb.set_ratios) as server:
        run = start_controller(server)
        run.publish_and_wait(server, REPORT)
    wait_until(lambda: "Cannot restore the quotas yet" in caplog.text)
    with MockServer(gnb.set_ratios, server.port):
        assert not run.future.result(WAIT_TIMEOUT_S)
    assert gnb.ratios == SCENARIO_RATIOS


def test_names_the_quotas_that_it_cannot_restore(server, start_controller, caplog):
    run = start_controller(server, retry_s=0)
    run.publish_and_wait(server, REPORT)
    server.is_cell_active = False
    assert not run.stop()
    assert "Could not restore" in caplog.messages[-1]
    assert "video (plmn 00101, sst 1, sd 2): min 30%, max 100%" in caplog.messages[-1]


def test_restores_if_the_event_handler_raises(server, gnb, scenario, slice_map):
    def raise_disk_full(event):
        raise OSError("disk full")

    controller = Controller(create_fixed_policy(SPLIT, scenario), scenario, slice_map, server.url, timeout_s=30)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(controller.run, WAIT_TIMEOUT_S, raise_disk_full)
        server.has_subscriber.wait(WAIT_TIMEOUT_S)
        server.publish(REPORT)
        assert str(future.exception(WAIT_TIMEOUT_S)) == "disk full"
    assert (gnb.ratios, gnb.command_count) == (SCENARIO_RATIOS, 6)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"cmd": "rrm_policy_ratio_set", "error": "cell is inactive"}, "cell is inactive"),
        ({"error": "gNB has stopped"}, "gNB has stopped"),
        (None, "no reply to rrm_policy_ratio_set"),
    ],
)
def test_restores_after_a_command_fails(start_controller, caplog, reply, cause):
    """The second command fails. The gNB may have applied it, so both slices are restored, in a safe order."""
    minima = []

    def handle_connection(connection):
        for frame in connection:
            request = json.loads(frame)
            if "policies" in request:
                minima.append(request["policies"]["min_prb_policy_ratio"])
            connection.send(json.dumps(REPORT))  # metrics arrive between a command and its reply
            if len(minima) != 2:
                connection.send(json.dumps({"cmd": request["cmd"]}))
            elif reply:
                connection.send(json.dumps(reply))

    with serve_handler(handle_connection) as url:
        assert not start_controller(url, timeout_s=1).future.result(WAIT_TIMEOUT_S)
    assert minima == [10, 20, 30, 60]
    assert cause in caplog.text


def test_explains_a_gnb_without_json_metrics(start_controller, caplog):
    def reject_commands(connection):
        for frame in connection:
            connection.send(json.dumps({"cmd": json.loads(frame)["cmd"], "error": "no such command"}))

    with serve_handler(reject_commands) as url:
        assert not start_controller(url).future.result(WAIT_TIMEOUT_S)
    assert "metrics.enable_json" in caplog.text


def test_follows_no_redirect_and_uses_no_proxy(server, start_controller, caplog, monkeypatch):
    def redirect_to_server(connection, request):
        response = connection.respond(302, "")
        response.headers["Location"] = server.url
        return response

    monkeypatch.setenv("ws_proxy", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("no_proxy", "")
    with serve_handler(lambda connection: None, process_request=redirect_to_server) as url:
        assert not start_controller(url).future.result(WAIT_TIMEOUT_S)
    assert "cannot follow redirect" in caplog.text
    assert not server.has_subscriber.is_set()


@pytest.mark.parametrize("ratios", [(20.0, 100), (True, 100), (60, 40), (-1, 100), (0, 101)])
def test_invalid_ratios_make_no_command(ratios):
    with pytest.raises(ValueError, match="must be integers with 0 <= min <= max <= 100"):
        build_ratio_command(SliceId("00101", 1, 1), *ratios)


def test_dedicated_prbs_need_consent(server, scenario, slice_map):
    scenario = sb3_nr.load_scenario(scenario.model_dump(exclude_unset=True) | {"quotas": {"video": {"dedicated": 5}}})
    arguments = (create_demand_policy(scenario), scenario, slice_map, server.url)
    with pytest.raises(sb3_nr.InputError, match=r"dedicated PRBs of video.*--clear-dedicated"):
        Controller(*arguments)
    assert Controller(*arguments, clear_dedicated=True).run(duration_s=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("video:", "audio:", "an entry for each of the scenario's slices, control, video, broadband"),
        ("sst: 1, sd: 2", "sst: 2", "control and video have the same plmn, sst and sd"),
        ("plmn: 00101", "plmn: 101", "video: plmn: must be the 5 or 6 digits"),
        ("0x4605", "phone", r"control: rntis\[0\]: should be a valid integer"),
        ("rntis", "rnti", "rnti: unknown key"),
    ],
)
def test_invalid_slice_maps(scenario, slice_map, tmp_path, old, new, message):
    path = tmp_path / "slices.yml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(sb3_nr.InputError, match=message):
        SliceMap(path, scenario.slice_names)


def test_slice_map_matches_by_rnti_index_and_default(slice_map):
    identities = [{"rnti": 17922}, {"rnti": 9, "ue": 2}, {"rnti": 17922, "ue": 2}, {"rnti": 9, "ue": 3}]
    assert [slice_map.find_slices(UeMetrics(**UE | keys)) for keys in identities] == [[0], [1], [0, 1], [2]]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_command_restores_on_a_signal_and_logs(server, gnb, tmp_path, signal_number):
    options = ["--scenario", "cell.yml", "--slice-map", "slices.yml", "--url", server.url, "--log", "log.csv"]
    command = [sys.executable, "-m", "sb3_nr", "control", "--split", "10,20,70", "--duration-s", "60", *options]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert server.has_subscriber.wait(WAIT_TIMEOUT_S)
        server.publish(REPORT)
        wait_until(lambda: gnb.ratios == SPLIT_RATIOS)
        process.send_signal(signal_number)
        output, _ = process.communicate(timeout=WAIT_TIMEOUT_S)
    assert (process.returncode, gnb.ratios) == (130, SCENARIO_RATIOS)
    assert "DL Mbit/s" in output
    with (tmp_path / "log.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["slice"] == "control"]
    assert [(row["event"], row["dl_mbps"], row["min_percent"]) for row in rows] == [
        ("set", "2.0", "10"),
        ("restored", "", "60"),
    ]
