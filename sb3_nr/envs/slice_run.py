"""NRSlice-v0 with `windows`: the slicing paper's problem over time, with traffic, fading and HARQ."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Flag, Record, RecordArray, copy_records
from sb3_nr._jit.state_table import load_state
from sb3_nr._utils.errors import InputError
from sb3_nr.cell.metrics.summary import RunMetrics
from sb3_nr.cell.window_grants import WINDOW_SENT
from sb3_nr.cell.windows import WindowEngine, WindowRun, begin_window, finish_window
from sb3_nr.envs.info_types import LazyImage
from sb3_nr.envs.slice_base import render_grid, render_grid_image
from sb3_nr.envs.slice_reward import RewardBuffers, compute_action_cost, create_reward_buffers
from sb3_nr.envs.slot_base import (
    ACTION_PENDING,
    AWAITING_ACTION,
    INVALID_GRANTS,
    PAUSED,
    RESUMING,
    TRUNCATED,
    Observation,
    SlotEnv,
    create_vector_env,
)
from sb3_nr.envs.vector import check_actions
from sb3_nr.scenario import Scenario, ScenarioSpec, load_slicing_scenario
from sb3_nr.scenario.fading_generator import MAX_COLUMN_COUNT, MAX_NUMEROLOGY_COUNT, generate_fading_cell
from sb3_nr.scenario.sampling import Split
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.flow_status import SIZE_COUNT
from sb3_nr.slicing.grid.packet_features import FEATURE_COUNT, create_observation_space
from sb3_nr.slicing.grid.packet_mdp import (
    PacketMdp,
    apply_option,
    begin_plan,
    count_actions,
    create_packet_mdp,
    get_action,
    prepare_decision,
)
from sb3_nr.slicing.grid.schedule import Schedule
from sb3_nr.slicing.grid.stacking import stack_transport_blocks

_UNLIMITED_STEPS = 2**62


class NRSliceRunEnv(SlotEnv):
    """The slicing paper's decision process over a run of windows. `gymnasium.make("NRSlice-v0", windows=N)` makes it.

    ## Description

    The simulator is that of `sb3-nr simulate`, with arrivals, fading, late CSI reports and HARQ. In each window, the
    pending retransmissions are booked first. The flows with data then get one transport block (TB) per step, each flow
    until its queue is allocated or it has no allowed action. A flow that exceeds its contract gets its SLA's bits, and
    the leftover PRBs. Flows are ordered by their `latency_ms`, and those with similar ones by M-LWDF's metric.

    ## Action Space

    `Discrete(C x M x 8)`, for C columns and M numerologies. Action `(t x M + m) x 8 + s` allocates a TB in the slot of
    the m-th numerology that starts at column t. The TB has the fewest PRBs that carry the flow's missing bits at the
    MCS of size s, or as many as fit. That MCS has a margin of -3, -1, 1, 3, 6, 9, 13 or 18 dB on the predicted SINR.

    The slots are masked as in `NRSliceEnv`. Of several sizes with the same PRB count, only the safest is allowed. All
    TBs of a flow in one window have the size of its first. A link without block errors has only size 0, at its own MCS.
    A forbidden action is replaced by the next allowed one, wrapping around, unless `strict` is set. With random cells,
    the space is that of the largest grid, and each cell uses its first C x M x 8 actions.

    ## Observation Space

    | key           | shape        | meaning                                                   |
    |---------------|--------------|-----------------------------------------------------------|
    | `candidates`  | (actions, F) | the F features of each allowed action, and otherwise 0    |
    | `action_mask` | (actions,)   | 1 for the allowed actions                                 |

    `sb3_nr.slicing.grid.packet_features` describes the features: the flow's need, its packets' deadline, its channel,
    the other flows' need, and the action's slot and size. All lie within +-4, and the gNB knows them. When no decision
    is left in the episode, only action 0 is allowed, and its row is zero.

    ## Rewards

    Each action gets its expected outcome on the true channel at once, so the reward is meant for a discount of 0. It is
    minus the sum of these costs:

    * Packets: log(1 + 1.5 x the expected late packets over those that `reliability` allows). The due packets are late
      if the slot ends too late, if they do not fit, or if all transmissions before their deadline fail.
    * PRBs: the logarithm of the TB's PRBs per bit, with its expected retransmissions. Its weight rises with the load.
    * Crowding: a small cost for a slot that is fuller or longer than another, which leaves less to the later flows.

    ## Starting State and Episode End

    Queues start empty. An episode is truncated after `windows` windows or `max_steps` steps, and never terminates.

    ## Information

    `action_mask`, and `figures`: each flow's running totals. The last step adds `is_success` (whether every flow's
    packets met their SLA), `metrics` (the `sla/`, `packets/` and `slice/` tags for TensorBoard) and `grid_image`.

    ## Arguments

    :param scenario: A scenario with `window_ms`. By default, each episode has a new `generate_fading_cell`.
    :param windows: The maximum number of windows in an episode.
    :param max_steps: The maximum number of steps in an episode, or None for no limit.
    :param split: The set from which random cells come: train, tune or test.
    :param strict: Raise an error on a forbidden action.
    :param render_mode: "human" prints the current window's grid, "ansi" returns it as text, "rgb_array" as an image.
    """

    engine_class = WindowEngine
    _engine: Any

    def __init__(
        self,
        scenario: ScenarioSpec | None = None,
        *,
        windows: int,
        max_steps: int | None = None,
        split: Split = "train",
        strict: bool = False,
        render_mode: str | None = None,
        **one_window_options: Any,
    ) -> None:
        if one_window_options:
            raise InputError(
                f"{', '.join(one_window_options)}: not an argument of NRSlice-v0 with windows={windows!r}; "
                "it takes scenario, max_steps, split, strict and render_mode"
            )
        for name, value in (("windows", windows), ("max_steps", 1 if max_steps is None else max_steps)):
            if not isinstance(value, int) or not 1 <= value <= _UNLIMITED_STEPS:
                raise InputError(f"{name} must be an integer from 1 to 2**62, not {value!r}")
        super().__init__(scenario, generate_fading_cell, split, strict, render_mode)
        self.windows = windows
        self.max_steps = max_steps
        self._attached_grid: Grid | None = None
        action_count = MAX_COLUMN_COUNT * MAX_NUMEROLOGY_COUNT * SIZE_COUNT
        self.has_random_cells = self._fixed_scenario is None
        if self._fixed_scenario:
            self.scenario = self._fixed_scenario
            action_count = count_actions(self.scenario)
        self.action_space = spaces.Discrete(action_count)
        self.observation_space = create_observation_space(action_count)

    def attach(self, grid: Grid) -> None:  # type: ignore[override]
        """Make every later episode allocate a given window, without rewards. `as_scheduler` calls this.

        :param grid: An empty grid.
        """
        if count_actions(grid.scenario) > self.action_space.n:  # type: ignore[attr-defined]
            raise InputError(
                f"the window has {count_actions(grid.scenario)} actions, but the env only {self.action_space}; "
                "make the env with this window's `scenario`"
            )
        self._attached_grid = grid

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode, and return its first observation and info. See `SlotEnv.reset`."""
        if self._attached_grid is None:
            return super().reset(seed=seed, options=options)
        self._grid = self._attached_grid
        self._mdp = create_packet_mdp(self._grid.scenario, self._grid.state)
        begin_plan(self._grid.state, self._grid.statuses, self._mdp)
        return self._observe_attached_grid()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Allocate one transport block, and run until the next decision. See `SlotEnv.step`."""
        if self._attached_grid is None:
            return super().step(action)
        apply_option(self._grid.state, self._grid.statuses, self._mdp, _find_option(self._mdp, int(action)))
        observation, info = self._observe_attached_grid()
        return observation, 0.0, not self._action_mask.any(), False, info

    def get_schedule(self) -> Schedule:
        """Return the allocations of the current window so far."""
        state = self._grid.state
        return Schedule(self._grid.scenario, copy_records(state.flows), stack_transport_blocks(state))

    def render(self) -> Any:
        """Print the window's grid (`human`), or return it as text (`ansi`) or as an RGB image (`rgb_array`)."""
        return render_grid(self.get_schedule(), self.render_mode)

    def get_step_kernel(self) -> Any:
        """Return the kernel that steps a batch of these envs."""
        return _step_envs

    def prepare_kernel_state(self) -> Any:
        """Generate the next arrivals if they are needed, and return the state with which the kernel continues."""
        self._sim, self._episode["chunk_end_window"] = self._prepare_chunk()
        return _KernelState(self._engine.get_run(), self._mdp, self._reward_buffers, self._episode)

    def decode_actions(self, actions: np.ndarray, size: int) -> np.ndarray:
        """Validate a batch of actions, and return it as an array of int64.

        :param actions: One action for each env.
        :param size: The number of envs.
        """
        return check_actions(actions, size, int(self.action_space.n))  # type: ignore[attr-defined]

    def get_final_info(self) -> dict[str, Any]:
        """Return the entries that the info of an episode's last step adds."""
        metrics = self.figures()
        return {
            "is_success": bool(metrics.cell["met"]),
            "metrics": compute_sla_metrics(metrics) | metrics.get_logger_metrics(),
            "grid_image": LazyImage(render_grid_image, self.get_schedule()),
        }

    def describe_invalid_grants(self) -> str:
        """Return the reason for the status INVALID_GRANTS."""
        return f"the plan of window {self._engine.step_count} violates a constraint of the grid"

    def _load_scenario(self, scenario: ScenarioSpec) -> Scenario:
        return load_slicing_scenario(scenario)

    def _init_run(self, seed: int) -> None:
        self._grid = self._engine.grid
        self._mdp = create_packet_mdp(self.scenario, self._grid.state)
        self._reward_buffers = create_reward_buffers(self._engine.gnb)
        self._episode = _Episode.zeros(1, end_window=self.windows, remaining_steps=self.max_steps or _UNLIMITED_STEPS)

    def _get_episode_slots(self) -> int:
        return self.windows

    def _observe_attached_grid(self) -> tuple[Observation, dict[str, Any]]:
        entry_spaces: dict[str, Any] = self.observation_space.spaces
        observation = {key: np.zeros(space.shape, space.dtype) for key, space in entry_spaces.items()}
        prepare_decision(self._grid.state, self._grid.statuses, self._mdp)
        _write_observation(self._mdp, observation["action_mask"], observation["candidates"])
        self._action_mask = observation["action_mask"].copy()
        return observation, {"action_mask": self._action_mask.copy()}


