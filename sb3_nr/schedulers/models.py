"""Adapting any model to the scheduler interface: it acts in its training env, which is attached to the simulation."""

import io
import pickle
from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_nr._utils.errors import InputError
from sb3_nr.mac.scheduler import EngineHandle, EnvScheduler
from sb3_nr.masked_dqn import MaskedDQN
from sb3_nr.masked_dqn.masks import has_mask_entry
from sb3_nr.masked_dqn.wrappers import MASK_METHOD
from sb3_nr.scenario import Scenario
from sb3_nr.schedulers.user_code import get_signature
from sb3_nr.shared_policy import VecSharedPolicy, has_cells
from sb3_nr.slicing.grid import Grid

EnvFactory = Callable[[Scenario], Any]  # returns a Gymnasium env, a VecEnv, or the result of `parallel_env`

# A slicing env needs an MCS for each UE when it is made. Any valid index will do: each attached Grid replaces it.
_PLACEHOLDER_MCS = 10


def as_scheduler(model: Any, make_env: EnvFactory) -> ModelScheduler:
    """Make a scheduler for `simulate`, `schedule`, `capacity` and `compare` that decides as a model does in its env.

    :param model: Any SB3 or sb3-contrib model, or another object with their `predict`. It acts deterministically.
    :param make_env: A function from a scenario to the env of training, with its wrappers: a Gymnasium env, or a
        `DummyVecEnv` of one. If the result has no `VecNormalize` and the model's env has one, a copy of that is used.
        For NRPower-v0 it may return `sb3_nr.parallel_env(scenario)`. With either, a model of one cell acts for each.
    """
    if not hasattr(model, "predict"):
        raise InputError(
            f"model: must have a `predict` method, but got a {type(model).__name__}; load a saved model first"
        )
    if not callable(make_env):
        raise InputError(
            "make_env: must be a function, such as `lambda scenario: gym.make(ID, scenario=scenario)`, "
            f"but got a {type(make_env).__name__}"
        )
    vec_normalize = model.get_vec_normalize_env() if isinstance(model, BaseAlgorithm) else None
    pickled_vec_normalize = pickle.dumps(vec_normalize) if vec_normalize else None
    return ModelScheduler(type(model).__name__, model, make_env, pickled_vec_normalize)


class SerializedModel:
    """A model as the bytes of its zip, which can be sent to other processes.

    :param algorithm: The class whose `load` reads the zip.
    :param zip_bytes: The contents of the zip.
    """

    def __init__(self, algorithm: Any, zip_bytes: bytes) -> None:
        self._algorithm = algorithm
        self._zip_bytes = zip_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return SerializedModel, (self._algorithm, self._zip_bytes)

    @cached_property
    def model(self) -> Any:
        """The model, loaded on first use."""
        # The saved seed would reset the global random generators, and the saved buffer size can be very large.
        return self._algorithm.load(io.BytesIO(self._zip_bytes), device="cpu", seed=None, buffer_size=1)


class ModelScheduler(EnvScheduler):
    """A model as both a slot scheduler and a window planner.

    :param name: The scheduler's name in results and error messages.
    :param model: An object with SB3's `predict`, or a `SerializedModel`.
    :param make_env: A function from a scenario to the model's env.
    :param pickled_vec_normalize: A pickled `VecNormalize`, which wraps that env unless it already has one.
    """

    def __init__(self, name: str, model: Any, make_env: EnvFactory, pickled_vec_normalize: bytes | None = None) -> None:
        self.__name__ = name
        self._model = model
        self._make_env = make_env
        self._pickled_vec_normalize = pickled_vec_normalize
        self._runner: _PolicyRunner | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model
        if isinstance(model, BaseAlgorithm):
            zip_file = io.BytesIO()
            model.save(zip_file)
            model = SerializedModel(type(model), zip_file.getvalue())
        return ModelScheduler, (self.__name__, model, self._make_env, self._pickled_vec_normalize)

    def step_engine(self, engine: EngineHandle, until_slot: int) -> None:
        """Step the model's env until the engine has advanced by at least one slot.

        :param engine: The engine of the simulation.
        :param until_slot: The slot at which the env's episode ends.
        """
        runner = self._get_runner(engine, engine.scenario)
        start_slot = engine.step_count
        if runner.until_slot != until_slot:
            runner.until_slot = until_slot
            runner.start_episode(engine, until_slot)
        while engine.step_count == start_slot:
            runner.step()

    def __call__(self, grid: Grid) -> None:
        """Plan one window: run an episode on an empty copy of the grid, and copy its allocations back.

        :param grid: The grid to fill.
        """
        runner = self._get_runner(grid.scenario, grid.scenario)
        episode_grid = grid.create_empty_copy()
        runner.start_episode(episode_grid)
        done = False
        while not done and runner.unwrapped_env.action_masks().any():
            done = runner.step()
        grid.adopt_plan(episode_grid)

    def _get_runner(self, cache_key: object, scenario: Scenario) -> _PolicyRunner:
        """Return the cached runner if it was made for the same object `cache_key`, and otherwise a new one."""
        if self._runner is None or self._runner.cache_key is not cache_key:
            model = self._model.model if isinstance(self._model, SerializedModel) else self._model
            self._runner = _PolicyRunner(self.__name__, model, self._make_vec_env(model, scenario), cache_key)
        return self._runner

    def _make_vec_env(self, model: Any, scenario: Scenario) -> VecEnv:
        if scenario.window_ms:
            ue_groups = [
                group if group.fixed_mcs is not None else group.model_copy(update={"mcs": _PLACEHOLDER_MCS})
                for group in scenario.ues
            ]
            scenario = scenario.model_copy(update={"ues": ue_groups})
        user_env = self._make_env(scenario)
        is_parallel = hasattr(user_env, "possible_agents")
        if is_parallel:
            user_env = _get_central_env(user_env)
        env = DummyVecEnv([lambda: user_env]) if isinstance(user_env, gym.Env) else user_env
        if not (isinstance(env, VecEnv) and isinstance(env.unwrapped, DummyVecEnv) and env.unwrapped.num_envs == 1):
            raise InputError(f"make_env: must return a Gymnasium env or a DummyVecEnv of one, not {user_env!r:.80}")
        model_actions = getattr(model, "action_space", None)
        acts_for_one_cell = is_parallel if model_actions is None else isinstance(model_actions, spaces.Discrete)
        if acts_for_one_cell and has_cells(env):
            env = VecSharedPolicy(env)
        if self._pickled_vec_normalize and unwrap_vec_normalize(env) is None:
            vec_normalize = pickle.loads(self._pickled_vec_normalize)
            _check_shapes(self.__name__, "observations", vec_normalize.observation_space, env.observation_space)
            vec_normalize.observation_space = env.observation_space
            vec_normalize.set_venv(env)
            return vec_normalize
        return env


