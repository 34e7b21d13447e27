"""NRPower-v0: the control of each cell's downlink power and sleep, over any slot scheduler."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import label_space
from sb3_nr.envs.period_base import PeriodEnv
from sb3_nr.envs.power_features import FEATURES, MAX_FEATURE_VALUE
from sb3_nr.envs.power_kernel import step_power_envs
from sb3_nr.envs.power_state import PowerClock, build_action_table, create_power_state
from sb3_nr.envs.slot_base import create_vector_env
from sb3_nr.envs.vector import check_actions
from sb3_nr.mac.grant import MAX_RBGS
from sb3_nr.nr.power import AWAKE, DEEP_SLEEP, LIGHT_SLEEP
from sb3_nr.scenario import ScenarioSpec
from sb3_nr.scenario.light_load_generator import MAX_GENERATED_CELLS, generate_light_load_scenario
from sb3_nr.scenario.sampling import Split
from sb3_nr.schedulers.user_code import SchedulerSpec

DEFAULT_SLOT_SCHEDULER = "tuned"
_MIN_POWER_LEVEL_DB = -30
_MAX_POWER_PATTERNS = 1000
_STATE_NAMES = {AWAKE: "awake", LIGHT_SLEEP: "light sleep", DEEP_SLEEP: "deep sleep"}


class NRPowerEnv(PeriodEnv):
    """Set each cell's power levels and sleep once in each period, to meet the SLAs with the least energy.

    A slot scheduler makes the grants. The energy follows TR 38.864, as `relative_power` in a result does. This env has
    one central agent. `sb3_nr.parallel_env` gives it an agent for each cell, and `sb3_nr.VecSharedPolicy` lets one
    policy of SB3 act for every cell.

    ## Action Space
    `MultiDiscrete`, with an index into `action_names` for each cell. By default there are 15:

    | index   | action                                       | meaning                                               |
    |---------|----------------------------------------------|-------------------------------------------------------|
    | 0 to 4  | awake at 0, -3, -6 or -9 dB, or off          | wake up or stay awake                                 |
    | 5 to 8  | serve at 0 to -9 dB, then light sleep        | wake up, deliver the backlog, and sleep               |
    | 9 to 12 | serve at 0 to -9 dB, then deep sleep         | the same                                              |
    | 13, 14  | light sleep, deep sleep                      | sleep once the grants so far have ended, or sleep on  |

    With several `subbands`, the first three rows have every combination of the sub-bands' levels, off included. The
    levels multiply the pattern of a `frequency_reuse`. A cell with a UE that has no `channel` keeps its nominal power.

    Waking up takes 3 ms from light and 25 ms from deep sleep, and a sleep lasts at least 6 or 50 ms. A cell cannot go
    from one sleep into the other, or stop waking up. `awake` requests the wake-up at once, and `serve` as late in the
    period as the deadlines allow. The backlog is the data that has arrived when the cell is awake, and any that could
    not wait until the end of the sleep. Once that is granted and newer data would not fill a slot, the cell sends only
    retransmissions. It sleeps when its blocks are acknowledged, or so recent that they can be retransmitted after the
    sleep. The service goes on into the next period if that has a `serve` action too.

    A cell that sleeps, or serves before a sleep, counts in its neighbours' CSI reports with at least 1 / n of its full
    load, where n is the number of HARQ transmissions. Their blocks can then be decoded although it wakes up.

    The mask forbids a sleep or a muted carrier that would leave, before a deadline, less time than the oldest packet, a
    quarter of the backlog and the flow's guard time take. The guard time is the sum of these:

    | link                                            | time                                      |
    |-------------------------------------------------|-------------------------------------------|
    | any                                             | 2 HARQ round trips, or 3 in the uplink    |
    | with interference less than 15 dB below it      | 2 more round trips                        |
    | the same, unless the next row applies           | a quarter of the deadline, up to 24 ms    |
    | with an SINR less than 3 dB above that of CQI 1 | half of the deadline                      |

    A flow without a deadline counts as having one of 300 ms, or of 20 ms with a guaranteed rate. A cell that expects a
    buffer status report may not sleep at once, and a `serve` needs a further round trip beside the sleep's transition.
    The mask also forbids a lower power that would bring a link within those 3 dB, and a `serve` at a lower power that
    would take over 70% of the time or delay the backlog too much. A forbidden action is carried out as far as it can
    be, unless `strict` is set.

    ## Observation Space
    | key           | shape              | meaning                                        |
    |---------------|--------------------|------------------------------------------------|
    | `observation` | (cells, 30)        | `FEATURES` for each cell, from -4 to 4         |
    | `action_mask` | (cells x actions,) | 1 for the allowed actions, cell by cell        |

    `sb3_nr.envs.power_features` lists the features. They hold only what a cell knows: its downlink queues, its UEs'
    reports, HARQ feedback, and which of its neighbours are awake or waking up.

    ## Rewards
    The mean of `cell_rewards`. A cell's reward is -(its mean power / 100 + `sla_weight` x the mean cost of its flows
    with an SLA). The energy of downlink data is charged when the data arrives, at the nominal power, and refunded when
    it is granted. This cancels out over an episode, and keeps a discounted return from favouring a slow service.

    Late packets cost log2(1 + f / a), where f is their fraction in the period, and a is the fraction that
    the SLA allows. A flow that is below its guaranteed rate costs its deficit in seconds at that rate, up to 1.
    A flow's cost is divided by sqrt(1 + x), where x is its average of f / a over about a second, so that one that
    misses its SLA anyway does not dominate.

    ## Starting State and Episode End
    Cells start awake with empty queues, and there are no CSI reports yet. An episode is truncated after
    `episode_periods` and never terminates. With a scenario, `reset(seed=s)` gives the arrivals and channels of
    `simulate(scenario, seed=s)`.

    ## Information
    `action_mask`, and `figures`: each flow's running totals. The last step also has `metrics`, for TensorBoard.

    ## Arguments
    :param scenario: A scenario without `window_ms` and `dtx`. Default: a random one in each episode, at a light load.
    :param scheduler: The slot scheduler, as for `simulate`. The built-in ones run inside the compiled step.
    :param period_ms: The time between two actions, rounded to whole slots.
    :param episode_periods: The length of an episode.
    :param subbands: The number of equal parts of the carrier that have a power level each. A part is whole RBGs.
    :param power_levels_db: The levels beside off, relative to the nominal power: 0, and others down to -30. There may
        be up to 1,000 combinations of the sub-bands' levels.
    :param sla_weight: The weight of missed SLAs in the reward.
    :param cells: The number of cells of the random scenarios, up to 21. A given `scenario` has its own.
    :param split: The set from which random scenarios come: train, tune or test.
    :param strict: Raise an error on an action that the mask forbids.
    :param render_mode: "human" prints, and "ansi" returns, a line with each cell's state. "rgb_array" plots each
        slice's fraction of the PRBs so far.
    """

    step_template = step_power_envs

    def __init__(
        self,
        scenario: ScenarioSpec | None = None,
        scheduler: SchedulerSpec = DEFAULT_SLOT_SCHEDULER,
        period_ms: float = 10,
        episode_periods: int = 200,
        subbands: int = 1,
        power_levels_db: Sequence[float] = (0, -3, -6, -9),
        sla_weight: float = 6.0,
        cells: int = 3,
        split: Split = "train",
        strict: bool = False,
        render_mode: str | None = None,
    ) -> None:
        generate_scenario = partial(generate_light_load_scenario, cell_count=cells)
        super().__init__(scenario, generate_scenario, split, strict, render_mode)
        self._init_periods(scheduler, period_ms, episode_periods)
        _check_integer("cells", cells, MAX_GENERATED_CELLS)
        _check_integer("subbands", subbands, MAX_RBGS)
        if not isinstance(sla_weight, int | float) or not 0 <= sla_weight < math.inf:
            raise InputError(f"sla_weight must be a number of at least 0, not {sla_weight!r}")
        _check_power_levels(power_levels_db, subbands)
        if self._fixed_scenario and self._fixed_scenario.dtx:
            raise InputError("dtx: the agent of NRPower-v0 decides when a cell sleeps, so the scenario must have none")
        cell_count = self._fixed_scenario.cell_count if self._fixed_scenario else cells
        self.sla_weight = sla_weight
        self._action_table = build_action_table(power_levels_db, subbands)
        self.action_names = [_describe_action(*row) for row in zip(*self._action_table, strict=True)]
        """The description of each action of a cell."""
        self.cell_rewards = np.zeros(cell_count)
        """Each cell's reward in the latest step. The next step overwrites the array."""

        action_count = len(self.action_names)
        feature_space = spaces.Box(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE, (cell_count, len(FEATURES)))
        self.action_space = spaces.MultiDiscrete([action_count] * cell_count)
        self.observation_space = spaces.Dict(
            observation=label_space(feature_space, "NRPower-v0", FEATURES),
            action_mask=spaces.MultiBinary(cell_count * action_count),
        )

    def decode_actions(self, actions: np.ndarray, size: int) -> np.ndarray:
        """Convert actions to integers by [env, cell]. See `SlotEnv.decode_actions`."""
        return check_actions(actions, size * len(self.cell_rewards), len(self.action_names)).reshape(size, -1)

    def _init_run(self, seed: int) -> None:
        gnb = self._engine.gnb
        subband_count = self._action_table.powers.shape[1]
        if subband_count > len(gnb.rbg_sizes):
            raise InputError(
                f"subbands must be at most the {len(gnb.rbg_sizes)} RBGs of the carrier, not {subband_count}"
            )
        super()._init_run(seed)
        clock = PowerClock.zeros(1, period_slots=self._period_slots, sla_weight=self.sla_weight)
        self._period = create_power_state(gnb, self._action_table, clock, self.cell_rewards)

    def _get_next_kernel_slot(self) -> int:
        return int(self._period.clock["control_slot"][0])

    def _render_text(self) -> str:
        descriptions = [
            f"cell {cell_index} {_STATE_NAMES[sleep['state']]} at {cell['power_db']:.0f} dB"
            for cell_index, (sleep, cell) in enumerate(zip(self._sim.sleeps, self._period.cells, strict=True))
        ]
        return f"{self._engine.step_count * self.scenario.slot_ms:g} ms: {'; '.join(descriptions)}"