make_vector = partial(create_vector_env, NRSliceRunEnv)


def compute_sla_metrics(metrics: RunMetrics) -> dict[str, float]:
    """Return the slicing paper's `sla/` tags. Each flow counts with its mean over the windows in which it had data.

    :param metrics: The metrics of a run by windows.
    """
    counters = metrics.counters[metrics.counters["active_window_count"] > 0]
    if len(counters) == 0:
        return {}
    window_counts = counters["active_window_count"]
    values = {"sla/met_share": counters["sla_met_window_count"].sum() / window_counts.sum()}
    for name in ("throughput_ratio", "latency_ratio"):
        ratios = counters[f"{name}_sum"] / window_counts
        values |= {f"sla/{name}_min": ratios.min(), f"sla/{name}_mean": ratios.mean(), f"sla/{name}_max": ratios.max()}
    return {tag: float(value) for tag, value in values.items()}


class _Episode(Record):
    """The progress of one episode."""

    end_window: int
    chunk_end_window: int  # arrivals have been generated up to this window
    remaining_steps: int
    is_planning: Flag  # a window has begun, and is not sent yet


class _KernelState(NamedTuple):
    """The state of one env, as `_step_envs` loads it."""

    run: WindowRun
    mdp: PacketMdp
    reward_buffers: RewardBuffers
    episode: RecordArray[_Episode]  # one element


