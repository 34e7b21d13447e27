"""The documented names in `env.unwrapped.view` and `info["figures"]`, and the fields behind them."""

import copy

import gymnasium as gym
import numpy as np
import pytest

import sb3_nr  # noqa: F401 (registers the envs)

# For each array of the view: its name in the `GnbState`, and the field behind each name that docs/envs.md lists.
DOCUMENTED_FIELDS = {
    "flows": (
        "flows",
        {
            "number": "scenario_index",
            "link": "link_index",
            "slice": "slice_index",
            "quota": "quota_index",
            "is_request": "is_sr_only",
            "latency_ms": "latency_ms",
            "reliability": "reliability",
            "rate_mbps": "rate_mbps",
            "priority": "priority",
            "granted_bits": "granted_bits",
            "queued_bits": "queued_bits",
        },
    ),
    "links": (
        "links",
        {
            "ue": "ue_index",
            "cell": "cell_index",
            "direction": "direction",
            "mean_snr_db": "mean_sinr_db",
            "measured_slot": "csi_measurement_slot",
            "free_processes": "free_harq_count",
        },
    ),
    "turn": (
        "occasion",
        {
            "slot": "pdcch_slot",
            "data_slot": "pxsch_slot",
            "direction": "direction",
            "cell": "cell_index",
            "waiting": "active_flow_count",
        },
    ),
    "packets": ("packets", {"arrival_ms": "arrival_ms", "end_bits": "end_bits"}),
    "quotas": ("quotas", {"dedicated_prbs": "dedicated_prbs", "min_prbs": "min_prbs", "max_prbs": "max_prbs"}),
}


@pytest.fixture
def env():
    env = gym.make("NRQuota-v0", scenario="three-slices", period_ms=10, continuous=True).unwrapped
    env.reset(seed=0)
    return env


def step_env(env):
    """Step with an equal split, and return the info."""
    return env.step(np.zeros(env.action_space.shape))[-1]


def assert_read_only_view(view, array):
    assert view.__array_interface__["data"][0] == array.__array_interface__["data"][0]
    assert (view.dtype, view.shape, view.strides) == (array.dtype, array.shape, array.strides)
    assert not view.flags.writeable


def test_documented_names_are_read_only_views_of_the_gnb_state(env):
    view = env.view
    step_env(env)
    gnb = env._engine.gnb
    assert_read_only_view(view.cqi, gnb.cqi)
    assert_read_only_view(view.waiting, gnb.active_flows)
    for view_name, (gnb_name, field_by_public_name) in DOCUMENTED_FIELDS.items():
        for public_name, field in field_by_public_name.items():
            assert_read_only_view(getattr(view, view_name)[public_name], getattr(gnb, gnb_name)[field])


def test_view_of_a_copied_env_follows_the_copy(env):
    view = env.view
    env_copy = copy.deepcopy(env)
    copy_view = env_copy.view
    step_env(env_copy)
    assert copy_view.turn["slot"][0] > view.turn["slot"][0]


def test_figures_have_the_documented_keys_and_keep_their_values(env):
    figures = step_env(env)["figures"]
    assert set(figures) == {
        *("packets", "delivered_packets", "judged_packets", "late_packets"),
        *("arrived_bits", "delivered_bits", "dropped_bits", "queued_bits"),
        *("prbs", "delay_sum_ms", "hol_delay_ms"),
    }
    assert not figures["packets"].flags.writeable
    packet_count = figures["packets"].sum()
    assert step_env(env)["figures"]["packets"].sum() > figures["packets"].sum() == packet_count
    with pytest.raises(KeyError, match="'bits' is not one of packets, "):
        figures["bits"]
