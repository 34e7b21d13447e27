"""NRQuota-v0: the control of slice quotas, as by an O-RAN xApp, over any slot scheduler."""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import label_space
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.cell.metrics.totals import FlowTotals
from sb3_nr.envs import quota_ocudu
from sb3_nr.envs.period_base import PeriodEnv
from sb3_nr.envs.quota_features import FEATURE_DTYPE, FEATURES, MAX_FEATURE_VALUE, PeriodClock, PeriodState, SliceCounts
from sb3_nr.envs.quota_gnb import OcuduRun
from sb3_nr.envs.quota_kernel import FIRST_SLICE_QUOTA, step_envs
from sb3_nr.envs.quota_metrics import DEFAULT_REPORT_PERIOD_MS
from sb3_nr.envs.slot_base import ACTION_PENDING, RESUMING, Observation, SlotBatch, SlotEnv, create_vector_env
from sb3_nr.envs.vector import check_actions
from sb3_nr.mac.gnb_state import QuotaLimits
from sb3_nr.mac.resource_grid import QuotaUsage
from sb3_nr.nr.tdd import DIRECTIONS
from sb3_nr.scenario import ScenarioSpec
from sb3_nr.scenario.qos_generator import SHIFTING_SLICES, generate_shifting_cell
from sb3_nr.scenario.sampling import Split
from sb3_nr.schedulers.user_code import SchedulerSpec

# The default scheduler and period in ms, by `observation`
_DEFAULTS_BY_OBSERVATION = {"kpi": ("pf", 100), "ocudu": ("srsran-qos", DEFAULT_REPORT_PERIOD_MS)}
# With "ocudu", late packets beyond those that an SLA allows in this time cost no more. Otherwise, at a period of a
# second, the reward would favour splits under which every slice misses its SLA narrowly.
_SLA_INTERVAL_MS = 1000
_MAX_SPLIT_COUNT = 10_000
_MIN_WEIGHT_SUM = 1e-300  # avoids a division by 0 if all entries of a continuous action are -1


