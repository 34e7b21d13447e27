"""Builds the radio environment of a run: the UE positions, the mean SNRs and the fading channels."""

import numpy as np

from sb3_nr import nr
from sb3_nr.cell.gnb_builder import get_implementation_loss_db
from sb3_nr.cell.seeds import RunSeeds
from sb3_nr.link.channel import Channels, LinkConfig, generate_channels
from sb3_nr.link.layouts.drop import GroupDrop, drop_ue_groups
from sb3_nr.link.layouts.geometry import Geometry, LinkBudget, compute_link_budget
from sb3_nr.link.specs import Channel
from sb3_nr.link.timing import RunTiming
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.carrier import BASE_PRB_BANDWIDTH_HZ
from sb3_nr.nr.mcs import get_cqi_efficiencies
from sb3_nr.nr.tdd import UL
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.ues import UEGroup


def build_geometry(scenario: Scenario, seeds: RunSeeds) -> Geometry | None:
    """Drop the UEs in the scenario's layout, or return None if it has none.

    :param scenario: The scenario.
    :param seeds: Determine the positions that the scenario does not give, and the propagation conditions.
    """
    if scenario.layout is None:
        return None
    groups = [
        GroupDrop(scenario.count_ues(ue_group), ue_group.count_per_cell, ue_group.positions_m or ())
        for ue_group in scenario.ues
    ]
    seed = seeds.derive_shared_seed("layout")
    return drop_ue_groups(scenario.layout, groups, scenario.bandwidth_mhz, seed, scenario.gnb_array)


def build_link_budget(scenario: Scenario, gnb: GnbState, geometry: Geometry | None) -> LinkBudget | None:
    """Compute the mean SNRs between all UEs and cells of the scenario's layout, or return None if it has none.

    :param scenario: The scenario.
    :param gnb: The gNB's state.
    :param geometry: The result of `build_geometry`.
    """
    if geometry is None:
        return None
    assert scenario.layout is not None
    prb_count = int(gnb.config["prb_count"][0])
    numerology = scenario.allowed_numerologies[0]
    return compute_link_budget(scenario.layout, geometry, scenario.bandwidth_mhz, numerology, prb_count)


def build_channels(
    scenario: Scenario,
    gnb: GnbState,
    geometry: Geometry | None,
    budget: LinkBudget | None,
    seeds: RunSeeds,
    timing: RunTiming,
) -> tuple[Channels, np.ndarray]:
    """Generate each link's channel.

    :param scenario: The scenario.
    :param gnb: The gNB's state. In a layout, this function sets `full_power_prbs` of its uplinks.
    :param geometry: The result of `build_geometry`.
    :param budget: The result of `build_link_budget`.
    :param seeds: Determine the fading.
    :param timing: The run's warm-up and trace segments.
    :return: The channels, and the array for `SimState.coupling`.
    """
    if budget is None:
        mean_snrs = _get_uplink_snrs(scenario, gnb)
        coupling = np.zeros((len(gnb.links), 1), np.float32)
    else:
        mean_snrs, coupling = _apply_link_budget(scenario, gnb, budget)

    specs = list_ue_channel_specs(scenario, geometry)
    if scenario.gnb_array:  # `SimState.array` has the fading
        specs = [Channel(fading="none")] * len(specs)
    first_flows = [scenario.flows[index] for index in gnb.flows["scenario_index"][gnb.links["first_flow_index"]]]
    link_seeds = [seeds.derive_ue_seed("fading", *key) for key in gnb.links[["ue_index", "direction"]].tolist()]
    link_configs = [
        LinkConfig(
            spec=specs[flow.ue],
            diversity_order=flow.group.diversity_order,
            mcs_table=flow.group.mcs_table,
            index_in_group=flow.index_in_group,
            mean_snr=mean_snr,
            seed=link_seed,
        )
        for flow, mean_snr, link_seed in zip(first_flows, mean_snrs, link_seeds, strict=True)
    ]
    centres_hz = compute_rbg_frequencies_hz(scenario, gnb)
    channels = generate_channels(
        link_configs, centres_hz, scenario.carrier_ghz, get_implementation_loss_db(scenario), timing
    )
    return channels, coupling