def _check_integer(name: str, value: Any, max_value: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= max_value:
        raise InputError(f"{name} must be an integer from 1 to {max_value}, not {value!r}")


def _check_power_levels(levels_db: Any, subband_count: int) -> None:
    is_valid = isinstance(levels_db, Sequence) and all(
        isinstance(level_db, int | float) and _MIN_POWER_LEVEL_DB <= level_db <= 0 for level_db in levels_db
    )
    if not (is_valid and 0 in levels_db and len(set(levels_db)) == len(levels_db)):
        raise InputError(
            f"power_levels_db must be a list of different numbers from {_MIN_POWER_LEVEL_DB} to 0 that includes 0, "
            f"not {levels_db!r}"
        )
    if (pattern_count := (len(levels_db) + 1) ** subband_count) > _MAX_POWER_PATTERNS:
        raise InputError(
            f"subbands={subband_count} with {len(levels_db)} power_levels_db and off give {pattern_count:,} "
            f"combinations, and the limit is {_MAX_POWER_PATTERNS:,}"
        )


def _describe_action(action: Any, powers: np.ndarray) -> str:
    name = _STATE_NAMES[action["sleep_state"]]
    if np.isnan(powers).any():
        return name
    levels = ", ".join(f"{10 * math.log10(power):g} dB" if power else "off" for power in powers)
    return f"serve at {levels}, then {name}" if action["serves_first"] else f"{name} at {levels}"


make_vector = partial(create_vector_env, NRPowerEnv)
