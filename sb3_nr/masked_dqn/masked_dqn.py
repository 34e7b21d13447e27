"""MaskedDQN: SB3's DQN, with an action mask that applies to warm-up, exploration, greedy actions and the TD target."""

import io
import math
import warnings
from collections.abc import Iterable
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import LinearSchedule, get_parameters_by_name, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import (
    ModelMetadata,
    PathOrFile,
    describe_file,
    get_space_label,
    read_metadata,
    resolve_zip_path,
)
from sb3_nr.callbacks import EpisodeBudget, MetricsCallback, ProgressBar, append_callbacks
from sb3_nr.masked_dqn import replay_setup, save_util, validation
from sb3_nr.masked_dqn.batches import convert_samples
from sb3_nr.masked_dqn.buffers import MaskedReplayBuffer
from sb3_nr.masked_dqn.candidates import CandidatePolicy
from sb3_nr.masked_dqn.device import flush_denormals, is_flushing_denormals, limit_threads, select_device
from sb3_nr.masked_dqn.fast_path import update as fast_update
from sb3_nr.masked_dqn.grafting import derive_masked_class
from sb3_nr.masked_dqn.mask_reader import MaskReader, StepMasks, find_evaluation_envs
from sb3_nr.masked_dqn.masks import MaskError, unpack_masks
from sb3_nr.masked_dqn.optimization import clip_and_step
from sb3_nr.masked_dqn.policies import CnnPolicy, MaskedPolicy, RecurrentState
from sb3_nr.masked_dqn.transitions import replace_lost_masks, restore_terminal_observations

_EXPLORATION_SETTINGS = (
    "exploration_initial_eps",
    "exploration_final_eps",
    "exploration_fraction",
    "exploration_decay",
)


