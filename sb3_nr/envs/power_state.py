"""The state of NRPower-v0 beside that of the engine, and the table of a cell's actions."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Flag, Record, RecordArray, RecordMatrix
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.cell.metrics.totals import FlowTotals
from sb3_nr.mac.gnb_state import INVALID_INDEX, RATE_GRACE_MS, GnbState
from sb3_nr.mac.neighbours import zero_serving_cells
from sb3_nr.nr.power import AWAKE, DEEP_SLEEP, LIGHT_SLEEP
from sb3_nr.nr.qos import FIVE_QIS
from sb3_nr.nr.tdd import DIRECTIONS, DL, UL

# The values of `CellControl.phase`.
HOLDING = 0  # the cell stays as it is, awake or asleep
SERVING = 1  # it wakes, and sends its backlog
AWAITING_FEEDBACK = 2  # it sends only retransmissions, until the backlog is acknowledged

_BEST_EFFORT_BUDGET_MS = FIVE_QIS[9].delay_budget_ms  # that of the default bearer
# By direction: two retransmissions and, in the uplink, the buffer status report before them
_GUARD_ROUND_TRIPS = (2, 3)
# A link is exposed if the other cells together are above the noise, and less than this ratio below its own cell.
_MAX_EXPOSED_SIR = 30.0
_EXPOSED_ROUND_TRIPS = 2  # the further ones of such a link


class CellAction(Record):
    """One of the actions of a cell. `ActionTable.powers` has its power levels."""

    sleep_state: int  # AWAKE, LIGHT_SLEEP or DEEP_SLEEP
    serves_first: Flag  # the cell sleeps only after it has delivered its backlog
    power_db: float  # the mean level of the sub-bands that are on
    band_fraction: float  # the fraction of the sub-bands that are on


class ActionTable(NamedTuple):
    """The actions of one cell."""

    actions: RecordArray[CellAction]
    powers: np.ndarray  # [action, sub-band], relative to the nominal power. 0 is off, and NaN leaves it unchanged


class PowerClock(Record):
    """The timing of the current period, and the settings of the run."""

    period_slots: int
    start_slot: int
    end_slot: int
    control_slot: int  # the next slot at whose start `update_cells` must run
    sla_weight: float
    has_interference: Flag  # a UE receives another cell above the noise


class CellControl(Record):
    """One cell's progress through its action, and its running averages."""

    phase: int
    sleep_state: int  # that of its latest action
    serve_slot: int  # the data that has arrived by the start of this slot is its backlog
    backlog_end_ms: float  # a block whose first transmission is delivered by then may hold data of the backlog
    service_ms: float  # the average time from `serve_slot` to the sleep
    has_fixed_mcs: Flag  # a downlink has no channel, so a lower power would cost it nothing
    power_db: float  # the mean level of its RBGs, relative to the nominal one. An RBG that is off counts as 0 dB
    start_energy: float  # `CellEnergy.extra_energy` at the start of the period
    charged_service_ms: float  # the service time of the backlog for which its rewards have been charged


class CellDemand(Record):
    """What one direction of a cell has to deliver, as the gNB knows it at the start of a period."""

    slack_ms: float  # the time until the earliest deadline of the data that it has or may have, less the guard time
    empty_slack_ms: float  # the same without a backlog
    service_ms: float  # the time that its backlog takes on the whole carrier
    low_power_service_ms: float  # the same at a lower power
    load: float  # the fraction of the time that its mean traffic takes
    low_power_load: float
    coverage_margin_db: float  # that of its weakest reachable link


class LinkAverages(Record):
    """The gNB's averages of one link's reports and feedback."""

    re_per_ms: float  # of its whole band, in its direction
    harq_guard_ms: float  # the time of the round trips that a sleep must leave
    is_exposed: Flag  # a neighbour that wakes up can lower its SINR by more than HARQ recovers
    report_count: int  # the counts that the averages include
    ack_count: int
    nack_count: int
    sample_count: int  # of `sinr_db`
    sinr_db: float  # of the wideband CQI, converted to the nominal power
    saturation: float  # the fraction of its reports with the highest CQI
    coverage: float  # the fraction of its reports with a CQI above 0
    bler: float
    bits_per_ms: float  # what its whole band delivers at `sinr_db` and `bler`
    low_power_bits_per_ms: float  # the same at a lower power


class FlowAverages(Record):
    """The gNB's average of one flow's traffic."""

    budget_ms: float  # its deadline, or how long its data may wait without one
    guard_ms: float  # what a sleep must leave of that time
    known_bits: int  # all that the gNB knew to have arrived, at the start of the period
    bits_per_ms: float
    lateness: float  # the average of `compute_lateness`, which only the reward reads


