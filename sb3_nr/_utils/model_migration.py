"""Identifies a model whose zip holds no env id, by its spaces. Nothing else infers a model's env or features.

Such zips come from sb3-nr up to commit bd271a7, and from SB3's DQN. The tables describe those files, so they must not
change when an env gains a feature. The spaces are read from the text that SB3 stores beside each pickle, which runs no
code from the file.
"""

import base64
import re
from typing import Any

_SLICING_FEATURE_NAMES = """
    used_rows ue_numerology throughput_ratio latency_ratio others_throughput_met others_latency_met
    others_min_throughput_ratio
"""
# In column order, separated by white space.
_FEATURE_NAMES_BY_ENV_ID = {
    "NRQoS-v0": """
        is_mcs is_wideband is_uplink has_neighbours discards_late backlog load contention is_retx is_sr_only
        has_due_time is_gbr is_expired reliability_nines delay_budget age_fraction laxity retx_fits retx_laxity
        second_retx_fits second_retx_laxity late_ratio prb_usage demand_ratio max_demand_ratio hol_delay pf_metric
        due_service_time service_time idle_prbs allocated_prbs is_multiplexed predicted_sinr sinr_gain
        weighted_sinr_gain wideband_sinr_gain sinr_trend lowest_cqi_fraction csi_correlation sinr_std csi_age
        olla_offset recent_nacks expected_nacks sinr_margin normalized_margin prb_cost tb_size diversity
        capacity_ratio exceeds_capacity prb_demand
    """,
    "NRSliceCandidates-v0": """
        served_fraction completes_flow efficiency_loss extra_prbs extra_prb_fraction prbs_above_minimum
        relative_free_rows busy_ue_demand water_level_overshoot fills_slot fragmentation_increase unreachable_rows
        long_slot_area_loss relative_rate slack_fraction ue_time_contention flow_demand_ratio ue_demand_ratio
        numerology locked_numerology deadline_fraction avoids_split extends_tb demand_fraction area_fraction
        inverse_prb_count
    """,
    "NRQuota-v0": """
        quota prb_fraction throughput offered buffer delay late_fraction rate_deficit sla_missed_fraction mean_cqi
        sla_flow_fraction
    """,
    "NRSlice-v0": _SLICING_FEATURE_NAMES,
    "NRSlicePaper-v0": _SLICING_FEATURE_NAMES,
    "NRDelay-v0": "arrival_bits queued_bits hol_delay rb_capacity_bits",
}
# The entry of a Dict space that identifies an env, as Gymnasium prints it. The first match counts.
_PATTERN_BY_ENV_ID = {
    "NRQoS-v0": r"'candidates': Box\([^()]*\(\d+, 52\)",
    "NRSliceCandidates-v0": r"'candidates': Box\([^()]*\(\d+, 26\)",
    "NRCell-v0": r"'candidates': Box\(-4\.0, 4\.0, \(\d+, 12\)",
    "NRQuota-v0": r"'slices': Box\([^()]*\(\d+, 11\)",
    "NRSlice-v0": r"'state': Box\(0\.0, 1\.0, ",
    "NRSlicePaper-v0": r"'state': Box\(",
}
_SLICING_ENV_IDS = ("NRSlice-v0", "NRSlicePaper-v0")
_DELAY_VALUES_PER_UE = 3  # besides one capacity for each resource block


def identify_released_model(attributes: dict[str, Any]) -> tuple[str | None, tuple[str, ...] | None]:
    """Return a model's env id and feature names. Each is None if the spaces do not determine it.

    :param attributes: The parsed member `data` of the model's zip.
    """
    env_id = _identify_env(attributes["observation_space"], attributes["action_space"])
    if env_id not in _FEATURE_NAMES_BY_ENV_ID:
        return env_id, None
    return env_id, tuple(_FEATURE_NAMES_BY_ENV_ID[env_id].split())


def _identify_env(observation_space: dict[str, Any], action_space: dict[str, Any]) -> str | None:
    if "spaces" not in observation_space:
        return "NRDelay-v0" if _is_delay_env(observation_space, action_space) else None
    # `state` is a common key, but only the slicing envs store their options in its space.
    is_slicing_env = b"process_options" in base64.b64decode(observation_space[":serialized:"])
    for env_id, pattern in _PATTERN_BY_ENV_ID.items():
        if re.search(pattern, observation_space["spaces"]) and is_slicing_env == (env_id in _SLICING_ENV_IDS):
            return env_id
    return None


def _is_delay_env(observation_space: dict[str, Any], action_space: dict[str, Any]) -> bool:
    """NRDelay-v0 has U * (3 + B) observations from 0 to a finite bound, and U ** B actions, for U UEs and B RBs."""
    shape = observation_space.get("_shape") or []
    has_delay_bounds = re.fullmatch(r"\[[0.\s]+]", observation_space.get("low", "")) and re.fullmatch(
        r"\[[\d.e+\s]+]", observation_space.get("high", "")
    )
    if len(shape) != 1 or not has_delay_bounds or "n" not in action_space:
        return False
    for ue_count in range(1, shape[0] // (_DELAY_VALUES_PER_UE + 1) + 1):
        values_per_ue, remainder = divmod(shape[0], ue_count)
        if remainder == 0 and ue_count ** (values_per_ue - _DELAY_VALUES_PER_UE) == int(action_space["n"]):
            return True
    return False
