"""The mock gNB's protocol: OCUDU's replies, its errors, and the commands that succeed without an effect."""

import json
import re

import pytest
from websockets.sync.client import connect

import sb3_nr
from sb3_nr.envs.quota_kernel import FIRST_SLICE_QUOTA
from sb3_nr.ran.mock_gnb import MockGnb
from sb3_nr.ran.mock_server import MockServer

CONTROL_SLICE = {"plmn": "00101", "sst": 2}


def build_request(member=CONTROL_SLICE, **policy_keys):
    policies = {"resourceType": "PRB", "rRMPolicyMemberList": [member]} | policy_keys
    policies = {key: value for key, value in policies.items() if value is not None}
    return json.dumps({"cmd": "rrm_policy_ratio_set", "policies": policies})


def send_request(server, request):
    with connect(server.url, proxy=None) as websocket:
        websocket.send(request)
        return json.loads(websocket.recv(timeout=10))


@pytest.fixture(scope="module")
def server():
    with MockServer(lambda *_: pytest.fail("an invalid command was applied")) as server:
        yield server


@pytest.mark.parametrize(
    ("request_frame", "error_pattern", "has_cmd"),
    [
        ('{"cmd": "rrm_policy_ratio_set"}', "'policies' is required", True),
        (build_request(resourceType=None), "'resourceType' is required", True),
        (build_request(resourceType=1), "'resourceType' must be a string", True),
        (build_request(resourceType="DRB"), "'resourceType' must be 'PRB', not 'DRB'", True),
        (build_request(rRMPolicyMemberList={}), "'rRMPolicyMemberList' must be an array", True),
        (build_request({"plmn": "00101"}), "'sst' is required", True),
        (build_request({"plmn": "101", "sst": 1}), "'plmn' must be .* not '101'", True),
        (build_request(CONTROL_SLICE | {"sst": 256}), "'sst' must be from 0 to 255, not 256", True),
        (build_request(CONTROL_SLICE | {"sd": 2**24}), "'sd' must be from 0 to 16777215", True),
        (build_request(min_prb_policy_ratio=20.0), "'min_prb_policy_ratio' must be an integer", True),
        (build_request(max_prb_policy_ratio=101), "'max_prb_policy_ratio' must be from 0 to 100, not 101", True),
        (build_request(dedicated_ratio=-1), "'dedicated_ratio' must be from 0 to 100, not -1", True),
        ('{"cmd": "reboot"}', "'cmd' must be one of help, .* not 'reboot'", True),
        ('{"cmd": "version", "version": "2.0"}', "'version' must be '1.0', not '2.0'", True),
        ('{"cmd": "version", "version": "x"}', "'version' must be '1.0', not 'x'", True),
        ('{"cmd": "version", "version": NaN}', "NaN is not valid JSON", False),
        ("{}", "'cmd' is required", False),
        ("{", "line 1", False),
        (b"{}", "must be a text frame", False),
    ],
)
def test_error_replies(server, request_frame, error_pattern, has_cmd):
    """A running OCUDU (28e90928c7) rejected each of these requests, and its reply had `cmd` in the same cases."""
    reply = send_request(server, request_frame)
    assert re.search(error_pattern, reply["error"])
    assert ("cmd" in reply) == has_cmd
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}", reply["timestamp"])


def test_inactive_cell_and_quit():
    with MockServer(lambda *_: pytest.fail("the command was applied")) as server:
        assert send_request(server, '{"cmd": "version"}')["result"]["remote_control_version"] == "1.0"
        assert send_request(server, '{"cmd": "metrics_subscribe"}')["result"] == {"metrics_version": "1.7"}
        server.is_cell_active = False
        assert "cell is inactive" in send_request(server, build_request(min_prb_policy_ratio=1))["error"]
        assert "error" not in send_request(server, '{"cmd": "quit"}')
        assert "has stopped" in send_request(server, '{"cmd": "version"}')["error"]


@pytest.mark.parametrize(
    ("request_frame", "expected_prbs"),  # dedicated, min and max, of 52 PRBs
    [
        (build_request(min_prb_policy_ratio=25, max_prb_policy_ratio=90), (0, 13, 46)),
        (build_request(max_prb_policy_ratio=90, dedicated_ratio=20), (0, 0, 46)),
        (build_request(min_prb_policy_ratio=50, max_prb_policy_ratio=100), (5, 26, 52)),
        (build_request(min_prb_policy_ratio=60, max_prb_policy_ratio=40), (5, 26, 52)),
        (build_request(), (5, 26, 52)),
        (build_request(CONTROL_SLICE | {"sd": 1}, min_prb_policy_ratio=25), (5, 26, 52)),
    ],
    ids=["change", "absent min", "same ratios", "min above max", "no ratios", "unknown slice"],
)
def test_successful_replies_and_their_effect(scenario, slice_map, request_frame, expected_prbs):
    keys = scenario.model_dump(exclude_unset=True) | {"quotas": {"control": {"dedicated": 10, "min": 50}}}
    gnb = MockGnb(sb3_nr.load_scenario(keys), slice_map)
    with MockServer(gnb.set_ratios) as server:
        assert send_request(server, request_frame).keys() == {"cmd", "timestamp"}
    limits = gnb.engine.gnb.quotas[0, FIRST_SLICE_QUOTA]
    assert (limits["dedicated_prbs"], limits["min_prbs"], limits["max_prbs"]) == expected_prbs
