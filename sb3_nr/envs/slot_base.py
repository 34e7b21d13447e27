"""The base class of the envs that step an engine, and their batch. A single env is a batch of one."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.state_table import StateTable
from sb3_nr._utils.errors import InputError
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.cell.metrics.summary import RunMetrics
from sb3_nr.cell.metrics.totals import FlowTotals, compute_flow_totals
from sb3_nr.cell.state import SimState
from sb3_nr.envs.rendering import BAR_WIDTH_PIXELS, render_bars, validate_render_mode
from sb3_nr.envs.vector import CompiledVectorEnv, EnvBatch, ParallelRunner, Seeds
from sb3_nr.envs.views import FlowTotalsView, GnbView, create_gnb_view
from sb3_nr.mac.validation import describe_invalid_grants
from sb3_nr.scenario import Scenario, ScenarioSpec, load_scenario
from sb3_nr.scenario.sampling import Split, validate_split

Observation = dict[str, np.ndarray]

# The status of an env in a batch. The code compares statuses by their order. The step kernel runs these two:
ACTION_PENDING = 0  # it must apply the env's action first
RESUMING = 1
# It returns one of these two when it needs Python:
PAUSED = 2  # for example, to generate the next chunk of arrivals
INVALID_GRANTS = 3
# And one of these two when the step is complete:
AWAITING_ACTION = 4
TRUNCATED = 5
# Before the first reset, and after the step that reported the truncation:
NEEDS_RESET = 6

_MAX_EPISODE_SEED = 2**62
_IMAGE_HEIGHT_PIXELS = 96  # for the bars of all slices together


class SlotEnv(gym.Env[Observation, Any]):
    """The base class of envs that step an engine. A subclass implements the methods that raise an error here.

    :param scenario: A scenario without a window, or None for a random one in each episode.
    :param generate_scenario: Generates a random scenario from a seed and a split.
    :param split: The set from which random scenarios come: train, tune or test.
    :param strict: Raise an error on an action that the mask forbids.
    :param render_mode: One of `metadata["render_modes"]`, or None.
    """

    metadata = {"render_modes": ["human", "ansi", "rgb_array"], "render_fps": 30}  # noqa: RUF012
    engine_class: ClassVar[Any] = SlotEngine
    observation_space: spaces.Dict  # type: ignore[assignment]

    def __init__(
        self,
        scenario: ScenarioSpec | None,
        generate_scenario: Callable[[int, Split], Scenario],
        split: Split,
        strict: bool,
        render_mode: str | None,
    ) -> None:
        validate_render_mode(render_mode, self.metadata)
        validate_split(split)
        self._fixed_scenario = None if scenario is None else self._load_scenario(scenario)
        self.strict = strict
        self.render_mode = render_mode
        self._generate_scenario = generate_scenario
        self._split = split
        self._attached_engine: SlotEngine | None = None
        self._attached_end_slot = 0
        self._batch: SlotBatch | None = None
        self._view: GnbView | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode, and return its first observation and info.

        :param seed: The seed of the run and, without a fixed scenario, of the scenario.
        :param options: Not used.
        """
        if self._batch is None:
            self._batch = self.create_batch(lambda: self, 1)
        return self._get_observation_and_info(self._batch.reset([seed]))

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Apply an action, and run until the next decision.

        :param action: An element of `action_space`.
        :return: The observation, the reward, `terminated` (always False), `truncated` and the info.
        """
        if self._batch is None or self._batch.statuses[0] != AWAITING_ACTION:
            raise RuntimeError("no episode is in progress; call reset() before step()")
        observations, rewards, _, truncations = self._batch.step(np.asarray(action)[None])
        observation, info = self._get_observation_and_info(observations)
        truncated = bool(truncations[0])
        if truncated:
            info |= self.get_final_info()
        if self.render_mode == "human":
            self.render()
        return observation, float(rewards[0]), False, truncated, info

    @property
    def view(self) -> GnbView:
        """What the gNB knows, as read-only arrays that follow the run until the next `reset`."""
        if self._view is None:
            self._view = create_gnb_view(self._engine.gnb)
        return self._view

    def figures(self) -> RunMetrics:
        """Compute the metrics of the episode so far, as `simulate` reports them."""
        return self._engine.compute_metrics()

    def action_masks(self) -> np.ndarray:
        """Return the mask of the allowed actions, in the form that MaskablePPO expects."""
        return self._action_mask.astype(bool)

    def attach(self, engine: SlotEngine, until_slot: int) -> None:
        """Make every later `reset` continue an existing run. `as_scheduler` uses this.

        :param engine: The engine of that run.
        :param until_slot: The slot at which an episode is truncated.
        """
        self._attached_engine = engine
        self._attached_end_slot = until_slot

    def render(self) -> str | np.ndarray | None:  # type: ignore[override]
        """Return an image ("rgb_array") or a line of text ("ansi"), or print that line ("human")."""
        if self.render_mode == "rgb_array":
            return self._render_prb_bars()
        if self.render_mode == "ansi":
            return self._render_text()
        if self.render_mode == "human":
            print(self._render_text())
        return None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}  # a copy of the view would not share memory with the copy of the engine

    @staticmethod
    def create_batch(make_env: Callable[[], SlotEnv], size: int) -> SlotBatch:
        """Create the batch that steps envs of this class.

        :param make_env: Creates a single env.
        :param size: The number of envs.
        """
        return SlotBatch(make_env, size)

    def start_episode(self, seed: int | None) -> None:
        """Set up the engine of the next episode. `SlotBatch` then runs it to the first decision.

        :param seed: As for `reset`.
        """
        gym.Env.reset(self, seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(_MAX_EPISODE_SEED))
        engine = self._attached_engine
        if engine is None:
            engine = self.engine_class(self._fixed_scenario or self._generate_scenario(seed, self._split), seed)
        if engine is not getattr(self, "_engine", None):
            self._engine = engine
            self.scenario = engine.scenario
            self._view = None
            self._totals_slot: int | None = None
            self._init_run(seed)
        self._end_slot = self._attached_end_slot if self._attached_engine else self._get_episode_slots()

    def get_step_kernel(self) -> Callable[..., None]:
        """Return the kernel that steps a batch of these envs. It is called after `start_episode`.

        The kernel takes the template and the buffer of a state table, and then arrays by env index: the actions, the
        statuses, the rewards, the action masks, and the observation's other entries in alphabetical order. Its last two
        arguments are the start and the end of the range of env indices to step.
        """
        raise NotImplementedError

    def prepare_kernel_state(self) -> Any:
        """Do the work for which the kernel has paused, and return the state with which it starts or resumes."""
        raise NotImplementedError

    def decode_actions(self, actions: np.ndarray, size: int) -> np.ndarray:
        """Validate a batch of actions, and convert it to the array that the kernel takes.

        :param actions: One action for each env.
        :param size: The number of envs.
        """
        raise NotImplementedError

    def get_final_info(self) -> dict[str, Any]:
        """Return the entries that the info of an episode's last step adds."""
        return {"metrics": self.figures().get_logger_metrics()}

    def describe_invalid_grants(self) -> str:
        """Return the reason for the status INVALID_GRANTS."""
        return describe_invalid_grants(self._engine.gnb, self._engine.grants)

    def _load_scenario(self, spec: ScenarioSpec) -> Scenario:
        """Load a scenario that `engine_class` can run."""
        scenario = load_scenario(spec)
        if scenario.window_ms:
            raise InputError(
                f"window_ms: this env runs slot by slot, but the scenario sets {scenario.window_ms:g} ms; "
                "NRSlice-v0 takes a scenario with a window"
            )
        return scenario

    def _init_run(self, seed: int) -> None:
        """Create the subclass's state for a new `_engine`."""
        raise NotImplementedError

    def _get_episode_slots(self) -> int:
        raise NotImplementedError

    def _render_text(self) -> str:
        raise NotImplementedError

    def _render_prb_bars(self) -> np.ndarray:
        """Render a horizontal bar for each slice, whose length is its fraction of the PRBs so far."""
        prb_fractions = np.array([row["prb_share"] or 0.0 for row in self.figures().slices])
        is_filled = np.arange(BAR_WIDTH_PIXELS) < BAR_WIDTH_PIXELS * prb_fractions[:, None]
        slice_by_pixel_row = np.arange(_IMAGE_HEIGHT_PIXELS) * len(prb_fractions) // _IMAGE_HEIGHT_PIXELS
        return render_bars(is_filled[slice_by_pixel_row])

    def _prepare_chunk(self) -> tuple[SimState, int]:
        """Return the simulator's state, and the slot at which the kernel must pause or end the episode."""
        sim, stop_slot = self._engine.prepare_chunk(self._end_slot)
        self._sim: SimState = sim
        return sim, stop_slot

    def _get_observation_and_info(self, observations: Observation) -> tuple[Observation, dict[str, Any]]:
        """Convert the observations of a batch of one. The flow totals are computed once per slot."""
        slot = self._engine.step_count
        if slot != self._totals_slot:
            totals = FlowTotals.zeros(len(self._engine.gnb.flows))
            compute_flow_totals(self._sim.queues, self._sim.counters, slot * self.scenario.step_ms, totals)
            self._totals = FlowTotalsView(totals)
            self._totals_slot = slot
        observation = {key: values[0] for key, values in observations.items()}
        info: dict[str, Any] = {"figures": self._totals}
        if "action_mask" in observation:
            self._action_mask = observation["action_mask"].copy()
            info["action_mask"] = observation["action_mask"].copy()
        return observation, info