class NRQuotaEnv(PeriodEnv):
    """Split the PRBs among the slices once in each period, so that as many SLAs as possible are met.

    A split sets each slice's `min` quota (TS 28.541): those PRBs are reserved while the slice has data, and available
    to others while it has none. A slot scheduler makes the grants. The scenario's `dedicated` and `max` quotas still
    apply, and the split divides the PRBs that are not dedicated. In each direction, it divides them among the slices
    that use that direction. All cells of a layout get the same split.

    ## Action Space
    `Discrete`: an index into `splits`, which holds every way to distribute `parts` equal parts, 66 for three slices.
    The mask allows the splits that give at least one part to each slice that had packets with a deadline. The other
    splits are applied too, unless `strict` is set.

    With `continuous`, a `Box` from -1 to 1 for each slice. The fractions are proportional to 1 + the action, and an
    action of all -1 sets no minimum quotas. The observation then has no mask.

    ## Observation Space
    | key           | shape        | meaning                                                       |
    |---------------|--------------|---------------------------------------------------------------|
    | `slices`      | (slices, 11) | `FEATURES` for each of `scenario.slice_names`, from 0 to 4    |
    | `action_mask` | (splits,)    | 1 for the allowed splits                                      |

    `sb3_nr.envs.quota_features` lists the features. They are the KPIs of the last period that an xApp would receive.

    ## With `observation="ocudu"`
    The env shows only what OCUDU reports and sets only what it can set, so `sb3-nr control` can run the model on a gNB.

    - `slices` has the 9 `FEATURES` of `sb3_nr.envs.quota_ocudu`, from 0 to 1, computed from a metrics message.
    - A split sets whole percentages of all PRBs, the same in both directions. A change clears `dedicated`.
    - The mask allows the splits that give each slice with a deadline its demand, if that is at most an equal share.
      While one of them floods the cell, or no slice has a demand, each of them gets an equal share.
    - A slice with only a guaranteed rate gets its demand, up to that share, while another slice has no deadline or
      floods the cell. Beside a slice with a deadline, one without gets no more than its demand.
    - From a `period_ms` of 500, the remaining parts are reserved for the slices with a deadline that are not
      overloaded, in the order of most UEs and then shortest deadline. Each gets twice its `peak_demand` while some of
      its UEs are idle, and else its demand. If parts remain, each then gets 1.25 times its demand.
    - In the reward, f / a is at most 1000 / `period_ms`, or 1 if that is greater.

    ## Rewards
    The negative mean cost of the flows with an SLA. Late packets cost log2(1 + f / a), where f is their fraction in the
    period, and a is the fraction that the SLA allows. A guaranteed rate can be made up later, so a flow that is below
    it costs its deficit in seconds at that rate, up to 1.

    ## Starting State and Episode End
    Queues start empty, and there are no CSI reports yet. An episode is truncated after `episode_periods` and never
    terminates. With a scenario, `reset(seed=s)` gives the arrivals and channels of `simulate(scenario, seed=s)`.

    ## Information
    `action_mask`, and `figures`: each flow's running totals. The last step also has `metrics`, for TensorBoard.

    ## Arguments
    :param scenario: A scenario without a window, with at least two slices. Default: a random one in each episode.
    :param scheduler: The slot scheduler, as for `simulate`. The built-in ones run inside the compiled step.
        Default: `pf`, or `srsran-qos` with "ocudu".
    :param period_ms: The time between two actions, rounded to whole slots. Default: 100, or 1000 with "ocudu".
    :param episode_periods: The length of an episode.
    :param continuous: Use a `Box` action space, for PPO and SAC.
    :param parts: The resolution of discrete splits: 10 for tenths.
    :param split: The set from which random scenarios come: train, tune or test.
    :param strict: Raise an error on an action that the mask forbids.
    :param render_mode: "human" prints, and "ansi" returns, a line about the last period. "rgb_array" plots each
        slice's fraction of the PRBs so far.
    :param observation: "kpi" or "ocudu".
    """

    step_template = step_envs

    def __init__(
        self,
        scenario: ScenarioSpec | None = None,
        scheduler: SchedulerSpec | None = None,
        period_ms: float | None = None,
        episode_periods: int = 100,
        continuous: bool = False,
        parts: int = 10,
        split: Split = "train",
        strict: bool = False,
        render_mode: str | None = None,
        observation: Literal["kpi", "ocudu"] = "kpi",
    ) -> None:
        super().__init__(scenario, generate_shifting_cell, split, strict, render_mode)
        if not isinstance(observation, str) or observation not in _DEFAULTS_BY_OBSERVATION:
            raise InputError(f"observation must be one of {', '.join(_DEFAULTS_BY_OBSERVATION)}, not {observation!r}")
        default_scheduler, default_period_ms = _DEFAULTS_BY_OBSERVATION[observation]
        if period_ms is None:
            period_ms = default_period_ms
        self._init_periods(default_scheduler if scheduler is None else scheduler, period_ms, episode_periods)
        slice_count = len(self._fixed_scenario.slice_names if self._fixed_scenario else SHIFTING_SLICES)
        if slice_count < 2:
            raise InputError(
                f"scenario: quotas need two slices or more, not {slice_count}; flows with the same `name` are one slice"
            )
        self.is_ocudu = observation == "ocudu"
        self.splits = np.zeros((0, slice_count)) if continuous else _enumerate_splits(parts, slice_count)
        """The fraction of each slice under each discrete action."""

        features = quota_ocudu.FEATURES if self.is_ocudu else FEATURES
        max_value = quota_ocudu.MAX_FEATURE_VALUE if self.is_ocudu else MAX_FEATURE_VALUE
        slice_space = label_space(spaces.Box(0, max_value, (slice_count, len(features))), "NRQuota-v0", features)
        if self.is_ocudu:  # like the label, these reach a saved model with the space
            vars(slice_space)["env_kwargs"] = {"period_ms": period_ms, "continuous": continuous, "parts": parts}
        subspaces: dict[str, spaces.Space] = {"slices": slice_space}
        if continuous:
            self.action_space = spaces.Box(-1, 1, (slice_count,))
        else:
            self.action_space = spaces.Discrete(len(self.splits))
            subspaces["action_mask"] = spaces.MultiBinary(len(self.splits))
        self.observation_space = spaces.Dict(subspaces)

    @staticmethod
    def create_batch(make_env: Callable[[], SlotEnv], size: int) -> SlotBatch:
        """Create a batch that supports both observations. See `SlotEnv.create_batch`."""
        return _QuotaBatch(make_env, size)

    def decode_actions(self, actions: np.ndarray, size: int) -> np.ndarray:
        """Convert actions to fractions by [env, slice]. See `SlotEnv.decode_actions`."""
        split_count, slice_count = self.splits.shape
        if split_count:
            return self.splits[check_actions(actions, size, split_count)]
        actions = np.asarray(actions, float)
        if actions.shape != (size, slice_count) or np.isnan(actions).any():
            raise InputError(f"an action must be {slice_count} numbers, one for each slice, not {actions[0]}")
        weights = 1 + actions.clip(-1, 1)
        return np.ascontiguousarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), _MIN_WEIGHT_SUM))

    def _init_run(self, seed: int) -> None:
        assign_quota_per_slice(self._engine)
        if self.is_ocudu:
            self._ocudu_run = OcuduRun(self._engine, self.splits, self.period_ms)
        gnb = self._engine.gnb
        slice_count = len(self.scenario.slice_names)
        has_flows = np.zeros((len(DIRECTIONS), slice_count), bool)
        has_flows[gnb.links["direction"][gnb.flows["link_index"]], gnb.flows["slice_index"]] = True
        super()._init_run(seed)
        max_lateness = max(_SLA_INTERVAL_MS / self.period_ms, 1) if self.is_ocudu else math.inf
        self._period = PeriodState(
            clock=PeriodClock.zeros(1, period_slots=self._period_slots, max_lateness=max_lateness),
            splits=self.splits,
            has_flows=has_flows,
            totals=FlowTotals.zeros((2, len(gnb.flows))),
            features=np.zeros(slice_count, FEATURE_DTYPE),
            counts=SliceCounts.zeros(slice_count),
        )

    def _render_text(self) -> str:
        descriptions = [
            f"{name} has {features['quota']:.0%}, uses {features['prb_fraction']:.0%}, "
            f"misses {features['sla_missed_fraction']:.0%}"
            for name, features in zip(self.scenario.slice_names, self._period.features, strict=True)
        ]
        return f"{self._engine.step_count * self.scenario.slot_ms:g} ms: {'; '.join(descriptions)}"


