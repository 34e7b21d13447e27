"""Creates, configures and validates a MaskedDQN's replay buffer, which may be of a class written for SB3's DQN."""

import warnings
from typing import TYPE_CHECKING, Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.buffers import MaskedReplayBuffer
from sb3_nr.masked_dqn.grafting import derive_masked_class
from sb3_nr.masked_dqn.masks import has_mask_entry
from sb3_nr.masked_dqn.priorities import Priorities

if TYPE_CHECKING:
    from sb3_nr.masked_dqn.masked_dqn import MaskedDQN

# For these values of `replay_buffer_class`, the policy's `buffer_class` is used, which has all of their features.
_REPLACED_CLASSES = (None, ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def create_replay_buffer(model: MaskedDQN, **kwargs: Any) -> Any:
    """Create an empty replay buffer.

    :param model: The model, whose policy must exist
    :param kwargs: Further arguments of the buffer. The model's `replay_buffer_kwargs` take precedence.
    """
    buffer_class: Any = model.replay_buffer_class
    if buffer_class in _REPLACED_CLASSES:
        buffer_class = model.policy.buffer_class
    if issubclass(buffer_class, MaskedReplayBuffer):
        kwargs |= {"n_steps": model.n_steps, "gamma": model.gamma}
    else:
        if model.n_steps > 1:
            warnings.warn(
                f"n_steps={model.n_steps} is ignored, because {buffer_class.__name__} computes the returns.",
                stacklevel=2,
            )
        if _requires_masked_subclass(model):
            buffer_class = derive_masked_class(buffer_class, MaskedReplayBuffer)
    if issubclass(buffer_class, HerReplayBuffer):
        assert model.env is not None, "You must pass an environment when using `HerReplayBuffer`"
        kwargs["env"] = model.env
    kwargs |= {"device": model.device, "n_envs": model.n_envs, "optimize_memory_usage": model.optimize_memory_usage}
    kwargs |= model.replay_buffer_kwargs
    return buffer_class(int(model.buffer_size), model.observation_space, model.action_space, **kwargs)


def _requires_masked_subclass(model: MaskedDQN) -> bool:
    """Return whether `replay_buffer_class` must be combined with `MaskedReplayBuffer` to store the env's masks."""
    buffer_class = model.replay_buffer_class
    if buffer_class is None or issubclass(buffer_class, DictReplayBuffer | NStepReplayBuffer):
        return False
    return model.uses_masks or has_mask_entry(model.observation_space)


def configure_replay_buffer(model: MaskedDQN) -> None:
    """Apply a model's settings for masks and priorities to its replay buffer.

    Masks may be detected only at the first reset. An empty buffer that cannot store them is then replaced.

    :param model: The model
    """
    buffer: Any = model.replay_buffer
    is_user_buffer = type(buffer) is model.replay_buffer_class and not isinstance(buffer, MaskedReplayBuffer)
    if is_user_buffer and _requires_masked_subclass(model) and buffer.size() == 0:
        buffer = create_replay_buffer(model)
        model.replay_buffer = buffer
    if not isinstance(buffer, MaskedReplayBuffer):
        return
    buffer.requires_masks = model.uses_masks
    model.policy.configure_buffer(buffer, model.use_fast_path)
    if not model.prioritized_replay:
        buffer.priorities = None
    elif buffer.priorities is None or buffer.priorities.alpha != model.prioritized_replay_alpha:
        buffer.priorities = Priorities(model.prioritized_replay_alpha)


def validate_replay_buffer(model: MaskedDQN) -> None:
    """Raise `InputError` if a model cannot train with its replay buffer.

    :param model: The model
    """
    buffer: Any = model.replay_buffer
    class_name = type(buffer).__name__
    is_masked_buffer = isinstance(buffer, MaskedReplayBuffer)
    if buffer.n_envs != model.n_envs:
        raise InputError(f"The replay buffer has n_envs={buffer.n_envs}, but the model has n_envs={model.n_envs}.")
    if model.uses_masks and not is_masked_buffer and not has_mask_entry(model.observation_space):
        raise InputError(f"{class_name} stores no masks. Fill it from an env that `sb3_nr.MaskObservation` wraps.")
    if model.prioritized_replay and (not is_masked_buffer or buffer.has_custom_sampling):
        raise InputError(f"prioritized_replay=True cannot be used with {class_name}, which has custom sampling.")


def adopt_loaded_buffer(model: MaskedDQN, previous_buffer: Any) -> None:
    """Prepare the replay buffer that a model has just loaded, or restore the previous one if it is incompatible.

    :param model: The model, whose `replay_buffer` is the loaded buffer
    :param previous_buffer: The buffer that the model had before
    :raises InputError: If the loaded buffer belongs to another policy or env
    """
    loaded_buffer = model.replay_buffer
    if isinstance(previous_buffer, MaskedReplayBuffer) and isinstance(loaded_buffer, MaskedReplayBuffer):
        is_policy_buffer = isinstance(loaded_buffer, model.policy.buffer_class)
        is_compatible = is_policy_buffer and previous_buffer.is_compatible_with(loaded_buffer)
        if is_compatible:
            loaded_buffer.copy_settings_from(previous_buffer)
            loaded_buffer.start_new_episodes()
    else:
        is_compatible = model.policy.buffer_class is MaskedReplayBuffer
    if not is_compatible:
        model.replay_buffer = previous_buffer
        assert loaded_buffer is not None
        raise InputError(
            f"The file contains the replay buffer of another policy or env: a {type(loaded_buffer).__name__} for "
            f"actions {loaded_buffer.action_space}. The model needs a {model.policy.buffer_class.__name__} for actions "
            f"{model.action_space}, with the model's observation shapes."
        )
    configure_replay_buffer(model)
