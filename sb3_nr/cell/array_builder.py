"""Builds the matrix channels of a run with `gnb_array`."""

import numpy as np

from sb3_nr.cell.channel_builder import compute_rbg_frequencies_hz, list_ue_channel_specs
from sb3_nr.cell.state import ArrayState, RankRange
from sb3_nr.link.layouts.geometry import Geometry, LinkBudget, mount_panel
from sb3_nr.link.mimo.builder import UeRadios, build_array_channels
from sb3_nr.link.mimo.state import Transmission
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.scenario import Scenario


def build_array_state(
    scenario: Scenario,
    gnb: GnbState,
    geometry: Geometry | None,
    budget: LinkBudget | None,
    avg_interference: np.ndarray,
    symbol_count: int,
) -> ArrayState | None:
    """Build the value of `SimState.array`.

    :param scenario: The scenario.
    :param gnb: The gNB's state.
    :param geometry: The drop of UEs.
    :param budget: Their mean SNRs.
    :param avg_interference: The initial value of `SimState.avg_interference`.
    :param symbol_count: The symbols whose transmissions are kept apart, or 0 if all grants last a slot.
    """
    if scenario.gnb_array is None:
        return None
    assert scenario.layout is not None and geometry is not None and budget is not None
    specs = list_ue_channel_specs(scenario, geometry)
    radios = UeRadios(
        antenna_counts=np.array([ue_group.rx_antenna_count for ue_group in scenario.ue_groups]),
        max_dopplers_hz=np.array([spec.compute_max_doppler_hz(scenario.carrier_ghz) for spec in specs]),
        has_fading=np.array([spec.has_fading for spec in specs]),
    )
    ranks = [
        scenario.get_ranks(scenario.ue_groups[ue_index], direction)
        for ue_index, direction in gnb.links[["ue_index", "direction"]].tolist()
    ]
    slot_shape = avg_interference.shape[1:]
    return ArrayState(
        channels=build_array_channels(
            mount_panel(scenario.layout, scenario.gnb_array),
            geometry,
            radios,
            np.array([budget.dl_snr, budget.ul_snr]),
            compute_rbg_frequencies_hz(scenario, gnb),
        ),
        rank_ranges=RankRange.zeros(len(ranks), min_layers=list(map(min, ranks)), max_layers=list(map(max, ranks))),
        transmissions=Transmission.zeros(slot_shape),
        symbol_transmissions=Transmission.zeros((symbol_count, *slot_shape)),
        grant_transmissions=Transmission.zeros(slot_shape[1:]),
        history=Transmission.zeros(avg_interference.shape, layers=1, power=avg_interference),
        layer_prbs=np.tile(gnb.rbg_sizes, (MAX_LAYERS, 1)),
        report_prbs=np.tile(gnb.rbg_sizes, (MAX_LAYERS, 1)),
        rbg_mask=np.zeros_like(gnb.rbg_sizes),
    )