@kernel
def _find_option(mdp: PacketMdp, action: int) -> int:
    """Return the index in `mdp.options` of an action or, if it is forbidden, of the next allowed one."""
    best_index = 0
    best_key = (True, _UNLIMITED_STEPS)
    for option_index in range(mdp.decision[0].action_count):
        option_action = get_action(mdp, option_index)
        if (option_action < action, option_action) < best_key:
            best_index = option_index
            best_key = (option_action < action, option_action)
    return best_index


@kernel
def _write_observation(mdp: PacketMdp, mask: np.ndarray, candidates: np.ndarray) -> None:
    """Write the allowed actions to zeroed arrays."""
    for option_index in range(mdp.decision[0].action_count):
        action = get_action(mdp, option_index)
        mask[action] = 1
        for column in range(FEATURE_COUNT):
            candidates[action, column] = mdp.features[option_index, column]


@inline_kernel
def _run_to_decision(run: WindowRun, mdp: PacketMdp, episode: _Episode) -> int:
    """Send each completed window and begin the next, until a flow has an action. Return the env's status."""
    while not (episode.is_planning and prepare_decision(run.grid, run.window.statuses, mdp)):
        if episode.is_planning and finish_window(run)[0] != WINDOW_SENT:
            return INVALID_GRANTS
        episode.is_planning = run.sim.clock[0].step < episode.chunk_end_window
        if not episode.is_planning:
            return PAUSED if episode.chunk_end_window < episode.end_window else TRUNCATED
        begin_window(run)
        begin_plan(run.grid, run.window.statuses, mdp)
    return AWAITING_ACTION if episode.remaining_steps else TRUNCATED


@kernel
def _step_envs(
    template: _KernelState,
    state_buffer: np.ndarray,
    actions: np.ndarray,
    statuses: np.ndarray,
    rewards: np.ndarray,
    masks: np.ndarray,
    candidates: np.ndarray,
    first_env_index: int,
    end_env_index: int,
) -> None:
    """Apply each env's action, and run it to its next decision. `SlotEnv.get_step_kernel` describes the arguments."""
    for env_index in range(first_env_index, end_env_index):
        if statuses[env_index] > RESUMING:
            continue
        run, mdp, reward_buffers, episodes = load_state(state_buffer[env_index], template)
        if statuses[env_index] == ACTION_PENDING and mdp.decision[0].action_count:
            option_index = _find_option(mdp, actions[env_index])
            cost = compute_action_cost(run.sim, run.gnb, run.window, run.grid, mdp, reward_buffers, option_index)
            rewards[env_index] = -cost
            apply_option(run.grid, run.window.statuses, mdp, option_index)
            episodes[0].remaining_steps -= 1

        statuses[env_index] = _run_to_decision(run, mdp, episodes[0])
        _write_observation(mdp, masks[env_index], candidates[env_index])
        if statuses[env_index] == TRUNCATED and mdp.decision[0].action_count == 0:
            masks[env_index, 0] = 1
