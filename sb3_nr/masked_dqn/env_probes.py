"""Probes that record the calls of an env's `reset` and `step`, whichever code makes them.

A probe shadows a method with an instance attribute. It is installed only on envs of a model that uses masks, and a
copy or a pickle of the env has none. Three documented behaviours (docs/masked-dqn.md, "Where the mask comes from")
cannot be had with a wrapper, because each involves calls that would not pass through it:

- Training continues from a reset after other code has used the training env. That code, such as an evaluation, may
  hold the same env in different wrappers.
- `predict` finds the mask of the latest observation of the training env or of an `EvalCallback`'s env. The user calls
  these envs directly.
- The target of a truncated episode uses the final `action_masks()`. A VecEnv resets its envs inside `step_wait`, and
  the envs of a `SubprocVecEnv` cannot be wrapped once its workers run.
"""

import inspect
import itertools
import time
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_nr.masked_dqn.wrappers import MASK_METHOD

TERMINAL_MASK_KEY = "terminal_action_mask"
# Call ids start at the current time, so that the id in a saved model matches no call in a later process.
_CALL_IDS = itertools.count(time.time_ns())


class MethodProbe:
    """Wraps a method of one env, and records the id and the result of its latest call.

    :param env: The env or VecEnv
    :param method_name: The name of the method
    """

    def __init__(self, env: Any, method_name: str) -> None:
        self.env = env
        self.method_name = method_name
        self.__wrapped__ = getattr(env, method_name)
        self.call_id = next(_CALL_IDS)
        self.result: Any = None
        self.adds_terminal_mask = False  # For `step` only

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.call_id = next(_CALL_IDS)  # An interrupted call counts too.
        result = self.__wrapped__(*args, **kwargs)
        if self.adds_terminal_mask:
            observation, reward, terminated, truncated, info = result
            if truncated and not terminated:
                mask = np.array(self.env.get_wrapper_attr(MASK_METHOD)())
                result = (observation, reward, terminated, truncated, {**info, TERMINAL_MASK_KEY: mask})
        self.call_id = next(_CALL_IDS)  # An outer call gets a higher id than the inner calls that it made.
        self.result = result
        return result

    def __reduce__(self) -> Any:
        # A copy or a pickle of the env gets the original method.
        return getattr, (self.env, self.method_name)


def install_probe(env: Any, method_name: str) -> MethodProbe:
    """Install a probe on a method unless it has one, and return the probe.

    :param env: The env or VecEnv
    :param method_name: The name of the method
    """
    probe = vars(env).get(method_name)
    if not isinstance(probe, MethodProbe) or probe.env is not env:  # A shallow copy has the original env's probe.
        probe = MethodProbe(env, method_name)
        vars(env)[method_name] = probe
    return probe


def install_innermost_probes(vec_env: VecEnv) -> list[MethodProbe]:
    """Install and return the probes that every reset and step of a VecEnv's envs passes through.

    :param vec_env: The VecEnv, with any wrappers
    """
    base_env = vec_env.unwrapped
    if isinstance(base_env, DummyVecEnv):
        return [install_probe(env.unwrapped, name) for env in base_env.envs for name in ("reset", "step")]
    return [install_probe(base_env, name) for name in ("reset", "step_wait")]


def enable_terminal_masks(vec_env: VecEnv) -> None:
    """Make each env put its `action_masks()` into the `info` of a truncated step, before the VecEnv resets it.

    :param vec_env: A `DummyVecEnv` or a `SubprocVecEnv`, with any wrappers
    """
    base_env = vec_env.unwrapped
    if isinstance(base_env, DummyVecEnv):
        for env in base_env.envs:
            install_probe(env, "step").adds_terminal_mask = True
    elif isinstance(base_env, SubprocVecEnv):
        base_env.set_attr(_WorkerProbeInstaller.ATTRIBUTE_NAME, _WorkerProbeInstaller())
        base_env.env_method(_WorkerProbeInstaller.ATTRIBUTE_NAME)


class _WorkerProbeInstaller:
    """Installs the `step` probe inside a worker of a `SubprocVecEnv`.

    A worker can set and call an attribute of its env, but passes no reference to the env. The installer therefore
    finds the env among the local variables of the worker function, which is its direct caller.
    """

    ATTRIBUTE_NAME = "install_terminal_mask_probe"

    def __call__(self) -> None:
        frame = inspect.currentframe()
        assert frame is not None and frame.f_back is not None
        for env in frame.f_back.f_locals.values():
            if isinstance(env, gym.Env) and vars(env).get(self.ATTRIBUTE_NAME) is self:
                delattr(env, self.ATTRIBUTE_NAME)
                install_probe(env, "step").adds_terminal_mask = True
