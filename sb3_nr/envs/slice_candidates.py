"""NRSliceCandidates-v0."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import label_space
from sb3_nr.envs.slice_base import Observation, SlicingEnv
from sb3_nr.scenario import Scenario, ScenarioSpec, load_slicing_scenario
from sb3_nr.scenario.sampling import Split
from sb3_nr.scenario.slicing_generator import generate_training_scenario
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.bounds import compute_headroom_bound
from sb3_nr.slicing.grid.schedule import Schedule
from sb3_nr.slicing.grid.stacking import stack_transport_blocks
from sb3_nr.slicing.grid.state import PRB_AREA
from sb3_nr.slicing.search.candidate_mdp import CandidateEpisode
from sb3_nr.slicing.search.candidates import FEATURES, MAX_CANDIDATES
from sb3_nr.slicing.search.realtime import estimate_headroom, get_greedy_scorer
from sb3_nr.slicing.search.state import Effort

_CONTEXT_SIZE = 3
_MAX_FEATURE_MAGNITUDE = 2
_REWARD_SCALE = 0.002  # the fraction of the grid's PRBs that is one unit of shortfall

_GENERATED_SCENARIO_COUNT = 3000
_MAX_GENERATED_UES = 30  # with more, a single choice rarely matters, and a rollout takes longer
_HEADROOM_EFFORT = Effort(pass_count=2.0, min_work=0)
_HEADROOM_BISECTION_STEPS = 8
_RELATIVE_LOAD_RANGE = (0.99, 1.04)  # times `greedy`'s headroom


class _Problem(NamedTuple):
    scenario: Scenario
    greedy_headroom: float


def _create_problem(scenario: Scenario) -> _Problem:
    grid = Grid(scenario)
    scorer = get_greedy_scorer().copy()
    bound = compute_headroom_bound(grid)
    return _Problem(scenario, estimate_headroom(grid, scorer, _HEADROOM_EFFORT, bound, _HEADROOM_BISECTION_STEPS))


@cache
def _generate_problem(seed: int, split: Split) -> _Problem:
    return _create_problem(generate_training_scenario(seed, split, _MAX_GENERATED_UES))


class NRSliceCandidatesEnv(SlicingEnv):
    """The decisions of the `learned` scheduler's first pass, on any scenario with `window_ms`.

    ## Description

    An episode allocates one window. Admission control rejects the flows that no schedule can serve together with the
    smaller ones. The others are served one after another, earliest deadline first. At each step, the current flow has
    up to 36 candidate allocations, all of which end by its deadline and satisfy every constraint of the grid. It
    remains the current flow until it has its required bits or no candidate.

    ## Action Space

    `Discrete(36)`: the row of `candidates` to allocate. A forbidden action is replaced by the next feasible one,
    wrapping around, without a penalty. With `strict` it raises.

    ## Observation Space

    | Key           | Shape    | Range | Meaning                                                                  |
    |---------------|----------|-------|--------------------------------------------------------------------------|
    | `candidates`  | (36, 26) | -2..2 | a row of `sb3_nr.slicing.search.candidates.FEATURES` for each candidate  |
    | `action_mask` | (36,)    | 0, 1  | 1 for the rows that hold a candidate, which come first                   |
    | `context`     | (3,)     | 0..1  | the fraction of flows completed; candidates / 36; `numerology_switching` |

    ## Rewards

    After each step, a rollout completes the pass with `greedy`, on a copy of the grid. The shortfall is the missing
    PRBs of the admitted flows after the rollout. With x the step's decrease in the shortfall, in units of 0.2% of the
    grid's PRBs, the reward is x / (1 + |x|). So the candidate that `greedy` would select earns 0, and a reward includes
    the action's effect on the rest of the window.

    ## Starting State

    The empty grid of one of the given scenarios or, by default, of one of 3,000 generated ones: any carrier, 1 to 4 ms,
    up to 30 UEs. All rates are multiplied by `load`. By default, `load` is sampled from 0.99 to 1.04 times the headroom
    of `greedy` with `tries=2`, where the actions decide whether every SLA is met.

    ## Episode End

    * Terminated when no flow has a candidate. The mask is then all zero.
    * Never truncated.

    ## Information

    `info` has `action_mask` after each reset and step, and `forbidden_action` after each step. The last step adds
    `is_success`, `metrics` (the `sla/` tags for TensorBoard) and `grid_image` (a callable that renders the grid).

    ## Arguments

    | Argument      | Default   | Meaning                                                    |
    |---------------|-----------|------------------------------------------------------------|
    | `scenario`    | None      | one scenario, a list of them, or None for generated ones   |
    | `load`        | None      | the factor on all rates, or None to sample it              |
    | `split`       | `"train"` | the generator's split: `train`, `tune` or `test`           |
    | `strict`      | False     | whether a forbidden action raises                          |
    | `render_mode` | None      | `human`, `ansi` or `rgb_array`                             |

    ## Version History

    * v0: Initial version.
    """

    def __init__(
        self,
        scenario: ScenarioSpec | Sequence[ScenarioSpec] | None = None,
        load: float | None = None,
        split: Split = "train",
        strict: bool = False,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(strict, render_mode)
        if load is not None and not 0 < load < math.inf:
            raise InputError(f"load must be above 0, or None, not {load!r}")
        specs: Any = []
        if scenario is not None:
            specs = scenario if isinstance(scenario, list | tuple) else [scenario]
        self.scenarios = [load_slicing_scenario(spec) for spec in specs]
        self.load = load
        self.split = split
        self._rollout_scorer = get_greedy_scorer().copy()
        self._problems = [_create_problem(loaded) for loaded in self.scenarios]
        for index, problem in enumerate(self._problems):
            if self._create_episode(problem, relative_load=1.0).candidate_count == 0:
                raise InputError(f"no flow of scenario {index + 1} can be served; `sb3-nr schedule` reports the reason")
        self.action_space = spaces.Discrete(MAX_CANDIDATES)
        candidate_space = spaces.Box(-_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE, (MAX_CANDIDATES, len(FEATURES)))
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            candidates=label_space(candidate_space, "NRSliceCandidates-v0", FEATURES),
            action_mask=spaces.MultiBinary(MAX_CANDIDATES),
            context=spaces.Box(0, 1, (_CONTEXT_SIZE,)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Sample a scenario and a load, and start an episode on an empty grid.

        :param seed: Seeds the sampling.
        :param options: Not used.
        :return: The observation and `info`.
        """
        super().reset(seed=seed)
        if self._attached_grid is None:
            self._episode = self._sample_episode()
        else:
            self._episode = CandidateEpisode(self._attached_grid, self._rollout_scorer)
            self._attached_grid = None
        self._shortfall_prbs = self._episode.compute_shortfall_prbs()
        observation = self._update_observation()
        return observation, {"action_mask": self._mask.copy()}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Allocate one candidate to the current flow.

        :param action: The candidate's row.
        :return: The observation, the reward, `terminated`, `truncated` and `info`.
        """
        action = int(action)
        is_forbidden = not 0 <= action < self._episode.candidate_count
        if is_forbidden:
            action = self._get_fallback_action(action)
        self._episode.step(action)

        old_shortfall_prbs = self._shortfall_prbs
        self._shortfall_prbs = self._episode.compute_shortfall_prbs()
        scenario = self._episode.grid.scenario
        unit_prbs = _REWARD_SCALE * scenario.frequency_unit_count * scenario.tick_count / PRB_AREA
        improvement = (old_shortfall_prbs - self._shortfall_prbs) / unit_prbs
        reward = improvement / (1 + abs(improvement))

        observation = self._update_observation()
        terminated = self._episode.candidate_count == 0
        info = {"action_mask": self._mask.copy(), "forbidden_action": is_forbidden}
        if terminated:
            info |= self._get_final_info()
        if self.render_mode == "human":
            self.render()
        return observation, reward, terminated, False, info

    def get_schedule(self) -> Schedule:
        """Return the episode's allocations so far, without leftover PRBs."""
        grid = self._episode.grid
        return Schedule(grid.scenario, grid.state.flows.copy(), stack_transport_blocks(grid.state))

    def _sample_episode(self) -> CandidateEpisode:
        """Sample scenarios and loads until an episode has at least one step."""
        while True:
            if self._problems:
                problem = self._problems[self.np_random.integers(len(self._problems))]
            else:
                problem = _generate_problem(int(self.np_random.integers(_GENERATED_SCENARIO_COUNT)), self.split)
            episode = self._create_episode(problem, self.np_random.uniform(*_RELATIVE_LOAD_RANGE))
            if episode.candidate_count:
                return episode

    def _create_episode(self, problem: _Problem, relative_load: float) -> CandidateEpisode:
        """Create an episode at `self.load` or, if that is None, at `relative_load` times `greedy`'s headroom."""
        if self.load is not None:
            load_factor = self.load
        elif problem.greedy_headroom > 0:
            load_factor = relative_load * problem.greedy_headroom
        else:
            load_factor = 1.0
        grid = Grid(problem.scenario, demand_bits=problem.scenario.flow_table.demand_bits * load_factor)
        return CandidateEpisode(grid, self._rollout_scorer)

    def _update_observation(self) -> Observation:
        """Store the episode's current action mask, and return the observation."""
        episode = self._episode
        scenario = episode.grid.scenario
        features, self._mask = episode.get_candidates()
        context = (
            episode.order_index / len(scenario.flows),
            episode.candidate_count / MAX_CANDIDATES,
            scenario.numerology_switching,
        )
        return {"candidates": features, "action_mask": self._mask.copy(), "context": np.array(context, np.float32)}