class _QuotaBatch(SlotBatch):
    """With `observation="ocudu"`, Python sets the quotas and computes the observations, and the kernel the rest."""

    envs: list[NRQuotaEnv]  # type: ignore[assignment]

    def _complete_steps(self, actions: np.ndarray, observations: Observation) -> np.ndarray:
        if not self.template_env.is_ocudu:
            return super()._complete_steps(actions, observations)
        for env_index in np.flatnonzero(self.statuses == ACTION_PENDING):
            env = self.envs[env_index]
            env._ocudu_run.apply_split(actions[env_index])
            env._period.features["quota"] = [ratios.min / 100 for ratios in env._ocudu_run.ratios]  # for `render`
        running_indices = np.flatnonzero(self.statuses <= RESUMING)
        unused_observations = {key: np.zeros_like(values) for key, values in observations.items()}
        unused_observations["slices"] = np.zeros((*actions.shape, len(FEATURES)), np.float32)
        rewards = super()._complete_steps(np.zeros((self.size, 0)), unused_observations)  # empty splits set no quota
        for env_index in running_indices:
            for key, value in self.envs[env_index]._ocudu_run.compute_observation().items():
                observations[key][env_index] = value
        return rewards


def get_trained_env_kwargs(observation_space: spaces.Dict) -> dict[str, Any]:
    """Return the `period_ms`, `continuous` and `parts` of a model that was trained with `observation="ocudu"`.

    :param observation_space: The model's observation space.
    """
    return vars(observation_space["slices"])["env_kwargs"]


def assign_quota_per_slice(engine: SlotEngine) -> None:
    """Give every slice a separate quota with the scenario's limits.

    :param engine: An engine that has not run yet.
    """
    gnb = engine.gnb
    flows = gnb.flows
    quota_count = FIRST_SLICE_QUOTA + len(engine.scenario.slice_names)
    quota_indices = FIRST_SLICE_QUOTA + flows["slice_index"]
    quotas = QuotaLimits.zeros((len(DIRECTIONS), quota_count), max_prbs=gnb.config["prb_count"][0])
    quotas[:, quota_indices] = gnb.quotas[:, flows["quota_index"]]
    flows["quota_index"] = quota_indices
    first_flow_indices = gnb.links["first_flow_index"][flows["link_index"]]
    differs_from_first_flow = quota_indices != quota_indices[first_flow_indices]
    gnb.links["has_mixed_quotas"][flows["link_index"][differs_from_first_flow]] = True
    engine.gnb = gnb._replace(quotas=quotas)
    engine.grants = engine.grants._replace(quotas=QuotaUsage.zeros(quota_count))


def _enumerate_splits(parts: int, slice_count: int) -> np.ndarray:
    """Return every way to distribute `parts` equal parts among the slices, as fractions by [split, slice]."""
    if (
        not isinstance(parts, int)
        or parts < slice_count
        or math.comb(parts + slice_count - 1, slice_count - 1) > _MAX_SPLIT_COUNT
    ):
        raise InputError(
            f"parts must be an integer of at least the {slice_count} slices, and give at most {_MAX_SPLIT_COUNT:,} "
            f"splits, not {parts!r}; `continuous=True` has no such limit"
        )
    # Stars and bars: each choice of separators among the positions gives the counts of parts between them.
    position_count = parts + slice_count - 1
    separators = np.array(list(combinations(range(position_count), slice_count - 1)))
    return (np.diff(separators, prepend=-1, append=position_count) - 1) / parts


make_vector = partial(create_vector_env, NRQuotaEnv)
