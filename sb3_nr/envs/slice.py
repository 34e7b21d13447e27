"""NRSlice-v0 and NRSlicePaper-v0."""

from typing import Any

from gymnasium import spaces

from sb3_nr import nr
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import label_space
from sb3_nr.envs.slice_base import Observation, SlicingEnv
from sb3_nr.scenario import ScenarioSpec, load_slicing_scenario
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.paper_mdp import ALL_SLAS_MET, RUNNING, PaperEpisode
from sb3_nr.slicing.grid.schedule import Schedule

# The paper's step limit T, and the flows of its training scenario: 3 UEs with 2 slices each.
_PAPER_MAX_STEPS = 100
_PAPER_FLOW_COUNT = 6

# The first two have an entry for each column of the grid.
FEATURES = (
    "used_rows",
    "ue_numerology",
    "throughput_ratio",
    "latency_ratio",
    "others_throughput_met",
    "others_latency_met",
    "others_min_throughput_ratio",
)


class NRSliceEnv(SlicingEnv):
    """The decision process of Boutiba, Bagaa and Ksentini, "Radio Resource Management in Multi-numerology 5G New Radio
    featuring Network Slicing".

    ## Description

    An episode allocates one window of a grid with C columns (slots of the highest numerology) and R rows of 180 kHz.
    Each slice of a UE is a flow, the paper's virtual UE. Each step allocates one rectangle to the current flow. Flows
    with missing bits are selected round-robin, in the scenario's order or, with `urgent_first`, by deadline. A flow
    with no feasible action is skipped. The rectangle starts at the maximum of the frequency boundary over its columns,
    and the free rows below it become unusable. All rectangles of a flow in one slot form one transport block
    (TS 38.214 5.1.3.2).

    With `packed`, flows are selected in `edf`'s order, and each remains the current flow until it has its required
    bits. Rectangles are restacked after each step, so no rows become unusable, and the boundary is the number of
    allocated rows.

    With `windows`, an episode is instead a run of windows with traffic, fading and HARQ, and the reward is about
    packets. `sb3_nr.envs.slice_run.NRSliceRunEnv` has that specification, and the rest of this one does not apply.

    ## Action Space

    `Discrete(C x M x S)`, for the scenario's M numerologies and S sizes. Action `(t x M + m) x S + s` allocates a
    rectangle in the slot of the m-th numerology that starts at column t. With `max_prbs=None`, S is 3, and the
    rectangle has the fewest PRBs that carry all (s = 0), half or a quarter of the flow's missing bits, or as many as
    fit. Otherwise S is `max_prbs`, and the rectangle has s + 1 PRBs.

    An action is feasible if all of the following hold:

    * A slot of that numerology starts at t, and ends inside the window. With `mask_late_slots`, it also ends by the
      flow's deadline.
    * The rectangle fits into the carrier, and the transport block has at most 275 PRBs.
    * The paper's group rule: the UE may use that numerology, receives no other transport block during the slot and,
      without `numerology_switching`, has used no other numerology.

    A forbidden action is replaced by the next feasible one, wrapping around, without a penalty. With `strict` it
    raises.

    ## Observation Space

    A `Dict`. `action_mask` is `MultiBinary`. `state` has 2C + 5 values, which describe the grid and the current flow:

    | Index   | Paper   | Meaning                                             | Raw range  | Scaled to 0..1 by   |
    |---------|---------|-----------------------------------------------------|------------|---------------------|
    | 0..C-1  | F       | the frequency boundary in each column               | 0..R rows  | / R                 |
    | C..2C-1 | T       | the UE's numerology in each column, or -1           | -1..mu_max | + 1, / (mu_max + 1) |
    | 2C      | O_thg   | allocated bits / required bits                      | 0..2       | / 2                 |
    | 2C + 1  | O_lat   | fraction of its PRBs that are on time; 0 with none  | 0..1       |                     |
    | 2C + 2  | N_thg   | other flows that have their required bits           | count      | / other flows       |
    | 2C + 3  | N_lat   | other flows with O_lat = 1                          | count      | / other flows       |
    | 2C + 4  | Min_thg | the lowest O_thg of the other flows; 2 with none    | 0..2       | / 2                 |

    ## Rewards

    Before the last step, the reward is `alpha x (the increase in the flow's O_thg) + (1 - alpha) x step_reward`. On the
    last step it is `success_reward` (K) if every SLA is met, and otherwise `failure_reward` (M). Each step also
    subtracts `crowding_cost x (the rectangle's lowest row / R + log2 of its length in columns)`.

    ## Starting State

    The grid is empty, and the first flow is the current one. The env is deterministic.

    ## Episode End

    * Terminated when no flow with missing bits has a feasible action. The mask is then all zero.
    * Truncated after `max_steps` steps.

    ## Information

    `info` has `action_mask` after each reset and step, and `forbidden_action` after each step. The last step adds
    `is_success`, `metrics` (the `sla/` tags for TensorBoard) and `grid_image` (a callable that renders the grid).

    ## Arguments

    | Argument            | NRSlice-v0                             | NRSlicePaper-v0 |
    |---------------------|----------------------------------------|-----------------|
    | `scenario`          | `"training-cell"`                      | the same        |
    | `mask_late_slots`   | True                                   | False           |
    | `max_prbs` (N_max)  | None                                   | 32              |
    | `scale_observation` | True                                   | False           |
    | `urgent_first`      | True                                   | False           |
    | `packed`            | False                                  | the same        |
    | `crowding_cost`     | 0                                      | the same        |
    | `success_reward`    | 5                                      | 5000            |
    | `failure_reward`    | -0.02                                  | the same        |
    | `step_reward`       | -0.01                                  | the same        |
    | `alpha`             | 0.5                                    | the same        |
    | `max_steps` (T)     | 100 for each 6 flows, and at least 100 | the same        |
    | `windows`           | None                                   | the same        |
    | `strict`            | False                                  | the same        |
    | `render_mode`       | None; `human`, `ansi` or `rgb_array`   | the same        |

    The paper gives no N_max; 32 is the smallest power of two with which 100 steps can fill its widest grid.
    Without `urgent_first`, an agent trained on the 3-UE scenario may fill the early slots before the last UEs of a
    larger scenario are selected.

    ## Version History

    * v0: Initial version.
    """

    def __new__(cls, *args: Any, windows: int | None = None, **kwargs: Any) -> Any:
        """Create an `NRSliceRunEnv` instead if `windows` is given."""
        if windows is None:
            return super().__new__(cls)
        from sb3_nr.envs.slice_run import NRSliceRunEnv  # a single window does not pay for importing the simulator

        return NRSliceRunEnv(*args, windows=windows, **kwargs)

    def __init__(
        self,
        scenario: ScenarioSpec = "training-cell",
        mask_late_slots: bool = True,
        max_prbs: int | None = None,
        scale_observation: bool = True,
        urgent_first: bool = True,
        success_reward: float = 5.0,
        failure_reward: float = -0.02,
        step_reward: float = -0.01,
        alpha: float = 0.5,
        max_steps: int | None = None,
        strict: bool = False,
        render_mode: str | None = None,
        packed: bool = False,
        crowding_cost: float = 0.0,
        *,
        windows: None = None,
    ) -> None:
        super().__init__(strict, render_mode)
        if max_prbs is not None and max_prbs not in range(1, nr.MAX_PRBS + 1):
            raise InputError(f"max_prbs must be None or 1 to {nr.MAX_PRBS}, not {max_prbs!r}")
        if max_steps is not None and max_steps < 1:
            raise InputError(f"max_steps must be at least 1, not {max_steps}")
        self.scenario = load_slicing_scenario(scenario)
        self.success_reward = float(success_reward)
        self.failure_reward = float(failure_reward)
        self.step_reward = step_reward
        self.alpha = alpha
        self.crowding_cost = crowding_cost
        if max_steps is None:
            max_steps = max(_PAPER_MAX_STEPS, _PAPER_MAX_STEPS * len(self.scenario.flows) // _PAPER_FLOW_COUNT)
        self.max_steps = max_steps
        self._episode_options: dict[str, Any] = {
            "mask_late_slots": mask_late_slots,
            "max_prbs": max_prbs,
            "scale_observation": scale_observation,
            "urgent_first": urgent_first,
            "packed": packed,
        }
        self._default_episode = self.create_episode()
        self._episode = self._default_episode
        _, self._mask = self._episode.reset()
        if not self._mask.any():
            raise InputError(
                "no flow of this scenario can be served: each is out of range, or has no slot that ends by its deadline"
            )

        self.action_space = spaces.Discrete(len(self._mask))
        env_id = "NRSlice-v0" if scale_observation else "NRSlicePaper-v0"  # the two differ only in their defaults
        state_space = label_space(spaces.Box(*self._episode.get_observation_bounds()), env_id, FEATURES)
        # A saved model includes its spaces, and `PaperAgent` reads the options from there.
        vars(state_space)["process_options"] = self._episode_options
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            state=state_space, action_mask=spaces.MultiBinary(len(self._mask))
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode on an empty grid.

        :param seed: Seeds `np_random`, which the env does not use.
        :param options: Not used.
        :return: The observation and `info`.
        """
        super().reset(seed=seed)
        if self._attached_grid is None:
            self._episode = self._default_episode
        else:
            self._episode = self.create_episode(self._attached_grid)
            self._attached_grid = None
        state, self._mask = self._episode.reset()
        return {"state": state, "action_mask": self._mask.copy()}, {"action_mask": self._mask.copy()}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Allocate one rectangle to the current flow.

        :param action: An index into the action space.
        :return: The observation, the reward, `terminated`, `truncated` and `info`.
        """
        action = int(action)
        is_forbidden = not (0 <= action < len(self._mask) and self._mask[action])
        if is_forbidden:
            action = self._get_fallback_action(action)
        state, self._mask, status, ratio_gain = self._episode.step(action)
        terminated = status != RUNNING
        truncated = not terminated and len(self._episode.rectangles) >= self.max_steps
        info = {"action_mask": self._mask.copy(), "forbidden_action": is_forbidden}
        if terminated or truncated:
            reward = self.success_reward if status == ALL_SLAS_MET else self.failure_reward
            info |= self._get_final_info()
        else:
            reward = self.alpha * ratio_gain + (1 - self.alpha) * self.step_reward
        if self.crowding_cost:
            reward -= self.crowding_cost * self._episode.compute_last_crowding()
        if self.render_mode == "human":
            self.render()
        return {"state": state, "action_mask": self._mask.copy()}, reward, terminated, truncated, info

    def create_episode(self, grid: Grid | None = None) -> PaperEpisode:
        """Create a decision process with this env's options.

        :param grid: The grid to allocate. Default: a new grid of `scenario`.
        """
        return PaperEpisode(grid or Grid(self.scenario), **self._episode_options)

    def get_schedule(self) -> Schedule:
        """Return the episode's allocations so far, without leftover PRBs."""
        return self._episode.build_schedule()