def compute_relative_rbg_centres(gnb: GnbState) -> np.ndarray:
    """Compute the centre of each RBG, from 0 at the carrier's lower edge to 1 at its upper edge.

    :param gnb: The gNB's state.
    """
    rbg_sizes = gnb.rbg_sizes.astype(float)
    return (rbg_sizes.cumsum() - rbg_sizes / 2) / rbg_sizes.sum()


def compute_rbg_frequencies_hz(scenario: Scenario, gnb: GnbState) -> np.ndarray:
    """Compute the centre of each RBG, from the carrier's lower edge. Channels are evaluated there.

    :param scenario: The scenario.
    :param gnb: The gNB's state.
    """
    return compute_relative_rbg_centres(gnb) * scenario.frequency_unit_count * BASE_PRB_BANDWIDTH_HZ


def list_ue_channel_specs(scenario: Scenario, geometry: Geometry | None) -> list[Channel]:
    """List each UE's `channel`. That of a UE in a car has the layout's `car_speed_kmh`.

    :param scenario: The scenario.
    :param geometry: The result of `build_geometry`.
    """
    specs = {id(ue_group): _get_channel_spec(ue_group) for ue_group in scenario.ues}
    ue_specs = [specs[id(ue_group)] for ue_group in scenario.ue_groups]
    if scenario.layout and scenario.layout.car_speed_kmh is not None:
        assert geometry is not None and geometry.is_indoor is not None
        for ue_index in np.flatnonzero(~geometry.is_indoor):
            fields = dict(ue_specs[ue_index]) | {"speed_kmh": scenario.layout.car_speed_kmh}
            ue_specs[ue_index] = Channel.model_construct(None, **fields)  # its `doppler_hz` is then unused
    return ue_specs


def _get_uplink_snrs(scenario: Scenario, gnb: GnbState) -> list[float | None]:
    """Return the linear mean SNR of each uplink with an `uplink_snr_db`, and None for every other link."""
    mean_snrs: list[float | None] = []
    for ue_index, direction in zip(gnb.links["ue_index"].tolist(), gnb.links["direction"].tolist(), strict=True):
        channel = scenario.ue_groups[ue_index].channel
        if direction == UL and channel and channel.uplink_snr_db is not None:
            mean_snrs.append(10 ** (channel.uplink_snr_db / 10))
        else:
            mean_snrs.append(None)
    return mean_snrs


def _apply_link_budget(scenario: Scenario, gnb: GnbState, budget: LinkBudget) -> tuple[list[float | None], np.ndarray]:
    """Set the uplink power limits, and return each link's linear mean SNR and its coupling with the other cells."""
    ue_indices = gnb.links["ue_index"]
    is_uplink = gnb.links["direction"] == UL
    gnb.links["full_power_prbs"][is_uplink] = budget.full_power_prbs[ue_indices[is_uplink]]

    coupling = np.where(is_uplink[:, None], budget.ul_snr[ue_indices], budget.dl_snr[ue_indices]).astype(np.float32)
    serving_entries = (np.arange(len(gnb.links)), gnb.links["cell_index"])
    # Combining adds up the branches' signals but not their interference, and the layers divide the power.
    ue_groups = [scenario.ue_groups[ue_index] for ue_index in ue_indices]
    gains = [ue_group.diversity_order / ue_group.min_layers for ue_group in ue_groups]
    mean_snrs = coupling[serving_entries] * gains
    coupling[serving_entries] = 0
    return mean_snrs.tolist(), coupling


def _get_channel_spec(ue_group: UEGroup) -> Channel:
    """Return a UE's `channel`. One with only an `mcs` or a `cqi` gets a constant channel with the nearest CQI."""
    if ue_group.channel:
        return ue_group.channel
    if ue_group.mcs is None:
        return Channel(cqi=ue_group.cqi)
    efficiency = nr.get_mcs_entry(ue_group.mcs, ue_group.mcs_table).bits_per_re
    return Channel(cqi=int(np.abs(get_cqi_efficiencies(ue_group.mcs_table) - efficiency).argmin()))
