"""Reads the action masks of a VecEnv from its observations, its `action_masks()` or its infos."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_nr.masked_dqn.actions import ActionLayout
from sb3_nr.masked_dqn.env_probes import (
    TERMINAL_MASK_KEY,
    MethodProbe,
    enable_terminal_masks,
    install_innermost_probes,
    install_probe,
)
from sb3_nr.masked_dqn.masks import MASK_KEY, MaskError, has_mask_entry, to_mask_batch
from sb3_nr.masked_dqn.wrappers import MASK_METHOD

_get_call_id = attrgetter("call_id")


class StepMasks(NamedTuple):
    """The masks after one step of a VecEnv. Both arrays are None if the env has no masks."""

    action_masks: np.ndarray | None  # For the next action: after any automatic reset
    target_masks: np.ndarray | None  # For the TD target: before any automatic reset
    lost_env_indices: tuple[int, ...] = ()  # The envs that were truncated, and reset before their mask was read


class MaskReader:
    """Reads the first of these sources that an env has: the observation's `action_mask`, `action_masks()`, the infos.

    The `action_masks()` of a VecEnvWrapper takes precedence over that of its envs, and is combined with the
    observation's mask. `source` is None without masks. Some sources are detected only by `read_after_reset`.

    :param env: The VecEnv, with its wrappers
    """

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self.source: Literal["observation", "method", "info"] | None = None
        self._layout = ActionLayout(env.action_space)
        self._wrapper_stack = list(_iterate_wrapper_stack(env))
        self._innermost_probes: list[MethodProbe] = []
        self._outermost_probes: list[MethodProbe] = []

        is_in_observation = has_mask_entry(env.observation_space)
        self._mask_method = _find_vec_env_method(self._wrapper_stack, wrappers_only=is_in_observation)
        self._uses_env_methods = (  # Whether the masks come from the `action_masks()` of the individual envs
            self._mask_method is None and not is_in_observation and _is_sb3_vec_env(env) and env.has_attr(MASK_METHOD)
        )
        if self._uses_env_methods:
            self._mask_method = partial(env.env_method, MASK_METHOD)
        if is_in_observation:
            self.source = "observation"
        elif self._mask_method is not None:
            self.source = "method"

    def install_probes(self) -> None:
        """Start to record every reset and step of the env, for `get_last_call_id` and `read_if_latest`."""
        self._innermost_probes = install_innermost_probes(self.env)
        self._outermost_probes = [install_probe(self.env, name) for name in ("reset", "step")]

    def enable_terminal_masks(self) -> None:
        """Make the masks of truncated steps available after the automatic reset, which training needs."""
        if self._uses_env_methods:
            enable_terminal_masks(self.env)

    def get_last_call_id(self) -> int:
        """Return a number that changes with every reset or step of the env. It is 0 without probes."""
        return max(map(_get_call_id, self._innermost_probes), default=0)

    def read_if_latest(self, observations: Any) -> np.ndarray | None:
        """Return the current masks if the observations are the env's latest, and None otherwise.

        :param observations: Compared by identity with the result of the env's latest `reset` or `step`
        """
        probe = max(self._outermost_probes, key=_get_call_id, default=None)
        if probe is None or probe.result is None or probe.call_id < self.get_last_call_id():
            return None
        if probe.method_name == "reset":
            return self.read_after_reset(observations) if probe.result is observations else None
        latest_observations, _, dones, infos = probe.result
        if latest_observations is not observations:
            return None
        self._detect_source()
        return self._read_action_masks(observations, dones, infos)

    def read_after_reset(self, observations: Any) -> np.ndarray | None:
        """Return the masks of the first observations of all envs.

        :param observations: The result of `reset`
        """
        self._detect_source()
        n_envs = self.env.num_envs
        return self._read_action_masks(observations, np.ones(n_envs, dtype=bool), [{}] * n_envs)

    def refresh_masks(self, observations: Any, masks: np.ndarray | None) -> np.ndarray | None:
        """Return up-to-date masks. Only those of an `action_masks()` can change without a step.

        :param observations: The env's latest observations
        :param masks: The masks that were read with them
        """
        return masks if self._mask_method is None else self.read_after_reset(observations)

    def read_after_step(self, observations: Any, dones: np.ndarray, infos: Any) -> StepMasks:
        """Return the masks after a step. Call it before any other code can use the env.

        :param observations: The observations that `step` returned
        :param dones: Whether each episode ended
        :param infos: The infos that `step` returned
        """
        action_masks = self._read_action_masks(observations, dones, infos)
        if action_masks is None or not np.count_nonzero(dones):
            return StepMasks(action_masks, action_masks)
        target_masks = action_masks.copy()
        lost_env_indices = []
        for env_index in np.flatnonzero(dones).tolist():
            terminal_mask = self._get_terminal_mask(infos[env_index])
            is_truncated = infos[env_index].get("TimeLimit.truncated")
            # The target does not bootstrap after a termination, so the env need not provide a valid mask there.
            is_available = terminal_mask is not None and (is_truncated or self.source == "observation")
            if is_available:
                target_masks[env_index] = to_mask_batch(terminal_mask, 1, self._layout.size)[0]
            else:
                target_masks[env_index] = False
            if is_truncated and not is_available:
                lost_env_indices.append(env_index)
            elif is_truncated and not self._layout.has_valid_action(target_masks[env_index, None]):
                raise MaskError(
                    f"Env {env_index} was truncated with an action mask that allows no action. "
                    "End such an episode with `terminated=True`, or provide the mask of its last observation."
                )
        return StepMasks(action_masks, target_masks, tuple(lost_env_indices))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_innermost_probes": [], "_outermost_probes": []}  # A copy of the env has no probes.

    def _detect_source(self) -> None:
        """Look for the sources that are available only after a reset."""
        if self.source is None and not _is_sb3_vec_env(self.env):
            # A custom VecEnv may implement `get_attr` and `env_method` as stubs.
            with suppress(AttributeError, NotImplementedError):
                if np.ndim(self.env.env_method(MASK_METHOD)) > 1:
                    self.source = "method"
                    self._mask_method = partial(self.env.env_method, MASK_METHOD)
        if self.source is None and MASK_KEY in self._get_reset_info(0):
            self.source = "info"

    def _read_action_masks(self, observations: Any, dones: np.ndarray, infos: Any) -> np.ndarray | None:
        if self.source is None:
            if MASK_KEY in infos[0]:
                raise MaskError("The env returns `info['action_mask']` in `step`, so it must return it in `reset` too.")
            return None
        if self.source == "info":
            values = self._read_info_masks(dones, infos)
        elif self._mask_method is None:
            values = observations[MASK_KEY]
        else:
            values = self._mask_method()
        masks = to_mask_batch(values, len(dones), self._layout.size)
        if self.source == "observation" and self._mask_method is not None:
            masks &= to_mask_batch(observations[MASK_KEY], len(dones), self._layout.size)
        self._layout.require_valid_action(masks)
        return masks

    def _read_info_masks(self, dones: np.ndarray, infos: Any) -> list[Any]:
        masks = []
        for env_index, done in enumerate(dones):
            info = self._get_reset_info(env_index) if done else infos[env_index]
            if MASK_KEY not in info:
                raise MaskError(
                    f"Env {env_index} returned no `info['action_mask']` in `{'reset' if done else 'step'}`. "
                    "It is required in every reset and step."
                )
            masks.append(info[MASK_KEY])
        return masks

    def _get_terminal_mask(self, info: dict[str, Any]) -> Any:
        if self.source == "observation":
            return info.get("terminal_observation", {}).get(MASK_KEY)
        return info.get(MASK_KEY if self.source == "info" else TERMINAL_MASK_KEY)

    def _get_reset_info(self, env_index: int) -> dict[str, Any]:
        # Each VecEnvWrapper has a separate `reset_infos`, which most wrappers leave empty.
        for vec_env in self._wrapper_stack:
            if MASK_KEY in vec_env.reset_infos[env_index]:
                return vec_env.reset_infos[env_index]
        return {}


def find_evaluation_envs(callback: Any) -> Iterator[VecEnv]:
    """Yield the env of every `EvalCallback` in a tree of callbacks.

    :param callback: The root of the tree
    """
    if isinstance(getattr(callback, "eval_env", None), VecEnv):
        yield callback.eval_env
    for child in [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]:
        if isinstance(child, BaseCallback):
            yield from find_evaluation_envs(child)


def _iterate_wrapper_stack(env: VecEnv) -> Iterator[VecEnv]:
    """Yield a VecEnv's wrappers, outermost first, and then the unwrapped VecEnv."""
    yield env
    if isinstance(env, VecEnvWrapper):
        yield from _iterate_wrapper_stack(env.venv)


def _find_vec_env_method(wrapper_stack: list[VecEnv], wrappers_only: bool) -> Callable[[], Any] | None:
    """Return the outermost `action_masks` method that a VecEnv or a VecEnvWrapper defines itself."""
    for vec_env in wrapper_stack:
        if wrappers_only and not isinstance(vec_env, VecEnvWrapper):
            continue
        # `hasattr` would also find an attribute that a wrapper forwards from its inner env.
        if MASK_METHOD in dir(vec_env) and getattr(vec_env, MASK_METHOD):
            return getattr(vec_env, MASK_METHOD)
    return None


def _is_sb3_vec_env(env: VecEnv) -> bool:
    return isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv)