class _PolicyRunner:
    """A model acting in an env, for one slot-by-slot simulation or for all windows of one scenario."""

    def __init__(self, name: str, model: Any, env: VecEnv, cache_key: object) -> None:
        self._model = model
        self._env = env
        self.cache_key = cache_key
        self.until_slot: int | None = None
        self.unwrapped_env = env.unwrapped.envs[0].unwrapped  # type: ignore[attr-defined]
        if not hasattr(self.unwrapped_env, "attach"):
            raise InputError(
                f"{name}: {type(self.unwrapped_env).__name__} is not one of sb3-nr's envs that take a scenario"
            )
        env.seed()  # samples from NumPy's global generator, which the simulation has seeded
        vec_normalize = unwrap_vec_normalize(env)
        if vec_normalize is not None:
            vec_normalize.training = False
        if isinstance(model, BaseAlgorithm):
            _check_compatibility(name, model, env)
        self._needs_mask_argument = (
            MASK_METHOD in get_signature(model.predict).parameters
            and isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete)
            and not (isinstance(model, MaskedDQN) and has_mask_entry(env.observation_space))
        )

    def start_episode(self, *attach_arguments: Any) -> None:
        """Attach the env to an engine or a grid, and reset it and the policy's recurrent state."""
        self.unwrapped_env.attach(*attach_arguments)
        self._observation = self._env.reset()
        self._recurrent_state = None
        self._episode_starts = np.ones(self._env.num_envs, bool)

    def step(self) -> bool:
        """Take one action, and return whether it ended the episode."""
        mask_kwargs = {MASK_METHOD: np.stack(self._env.env_method(MASK_METHOD))} if self._needs_mask_argument else {}
        action, self._recurrent_state = self._model.predict(
            self._observation,
            state=self._recurrent_state,
            episode_start=self._episode_starts,
            deterministic=True,
            **mask_kwargs,
        )
        self._observation, _, self._episode_starts, _ = self._env.step(action)
        return bool(self._episode_starts[0])


def _get_central_env(parallel_env: Any) -> gym.Env:
    """Return the Gymnasium env behind the result of `parallel_env`."""
    if "central_env" not in vars(parallel_env):
        raise InputError(
            f"make_env: a PettingZoo env must be the result of `sb3_nr.parallel_env`, not {parallel_env!r:.80}; "
            "apply wrappers to NRPower-v0 or around `sb3_nr.VecSharedPolicy`"
        )
    return parallel_env.central_env


def was_trained_normalized(model: BaseAlgorithm) -> bool:
    """Return whether a model shows that it was trained with VecNormalize. SB3's off-policy models never do.

    :param model: The model.
    """
    if isinstance(model, OnPolicyAlgorithm):
        return model._last_original_obs is not None
    return getattr(model, "normalization", None) is not None


def _check_compatibility(name: str, model: BaseAlgorithm, env: VecEnv) -> None:
    """Raise `InputError` unless `env` has the normalization and the spaces that `model` was trained with."""
    if was_trained_normalized(model) and unwrap_vec_normalize(env) is None:
        raise InputError(
            f"{name}: was trained with VecNormalize, so make_env must end in `VecNormalize.load(path, env)`"
        )
    supports_resize = getattr(model.policy, "supports_resize", None)
    if not (supports_resize and supports_resize(model.observation_space, env.observation_space)):
        _check_shapes(name, "observations", model.observation_space, env.observation_space)
        _check_shapes(name, "actions", model.action_space, env.action_space)


def _check_shapes(name: str, space_label: str, model_space: spaces.Space, env_space: spaces.Space) -> None:
    model_shape = _get_shape(model_space)
    env_shape = _get_shape(env_space)
    if model_shape != env_shape:
        raise InputError(
            f"{name}: was trained on {space_label} of {model_shape}, but its env has {env_shape} for this scenario. "
            "Use the env arguments and wrappers of training, and a scenario with as many slices, UEs, cells or columns"
        )


def _get_shape(space: spaces.Space) -> Any:
    """Return the shape of an array space, a dict of shapes for a Dict, and any other space itself."""
    if isinstance(space, spaces.Dict):
        return {key: _get_shape(subspace) for key, subspace in space.items()}
    return space.shape if isinstance(space, spaces.Box | spaces.MultiBinary) else space