@state_tuple
class PowerState(NamedTuple):
    """All that the kernels of NRPower-v0 keep between their calls."""

    clock: RecordArray[PowerClock]  # one element
    actions: RecordArray[CellAction]
    action_powers: np.ndarray
    subband_indices: np.ndarray  # [RBG]
    nominal_powers: np.ndarray  # [cell, RBG]: the pattern of `frequency_reuse`, which the levels multiply
    new_powers: np.ndarray  # [RBG]: a work buffer
    cells: RecordArray[CellControl]
    demands: RecordMatrix[CellDemand]  # [cell, direction]
    links: RecordArray[LinkAverages]
    flows: RecordArray[FlowAverages]
    first_flow_indices: np.ndarray  # [direction, cell], with one more column for the end of the last cell
    totals: RecordMatrix[FlowTotals]  # [PERIOD_START or PERIOD_END, flow]
    rewards: np.ndarray  # [cell]: those of the last complete period


def build_action_table(power_levels_db: Sequence[float], subband_count: int) -> ActionTable:
    """List a cell's actions: staying awake, serving before light and before deep sleep, and the two sleeps.

    :param power_levels_db: The levels of a sub-band beside off.
    :param subband_count: The number of sub-bands. The last one's level changes fastest from action to action.
    """
    levels = [*(10 ** (level_db / 10) for level_db in power_levels_db), 0.0]
    patterns = list(product(levels, repeat=subband_count))
    rows = [(AWAKE, False, pattern) for pattern in patterns]
    rows += [(state, True, pattern) for state in (LIGHT_SLEEP, DEEP_SLEEP) for pattern in patterns if any(pattern)]
    rows += [(state, False, (np.nan,) * subband_count) for state in (LIGHT_SLEEP, DEEP_SLEEP)]
    sleep_states, serves_first, powers = zip(*rows, strict=True)
    is_on = np.array(powers) > 0
    levels_db = 10 * np.log10(np.where(is_on, powers, 1.0))
    actions = CellAction.zeros(
        len(rows),
        sleep_state=sleep_states,
        serves_first=serves_first,
        power_db=levels_db.sum(axis=1) / np.maximum(is_on.sum(axis=1), 1),
        band_fraction=is_on.mean(axis=1),
    )
    return ActionTable(actions, np.array(powers))


def create_power_state(
    gnb: GnbState, table: ActionTable, clock: RecordArray[PowerClock], rewards: np.ndarray
) -> PowerState:
    """Create the state before the first period.

    :param gnb: The gNB's state of a run that has not started.
    :param table: The actions of a cell.
    :param clock: The period and the weight.
    :param rewards: The array by cell to which the kernel writes the rewards.
    """
    links = gnb.links
    flows = gnb.flows
    slot_ms = gnb.config["slot_ms"][0]
    cell_count, rbg_count = gnb.network.dl_power.shape
    neighbour_snrs = zero_serving_cells(gnb, gnb.network.reported_snrs).sum(axis=1)
    serving_snrs = gnb.network.reported_snrs[np.arange(len(links)), links["cell_index"]]
    is_exposed = (neighbour_snrs > 1) & (serving_snrs < _MAX_EXPOSED_SIR * neighbour_snrs)
    clock["has_interference"] = (neighbour_snrs > 1).any()
    round_trips = np.take(_GUARD_ROUND_TRIPS, links["direction"]) + _EXPOSED_ROUND_TRIPS * is_exposed
    harq_rtts_ms = gnb.tdd_slots["harq_rtt_slots"].mean(axis=0)[links["direction"]] * slot_ms
    re_per_prb_ms = gnb.tdd_slots["re_per_prb"].mean(axis=0) / slot_ms
    is_fixed = (links["fixed_mcs"] != INVALID_INDEX) & (links["direction"] == DL)
    default_budgets_ms = np.where(flows["rate_mbps"] > 0, RATE_GRACE_MS, _BEST_EFFORT_BUDGET_MS)
    flow_keys = (links["direction"] * cell_count + links["cell_index"])[flows["link_index"]]
    return PowerState(
        clock=clock,
        actions=table.actions,
        action_powers=table.powers,
        subband_indices=np.arange(rbg_count) * table.powers.shape[1] // rbg_count,
        nominal_powers=gnb.network.dl_power.copy(),
        new_powers=np.zeros_like(gnb.network.dl_power[0]),
        cells=CellControl.zeros(cell_count, has_fixed_mcs=np.isin(range(cell_count), links["cell_index"][is_fixed])),
        demands=CellDemand.zeros((cell_count, len(DIRECTIONS))),
        links=LinkAverages.zeros(
            len(links),
            harq_guard_ms=round_trips * harq_rtts_ms,
            is_exposed=is_exposed,
            re_per_ms=re_per_prb_ms[links["direction"]] * gnb.network.link_band_prbs.sum(axis=1),
        ),
        flows=FlowAverages.zeros(
            len(flows),
            budget_ms=np.where(np.isfinite(flows["latency_ms"]), flows["latency_ms"], default_budgets_ms),
        ),
        first_flow_indices=flow_keys.searchsorted(np.array([[DL], [UL]]) * cell_count + np.arange(cell_count + 1)),
        totals=FlowTotals.zeros((2, len(flows))),
        rewards=rewards,
    )