class MaskedDQN(DQN):
    """Deep Q-Network (Mnih et al., 2015) with action masks, for Discrete or MultiDiscrete actions.

    The mask is the observation's `action_mask` entry, or else `env.action_masks()`, or else `info["action_mask"]`.
    An env without any of these allows every action. The positional arguments are those of SB3's `DQN`.

    :param policy: "MlpPolicy", "MultiInputPolicy", "CnnPolicy", "CandidatePolicy", or a subclass of `DQNPolicy`
    :param env: The env to learn from, or its id
    :param learning_rate: The learning rate, or a function of the remaining progress (from 1 to 0)
    :param buffer_size: The maximum number of transitions in the replay buffer
    :param learning_starts: The number of random steps before training starts
    :param batch_size: The number of transitions per gradient step
    :param tau: The coefficient of the Polyak update of the target network. 1 is a hard update.
    :param gamma: The discount factor
    :param train_freq: The number of steps between calls of `train`, or a tuple such as `(2, "episode")`
    :param gradient_steps: The number of gradient steps per call of `train`. -1 means one per collected step.
    :param replay_buffer_class: The class of the replay buffer. By default, the policy's `buffer_class`.
    :param replay_buffer_kwargs: The keyword arguments of the replay buffer
    :param optimize_memory_usage: Whether to store each observation once. It works with any observation space.
    :param n_steps: The number of rewards in a return. It works with any observation space.
    :param target_update_interval: The number of steps between updates of the target network
    :param exploration_fraction: The fraction of the run over which epsilon decreases
    :param exploration_initial_eps: The initial probability of a random action
    :param exploration_final_eps: The final probability of a random action
    :param max_grad_norm: The maximum norm of the gradient, or None for no clipping
    :param stats_window_size: The number of episodes over which the logged statistics are averaged
    :param tensorboard_log: The directory of the TensorBoard logs, or None for no logs
    :param policy_kwargs: The keyword arguments of the policy
    :param verbose: 0 for no output, 1 for information, 2 for debug messages
    :param seed: The seed of the random number generators
    :param device: The torch device. "auto" keeps a small network on the CPU.
    :param _init_setup_model: Whether to build the networks in the constructor
    :param loss: "huber" or "mse"
    :param double_q: Whether the online network selects the next action, which the target network then evaluates
    :param dueling: Whether a second stream of layers learns the state value
    :param prioritized_replay: Whether transitions with a large TD error are sampled more often
    :param prioritized_replay_alpha: The prioritization exponent: 0 is uniform, and 1 is proportional to the TD error
    :param prioritized_replay_beta: The initial importance-sampling exponent. It rises to 1 over the run.
    :param max_episodes: Ends each call of `learn` after this many episodes, over all envs. The schedules follow
        whichever of this budget and `total_timesteps` is nearer its end.
    :param exploration_decay: A factor that multiplies epsilon, down to `exploration_final_eps`, instead of the linear
        schedule
    :param exploration_decay_unit: Whether that factor applies per "episode" or per "step" of each env
    :param use_fast_path: Whether to act and train with the compiled code of `fast_path`, instead of plain torch. The
        results differ only by rounding.
    """

    algorithm_name: ClassVar[str] = "MaskedDQN"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MaskedPolicy,
        "MultiInputPolicy": MaskedPolicy,
        "CnnPolicy": CnnPolicy,
        "CandidatePolicy": CandidatePolicy,
    }

    policy: MaskedPolicy

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        loss: str = "huber",
        double_q: bool = False,
        dueling: bool = False,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta: float = 0.4,
        max_episodes: int | None = None,
        exploration_decay: float | None = None,
        exploration_decay_unit: str = "episode",
        use_fast_path: bool = True,
    ) -> None:
        # DQN's constructor rejects MultiDiscrete actions, and SB3 rejects the alias "MlpPolicy" for a Dict observation.
        OffPolicyAlgorithm.__init__(
            self,
            policy=validation.resolve_policy_class(policy, self.policy_aliases, self.algorithm_name),
            env=env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device="cpu" if device == "auto" else device,  # `_setup_model` resolves "auto" by the network's size.
            seed=seed,
            sde_support=False,
            supported_action_spaces=(spaces.Discrete, spaces.MultiDiscrete),
            support_multi_env=True,
        )
        self.target_update_interval = target_update_interval
        self.exploration_fraction = exploration_fraction
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.max_grad_norm = max_grad_norm  # type: ignore[assignment]
        self.loss = loss
        self.double_q = double_q
        self.dueling = dueling
        self.prioritized_replay = prioritized_replay
        self.prioritized_replay_alpha = prioritized_replay_alpha
        self.prioritized_replay_beta = prioritized_replay_beta
        self.max_episodes = max_episodes
        self.exploration_decay = exploration_decay
        self.exploration_decay_unit = exploration_decay_unit
        self.use_fast_path = use_fast_path

        # Saved models contain these attributes: their names must not change.
        self.exploration_rate = 0.0
        self.uses_masks = False  # Whether any training env has had masks
        self.normalization: dict[str, Any] | None = None  # That of the last training's `VecNormalize`, for exports
        self._n_calls = 0
        self._episodes_at_start = 0
        self._last_masks: np.ndarray | None = None  # The masks of `_last_obs`
        self._state: RecurrentState = None  # The recurrent state for `_last_obs`
        self._last_use: int | None = None  # The id of the env call that returned `_last_obs`
        self._next_masks: StepMasks | None = None  # Passes a step's masks to `_store_transition`

        # The zip's metadata holds these. Each is None until an env provides it.
        self.env_id: str | None = None
        self.feature_names: tuple[str, ...] | None = None

        # These are not saved.
        self._requested_device = device
        self._mask_reader: MaskReader | None = None
        self._evaluation_mask_readers: list[MaskReader] = []
        self._previous_state: RecurrentState = None  # The recurrent state before the latest action
        self._has_user_callbacks = False
        self._is_gentle_resume = False
        self._epsilon_ceiling = math.inf
        self._overridden_exploration_settings: list[str] = []  # The names of those that `load` changed

        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        # SB3's method cannot be reused: it creates the replay buffer first, but its class depends on the policy.
        self._validate_hyperparameters()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._convert_train_freq()
        self.exploration_schedule = LinearSchedule(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        )
        self._setup_policy()
        if self.replay_buffer is None:
            self.replay_buffer = self._create_replay_buffer()
        self._setup_masks()
        self._record_env_identity()
        self._inspect_networks()
        if self.n_envs > self.target_update_interval > 1:  # An interval of 1 requests an update after every step.
            warnings.warn(
                "The number of environments used is greater than the target network update interval "
                f"({self.n_envs} > {self.target_update_interval}), so the target network is updated after each "
                "`env.step()`.",
                stacklevel=2,
            )

    def _validate_hyperparameters(self) -> None:
        validation.validate_hyperparameters(self)

    def _setup_policy(self) -> None:
        policy_class = derive_masked_class(self.policy_class, MaskedPolicy)
        policy = policy_class(self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs)
        if self.dueling:
            policy.make_dueling(self.lr_schedule)
        device = select_device(self._requested_device, policy.q_net, self._count_rows_per_batch())
        if device != self.device and self.verbose:
            print(f"Moving to the {device} device")
        self.device = device
        self.policy = policy.to(device)
        self._create_aliases()
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])

    def _count_rows_per_batch(self) -> int:
        """Return the number of observations in one forward pass of a gradient step."""
        return self.batch_size

    def _create_replay_buffer(self) -> ReplayBuffer:
        return replay_setup.create_replay_buffer(self)

    def _setup_masks(self) -> None:
        """Detect the env's masks, and configure the policy and the replay buffer for them."""
        if self.env is not None and (self._mask_reader is None or self._mask_reader.env is not self.env):
            self._mask_reader = MaskReader(self.env)
        if self._mask_reader is not None:
            self.uses_masks |= self._mask_reader.source is not None
            if self.uses_masks:
                self._mask_reader.install_probes()
        self.policy.requires_mask |= self.uses_masks
        replay_setup.configure_replay_buffer(self)

    def _record_env_identity(self) -> None:
        """Take the id and the feature names from the env, unless the model has them already."""
        if self.env is None:
            return
        env_id, feature_names = get_space_label(self.env.observation_space)
        self.env_id = self.env_id or env_id or save_util.get_registered_env_id(self.env)
        self.feature_names = self.feature_names or feature_names

    def _inspect_networks(self) -> None:
        """Cache what each step needs. Each `learn` repeats this, because the user may have replaced layers."""
        self.policy.set_fast_path(self.use_fast_path)
        self.policy.inspect_network()
        self._online_parameters: list[th.Tensor] = list(self.q_net.parameters())
        self._target_parameters: list[th.Tensor] = list(self.q_net_target.parameters())

    # Training

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample batches from the replay buffer, and take one gradient step on each.

        :param gradient_steps: The number of batches
        :param batch_size: The number of transitions in each batch
        """
        if gradient_steps < 1 or not self._is_replay_ready():
            return
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        layout = self.policy.layout
        loss_function = functional.smooth_l1_loss if self.loss == "huber" else functional.mse_loss

        losses = []
        with flush_denormals():
            for _ in range(gradient_steps):
                # Sample
                batch = self._sample_batch(batch_size)
                if self.use_fast_path:  # Replaces the rest of this loop: edits below need use_fast_path=False.
                    losses.append(self._run_fast_update(batch))
                    continue
                batch = batch.to_tensors(self.device)

                # Target: the return, plus the discounted value of the best allowed next action
                with th.no_grad():
                    next_q_values = self._compute_next_q_values(self.q_net_target, batch)
                    if self.double_q:
                        next_actions = self._select_next_actions(self._compute_next_q_values(self.q_net, batch), batch)
                    else:
                        next_actions = self._select_next_actions(next_q_values, batch)
                    next_values = layout.gather_q_values(next_q_values, next_actions)
                    returns = next_values.new_tensor(batch.returns)
                    discounts = next_values.new_tensor(batch.discounts)
                    # The value after a terminal transition may be infinite, and 0 * inf is NaN.
                    target_q_values = returns + th.where(discounts > 0, discounts * next_values, 0)

                # Prediction
                current_q_values = layout.gather_q_values(self._compute_q_values(self.q_net, batch), batch.actions)

                # Loss
                transition_losses = loss_function(current_q_values, target_q_values, reduction="none")
                if batch.weights is not None:  # Prioritized replay
                    transition_losses = transition_losses * transition_losses.new_tensor(batch.weights)
                    self._update_priorities(batch, (current_q_values - target_q_values).numpy(force=True))
                loss = transition_losses.mean()
                losses.append(loss.item())

                # Step
                self.policy.optimizer.zero_grad()
                loss.backward()
                clip_and_step(self.policy.optimizer, self._online_parameters, self.max_grad_norm)

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", sum(losses) / gradient_steps)

    def _is_replay_ready(self) -> bool:
        buffer = self.replay_buffer
        assert buffer is not None
        if self._is_gentle_resume and not buffer.full and buffer.size() * buffer.n_envs < self.learning_starts:
            return False
        return buffer.size() > 0

    def _sample_batch(self, batch_size: int) -> Any:
        buffer: Any = self.replay_buffer
        if not isinstance(buffer, MaskedReplayBuffer) or buffer.has_custom_sampling:  # For example, HER
            samples = buffer.sample(batch_size, env=self._vec_normalize_env)
            batch = convert_samples(samples, self.policy.layout, self.gamma)
            if batch.next_masks is None and self.uses_masks:
                raise MaskError(f"{type(buffer).__name__} samples no masks. Wrap the env in `sb3_nr.MaskObservation`.")
            return batch
        beta = 1 - (1 - self.prioritized_replay_beta) * max(self._current_progress_remaining, 0)
        buffer.gamma = self.replay_buffer_kwargs.get("gamma", self.gamma)  # A callback may have changed `gamma`.
        batch = buffer.sample_batch(batch_size, self._vec_normalize_env, beta)
        if buffer.may_be_edited and batch.next_masks is not None:
            buffer.validate_next_masks(unpack_masks(batch.next_masks, buffer.n_actions), batch.discounts == 0)
        return batch

    def _compute_q_values(self, network: Any, batch: Any) -> th.Tensor:
        """Return the Q-values of all actions, for the batch's observations."""
        return self.policy.adapt_network(network)(batch.observations)

    def _compute_next_q_values(self, network: Any, batch: Any) -> th.Tensor:
        """Return the Q-values of all actions, for the batch's next observations."""
        return self.policy.adapt_network(network)(batch.next_observations)

    def _select_next_actions(self, next_q_values: th.Tensor, batch: Any) -> th.Tensor:
        """Return the argmax of `next_q_values` over the actions that the batch's next masks allow."""
        greedy = self.policy.layout.select_greedy_actions(next_q_values.cpu().numpy(), batch.next_masks)
        return th.as_tensor(greedy.actions, device=self.device)

    def _update_priorities(self, batch: Any, td_errors: np.ndarray) -> None:
        self.replay_buffer.priorities.update(batch.indices, td_errors)  # type: ignore[union-attr]

    def _run_fast_update(self, batch: Any) -> float:
        """Take one gradient step with the compiled code, and return the loss."""
        values = self._evaluate_fast(batch)
        loss, td_errors = fast_update.apply_gradient_step(
            batch, values, self.loss, self.policy.optimizer, self._online_parameters, self.max_grad_norm
        )
        if batch.weights is not None:
            self._update_priorities(batch, td_errors)
        return loss

    def _evaluate_fast(self, batch: Any) -> fast_update.BatchValues:
        online_network = self.policy.adapt_network(self.q_net)
        target_network = self.policy.adapt_network(self.q_net_target)
        if self.device.type != "cpu":  # Each array is transferred only once.
            batch = batch.to_tensors(self.device)
        return fast_update.evaluate_batch(online_network, target_network, batch, self.double_q)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        gentle_resume: bool = False,
    ) -> Self:
        """Collect transitions and train on them, as SB3's `learn` does.

        :param total_timesteps: The number of env steps, over all envs
        :param callback: The callbacks to call after every step
        :param log_interval: The number of episodes between log entries
        :param tb_log_name: The name of the run in TensorBoard. By default, the name of the algorithm.
        :param reset_num_timesteps: Whether to restart the step count and the schedules
        :param progress_bar: Whether to show a progress bar
        :param gentle_resume: With `reset_num_timesteps=False`, epsilon does not rise again unless `load` received new
            exploration settings, and training waits until the replay buffer holds `learning_starts` transitions
        :return: The trained model
        :raises RuntimeError: If a mask is missing, has the wrong size, or allows no action
        """
        run_name = tb_log_name or self.algorithm_name
        self._is_gentle_resume = gentle_resume
        was_flushing_denormals = is_flushing_denormals()
        try:
            # `enable_grad` restores the gradient mode if Ctrl-C arrives just after `set_grad_enabled(False)`.
            with th.enable_grad(), limit_threads(self.q_net, self._count_rows_per_batch()):
                return super().learn(
                    total_timesteps, callback, log_interval, run_name, reset_num_timesteps, progress_bar
                )
        except BaseException as error:
            th.set_flush_denormal(was_flushing_denormals)  # Ctrl-C can arrive inside `flush_denormals` itself.
            self._last_obs = None  # A step may be incomplete, so the next call must reset the env.
            if isinstance(error, MaskError):
                # The zoo's hyperparameter search would prune the trial on a ValueError, and continue.
                raise RuntimeError(str(error)) from error
            raise

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None, "You must set the environment before calling `learn`."
        self._setup_masks()
        assert self._mask_reader is not None
        validation.validate_normalization(self._vec_normalize_env, self.policy)
        self.normalization = None  # `save` reads it from the current env.
        self._mask_reader.enable_terminal_masks()
        if self._is_last_obs_stale():
            self._last_obs = None
        resets_env = reset_num_timesteps or self._last_obs is None
        self._has_user_callbacks = callback is not None

        total_timesteps, callback = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if resets_env:
            self._handle_env_reset()
        else:
            self._last_masks = self._mask_reader.refresh_masks(self._last_obs, self._last_masks)
        self._setup_evaluation_masks(callback)
        replay_setup.validate_replay_buffer(self)
        self._setup_exploration()
        self._episodes_at_start = self._episode_num
        self._inspect_networks()
        return total_timesteps, callback

    def _setup_evaluation_masks(self, callback: BaseCallback) -> None:
        """Let `predict` find the masks of each `EvalCallback`'s env."""
        self._evaluation_mask_readers = []
        if not self.uses_masks:
            return
        for env in find_evaluation_envs(callback):
            validation.validate_evaluation_env(env, self._vec_normalize_env)
            reader = MaskReader(env)
            reader.install_probes()
            self._evaluation_mask_readers.append(reader)

    def _setup_exploration(self) -> None:
        overridden_settings = self._overridden_exploration_settings
        self._overridden_exploration_settings = []
        restarts_decay = self.exploration_decay is not None and "exploration_initial_eps" in overridden_settings
        if self.num_timesteps == 0 or restarts_decay:
            self.exploration_rate = self.exploration_initial_eps
        if self._is_gentle_resume and self.num_timesteps > 0 and not overridden_settings:
            self._epsilon_ceiling = self.exploration_rate
        else:
            self._epsilon_ceiling = math.inf

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        builtin_callbacks: list[BaseCallback] = [MetricsCallback()]
        if self.max_episodes is not None:
            builtin_callbacks.append(EpisodeBudget(self.max_episodes))
        if progress_bar:
            builtin_callbacks.append(ProgressBar())
        return super()._init_callback(append_callbacks(callback, *builtin_callbacks))

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(num_timesteps, total_timesteps)
        if self.max_episodes is not None:
            episode_fraction_remaining = 1 - self._episode_num / (self._episodes_at_start + self.max_episodes)
            self._current_progress_remaining = min(self._current_progress_remaining, episode_fraction_remaining)

    def _on_step(self) -> None:
        """Update the target network and epsilon after each step of the VecEnv."""
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            with th.set_grad_enabled(False):
                for target, source in zip(self._target_parameters, self._online_parameters, strict=True):
                    target.lerp_(source, self.tau)
                for target, source in zip(self.batch_norm_stats_target, self.batch_norm_stats, strict=True):
                    target.copy_(source)

        if self.exploration_decay is None:
            scheduled_rate = self.exploration_schedule(self._current_progress_remaining)
            self.exploration_rate = min(scheduled_rate, self._epsilon_ceiling)
        else:
            if self.exploration_decay_unit == "step":
                decay_count = self.n_envs
            else:
                decay_count = int(np.count_nonzero(self._last_episode_starts))  # type: ignore[arg-type]
            decayed_rate = self.exploration_rate * self.exploration_decay**decay_count
            self.exploration_rate = max(decayed_rate, self.exploration_final_eps)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    # Acting

    def predict(
        self,
        observation: Any,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Select an allowed action for one observation or for a batch.

        :param observation: One observation or a batch, with or without the mask entry of `MaskObservation`
        :param state: The recurrent state that the previous call returned
        :param episode_start: Whether each observation starts an episode, which clears its recurrent state
        :param deterministic: Whether the action is greedy, instead of epsilon-greedy
        :param action_masks: Overrides the observation's mask. It is not needed for the latest observation of the
            model's VecEnv, or of an `EvalCallback`'s.
        :return: The actions, and the next recurrent state
        :raises ValueError: If the model was trained with masks and receives none, or if a mask allows no action
        """
        if action_masks is None and self.uses_masks:
            action_masks = self._find_masks(observation)
        epsilon = 0.0 if deterministic else self.exploration_rate
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks, epsilon)

    def _find_masks(self, observation: Any) -> np.ndarray | None:
        """Return the masks of an observation if it is the latest of a known env, and None otherwise."""
        for reader in (self._mask_reader, *self._evaluation_mask_readers):
            masks = None if reader is None else reader.read_if_latest(observation)
            if masks is not None:
                return masks
        return self._last_masks if observation is self._last_obs else None

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step the env, and store the transitions.

        The local variables have SB3's names, because callbacks read them. Unlike SB3's method, this one also stores the
        step on which a callback stops training. Otherwise, the next `learn` would act on an outdated mask.

        :param env: The training env
        :param callback: Called after every step, and at the start and the end of the rollout
        :param train_freq: The number of steps or episodes to collect
        :param replay_buffer: The buffer that stores the transitions
        :param action_noise: Unused
        :param learning_starts: The number of random steps at the start of the run
        :param log_interval: The number of episodes between log entries
        :return: The step count, the episode count, and whether training continues
        """
        assert self._mask_reader is not None
        assert train_freq.frequency > 0, "Should at least collect one step or episode."
        assert env.num_envs == 1 or train_freq.unit == TrainFrequencyUnit.STEP, "Episodic training needs a single env."
        self.policy.set_training_mode(False)
        num_collected_steps = 0
        num_collected_episodes = 0
        continue_training = True
        callback.on_rollout_start()

        while continue_training and should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if self._is_last_obs_stale():
                self._reset_env(env)
            elif self._has_user_callbacks:  # A callback, such as a curriculum, may have changed the allowed actions.
                self._last_masks = self._mask_reader.refresh_masks(self._last_obs, self._last_masks)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            # Read the masks before a callback can use the env.
            step_masks = self._mask_reader.read_after_step(new_obs, dones, infos)
            env_call_id = self._mask_reader.get_last_call_id()
            self.num_timesteps += env.num_envs
            num_collected_steps += 1

            callback.update_locals(locals())
            continue_training = self._run_step_callbacks(callback)

            self._update_info_buffer(infos, dones)
            self._next_masks = step_masks
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._last_masks = step_masks.action_masks
            self._last_episode_starts = dones
            self._last_use = env_call_id
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()

            for _ in range(np.count_nonzero(dones)):
                num_collected_episodes += 1
                self._episode_num += 1
                if continue_training and log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()

        if continue_training:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _run_step_callbacks(self, callback: BaseCallback) -> bool:
        """Call `on_step`, and return whether training continues."""
        vec_normalize = self._vec_normalize_env
        if vec_normalize is None:
            return bool(callback.on_step())
        # SB3 stores these unnormalized values, which an evaluation on the training env would overwrite.
        original_obs = vec_normalize.old_obs
        original_reward = vec_normalize.old_reward
        continue_training = bool(callback.on_step())
        vec_normalize.old_obs = original_obs
        vec_normalize.old_reward = original_reward
        return continue_training

    def _is_last_obs_stale(self) -> bool:
        """Return whether other code, such as an evaluation, has used the env since it returned `_last_obs`."""
        assert self._mask_reader is not None
        return self.uses_masks and self._last_use != self._mask_reader.get_last_call_id()

    def _reset_env(self, env: VecEnv) -> None:
        self._last_obs = env.reset()  # type: ignore[assignment]
        self._last_episode_starts = np.ones(env.num_envs, dtype=bool)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()
        self._handle_env_reset()

    def _handle_env_reset(self) -> None:
        assert self._mask_reader is not None
        self._last_masks = self._mask_reader.read_after_reset(self._last_obs)
        self._state = None
        if self.uses_masks and self._last_masks is None:
            raise MaskError("This model was trained with action masks, but the env provides none.")
        self._setup_masks()  # Some sources of masks are detected only after a reset.
        self._last_use = self._mask_reader.get_last_call_id()
        if isinstance(self.replay_buffer, MaskedReplayBuffer):
            self.replay_buffer.start_new_episodes()

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        layout = self.policy.layout
        masks = self._last_masks
        episode_starts = self._last_episode_starts
        is_warmup = self.num_timesteps < learning_starts
        self._previous_state = self._state
        if is_warmup or type(self).predict is MaskedDQN.predict:
            epsilon = 1.0 if is_warmup else self.exploration_rate
            actions, self._state = self.policy.select_actions(
                self._last_obs, masks, self._state, episode_starts, epsilon
            )
        else:  # A subclass overrides `predict` to explore in another way.
            env_actions, self._state = self.predict(self._last_obs, self._state, episode_starts, deterministic=False)
            actions = layout.from_env(env_actions)
            if masks is not None and not np.take_along_axis(masks, layout.get_mask_indices(actions), axis=1).all():
                raise MaskError(
                    f"{type(self).__name__}.predict returned the actions {env_actions}, but the mask forbids one."
                )
        env_actions = layout.to_env(actions)
        return env_actions, env_actions

    def _store_transition(
        self, replay_buffer: ReplayBuffer, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        step_masks = self._next_masks
        self._next_masks = None
        if step_masks is not None and isinstance(replay_buffer, MaskedReplayBuffer):
            if step_masks.lost_env_indices:
                infos = replace_lost_masks(step_masks, self._last_obs, self._last_masks, infos)
            replay_buffer.stage_columns(step_masks.target_masks, **self._get_extra_columns())
        if self._vec_normalize_env is None:  # SB3's method loops over all envs, and makes a deep copy.
            next_obs = restore_terminal_observations(new_obs, dones, infos)
            replay_buffer.add(self._last_obs, next_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_obs = new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        """Return the values of a subclass's further replay columns, for the transition that is being stored."""
        return {}

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        # With hundreds of envs, skipping the empty infos saves most of SB3's loop.
        env_indices = list(compress(range(len(infos)), infos))
        if dones is not None:
            dones = dones.take(env_indices)
        super()._update_info_buffer([infos[env_index] for env_index in env_indices], dones)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the training env. Its size may differ if the policy supports that, as `CandidatePolicy` does.

        :param env: The new env
        :param force_reset: Whether the next `learn` resets the env
        :raises ValueError: If the env's spaces do not fit the model
        """
        env = self._wrap_env(env, self.verbose)
        is_resized = validation.requires_resize(env, type(self.policy), self.observation_space, self.action_space)
        if is_resized and env.num_envs == self.n_envs:  # SB3 rejects another number of envs.
            if not isinstance(self.replay_buffer, MaskedReplayBuffer):
                raise InputError(
                    f"{type(self.replay_buffer).__name__} cannot be resized for `env`. Use `load(path, env)` instead."
                )
            self.observation_space = env.observation_space
            self.action_space = env.action_space
            self.policy.set_spaces(env.observation_space, env.action_space)
            self.replay_buffer.resize(env.observation_space, env.action_space)
        super().set_env(env, force_reset or is_resized)
        self._setup_masks()
        self._record_env_identity()

    # Saving and loading

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model as an SB3 zip. An interrupted call leaves an existing file unchanged.

        :param path: The path of the zip, or an open file
        :param exclude: The names of further attributes to omit
        :param include: The names of attributes to save although they are omitted by default
        """
        if self._vec_normalize_env is not None:
            self.normalization = save_util.get_normalization(self._vec_normalize_env)
        sb3_zip = io.BytesIO()
        super().save(sb3_zip, exclude, include)
        metadata = ModelMetadata(algorithm=self.algorithm_name, env_id=self.env_id, feature_names=self.feature_names)
        save_util.write_model_zip(path, sb3_zip, metadata, self.policy.get_extra_zip_members())

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model. MaskedDQN also loads SB3's DQN. Loading can run code from the file, so it must be trusted.

        :param path: The path of the zip, or an open file
        :param env: The env to continue training on, or None for prediction only
        :param device: The torch device. "auto" keeps a small network on the CPU.
        :param custom_objects: Replacements for saved attributes, which are then not deserialized
        :param print_system_info: Whether to print the system information of the file and of this machine
        :param force_reset: Whether the next `learn` resets the env
        :param kwargs: New values of hyperparameters
        :raises ValueError: If the file is damaged or of another algorithm, or if `env` does not fit the model
        """
        path = resolve_zip_path(path)
        file_name = describe_file(path)
        metadata = read_metadata(path)
        algorithm = metadata.algorithm
        if algorithm != cls.algorithm_name:
            raise InputError(f"{file_name} contains a {algorithm} model: load it with {algorithm}.load.")
        attributes = save_util.read_serialized_attributes(path)
        custom_objects = dict(custom_objects or {})
        custom_objects |= save_util.replace_foreign_bytecode(path, attributes, custom_objects.keys() | kwargs.keys())
        try:
            if env is not None:
                env = cls._wrap_env(env)
                resized_spaces = save_util.get_resized_spaces(env, attributes, custom_objects)
                if resized_spaces:
                    custom_objects |= resized_spaces
                    force_reset = True
            # The weights are loaded to the CPU, because `_setup_model` selects the device by the network's size.
            kwargs.update(_requested_device=device, env_id=metadata.env_id, feature_names=metadata.feature_names)
            model = super().load(path, env, "cpu", custom_objects, print_system_info, force_reset, **kwargs)
        except ImportError as error:
            raise InputError(f"{file_name} needs a module that is not installed: {error}.") from error
        model._overridden_exploration_settings = [
            name for name in _EXPLORATION_SETTINGS if name in attributes and getattr(model, name) != attributes[name]
        ]
        return model

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer as a pickle. An interrupted call leaves an existing file unchanged.

        :param path: The path of the pickle, or an open file
        """
        with save_util.open_for_atomic_write(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Load a replay buffer. Loading can run code from the file, so it must be trusted.

        :param path: The path of the pickle, or an open file
        :param truncate_last_traj: For `HerReplayBuffer`, whether to treat the last stored episode as finished
        :raises ValueError: If the buffer belongs to another policy or env
        """
        previous_buffer = self.replay_buffer
        super().load_replay_buffer(path, truncate_last_traj)
        replay_setup.adopt_loaded_buffer(self, previous_buffer)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            *save_util.REBUILT_ATTRIBUTES,
            "_online_parameters",
            "_target_parameters",
            "env_id",
            "feature_names",
            "_requested_device",
            "_mask_reader",
            "_evaluation_mask_readers",
            "_previous_state",
            "_has_user_callbacks",
            "_is_gentle_resume",
            "_epsilon_ceiling",
            "_overridden_exploration_settings",
        ]