class SlotBatch(EnvBatch):
    """A batch of slot envs. Each has a separate engine, and one state table holds the kernel states of all.

    :param make_env: Creates a single env.
    :param size: The number of envs.
    """

    def __init__(self, make_env: Callable[[], SlotEnv], size: int) -> None:
        super().__init__(make_env, size)
        self.envs: list[SlotEnv] = [self.template_env, *(make_env() for _ in range(size - 1))]
        self.statuses = np.full(size, NEEDS_RESET)
        self._runner = ParallelRunner()
        space = self.template_env.observation_space
        self._observation_specs = [(key, (size, *space[key].shape), space[key].dtype) for key in sorted(space)]
        self._empty_masks = np.zeros((size, 0), np.int8)  # for the kernel of an env without a mask
        self._strict_masks: np.ndarray | None = None  # the latest masks, if actions are checked against them
        # A reset calls the kernel too, which needs an array of the right type.
        zero_actions = np.zeros((size, *self.template_env.action_space.shape), int)
        self._actions = self.template_env.decode_actions(zero_actions, size)

    def reset(self, seeds: Seeds) -> Observation:
        """Start an episode in every env, and rebuild the state table. See `EnvBatch.reset`."""
        for env, seed in zip(self.envs, seeds, strict=True):
            env.start_episode(seed)
        self._state_table = StateTable(env.prepare_kernel_state() for env in self.envs)
        self._step_kernel = BoundKernel(self.template_env.get_step_kernel())
        self.statuses[:] = RESUMING
        observations = self._create_observations()
        self._run_to_first_decision(observations)
        return observations

    def step(self, actions: np.ndarray) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray]:
        """Run every env to its next decision. See `EnvBatch.step`."""
        statuses = self.statuses
        self._actions = self.template_env.decode_actions(actions, self.size)
        if self.template_env.strict and self._strict_masks is not None:
            dimension_actions = np.reshape(actions, (self.size, -1, 1))  # a Discrete action has one dimension
            masks = self._strict_masks.reshape(*dimension_actions.shape[:2], -1)
            is_allowed = np.take_along_axis(masks, dimension_actions, axis=2) | (statuses == NEEDS_RESET)[:, None, None]
            if not is_allowed.all():
                raise InputError(f"action {np.ravel(actions)[is_allowed.argmin()]} is forbidden by the mask")
        statuses[statuses == AWAITING_ACTION] = ACTION_PENDING
        observations = self._create_observations()
        rewards = self._run_kernel(observations)
        truncated = statuses == TRUNCATED
        statuses[truncated] = NEEDS_RESET
        return observations, rewards, np.zeros(self.size, bool), truncated

    def end_episodes(self, env_indices: np.ndarray) -> None:
        """End some episodes early. See `EnvBatch.end_episodes`."""
        self.statuses[env_indices] = NEEDS_RESET

    def restart_envs(self, env_indices: np.ndarray, observations: Observation) -> None:
        """Give some envs a new engine, and run them to their first decision. See `EnvBatch.restart_envs`."""
        for env_index in env_indices.tolist():
            self.envs[env_index].start_episode(None)
            self._resume_env(env_index)
        for values in observations.values():
            values[env_indices] = 0
        self._run_to_first_decision(observations)

    def get_final_infos(self, env_indices: np.ndarray) -> list[dict[str, Any]]:
        """Compute the metrics of some finished episodes. See `EnvBatch.get_final_infos`."""
        return [self.envs[env_index].get_final_info() for env_index in env_indices.tolist()]

    def render(self, env_index: int) -> Any:
        """Render one env. See `EnvBatch.render`."""
        return self.envs[env_index].render()

    def _create_observations(self) -> Observation:
        return {key: np.zeros(shape, dtype) for key, shape, dtype in self._observation_specs}

    def _resume_env(self, env_index: int) -> None:
        self._state_table[env_index] = self.envs[env_index].prepare_kernel_state()
        self.statuses[env_index] = RESUMING

    def _run_to_first_decision(self, observations: Observation) -> None:
        self._run_kernel(observations)
        # A reset cannot report a truncation, so an episode without any decision ends at its first step.
        self.statuses[self.statuses == TRUNCATED] = AWAITING_ACTION

    def _run_kernel(self, observations: Observation) -> np.ndarray:
        """Complete the step of every env, fill in `observations`, and return the rewards."""
        rewards = self._complete_steps(self._actions, observations)
        self._strict_masks = None
        if self.template_env.strict and "action_mask" in observations:
            self._strict_masks = observations["action_mask"].copy()
        return rewards

    def _complete_steps(self, actions: np.ndarray, observations: Observation) -> np.ndarray:
        """Call the kernel until no env is running, and return the rewards."""
        statuses = self.statuses
        table = self._state_table
        rewards = np.zeros(self.size)
        outputs = {"action_mask": self._empty_masks} | observations
        arguments = (table.template, table.state_buffer, actions, statuses, rewards, *outputs.values())
        while running_count := int(np.count_nonzero(statuses <= RESUMING)):
            self._runner.call_kernel(self._step_kernel.call, arguments, self.size, running_count)
            for env_index in (statuses < AWAITING_ACTION).nonzero()[0].tolist():
                if statuses[env_index] == INVALID_GRANTS:
                    raise RuntimeError(f"env {env_index}: {self.envs[env_index].describe_invalid_grants()}")
                self._resume_env(env_index)
        return rewards


def create_vector_env(
    env_class: type[SlotEnv], num_envs: int, max_episode_steps: int | None = None, **env_kwargs: Any
) -> CompiledVectorEnv:
    """Create a vector env that steps all its envs in one compiled call.

    :param env_class: A subclass of `SlotEnv`.
    :param num_envs: The number of envs.
    :param max_episode_steps: As for `CompiledVectorEnv`.
    :param env_kwargs: The arguments of each env.
    """
    return CompiledVectorEnv(env_class.create_batch(partial(env_class, **env_kwargs), num_envs), max_episode_steps)
