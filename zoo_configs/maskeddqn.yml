# The slicing paper's hyperparameters (section IV-A), on the paper's MDP. The agent does not learn with them.
NRSlicePaper-v0: &slicing-paper
  policy: MlpPolicy
  max_episodes: 500
  n_timesteps: 1000000  # only a cap: max_episodes ends the run first
  eval_freq: 5000  # a run is shorter than the zoo's default, and its plots need two evaluations
  buffer_size: 1000000000  # memory is allocated as transitions are stored
  batch_size: 128
  learning_rate: 0.0005
  gamma: 0.99
  loss: mse
  max_grad_norm: null
  tau: 0.001
  target_update_interval: 1  # the paper calls the update both soft and periodic; this is soft, at each step
  train_freq: 1
  learning_starts: 128  # not given in the paper; one batch
  exploration_initial_eps: 1.0
  exploration_decay: 0.99
  exploration_decay_unit: episode  # not given in the paper
  exploration_final_eps: 0.01
  policy_kwargs: dict(net_arch=[64, 64])

# The paper's episode count, tau and epsilon schedule, on runs of windows in random fading cells.
NRSlice-v0:
  <<: *slicing-paper
  policy: sb3_nr.grid_policy.SlicePolicy
  policy_kwargs: dict(net_arch=[32, 32])  # applied to each action
  env_kwargs: {windows: 1000, max_steps: 200}  # with 200 steps each, all cells have equal weight
  n_envs: 50
  eval_freq: 50000
  gamma: 0.0  # each action's reward already includes its whole cost
  batch_size: 256
  gradient_steps: 2
  learning_rate: lin_1e-2
  learning_starts: 2000
  callback: sb3_nr.training.packet_curve.PacketCurve
  # With `--env-kwargs windows:None`, these override the settings above: single error-free windows of `training-cell`.
  without_windows:
    policy: sb3_nr.grid_policy.GridPolicy
    policy_kwargs: dict(net_arch=[16, 16])  # applied to each slot
    # crowding_cost penalizes placements that suit the training cell's six flows but fail in other cells.
    env_kwargs: {packed: true, crowding_cost: 1.0}
    n_envs: 1
    eval_freq: 5000
    gamma: 0.9
    double_q: true  # the maximum over hundreds of actions overestimates Q-values
    batch_size: 128
    train_freq: 4
    gradient_steps: 1
    learning_rate: 0.0005
    learning_starts: 128
    callback: sb3_nr.training.headroom_curve.HeadroomCurve

# The scoring network of the window scheduler `learned`, on random cells. `sb3-nr refine` fine-tunes it.
NRSliceCandidates-v0:
  policy: CandidatePolicy
  n_timesteps: 1500000
  n_envs: 32
  gamma: 0.0  # each reward already includes the action's effect on the whole window
  buffer_size: 1000000
  batch_size: 512
  learning_rate: lin_8e-3
  learning_starts: 10000
  train_freq: 4
  loss: mse
  exploration_fraction: 0.05
  exploration_final_eps: 0.3  # only an action that differs from that of `greedy` has a nonzero reward
  policy_kwargs: dict(net_arch=[16, 16], context_arch=[], baseline="max")

# The delay paper's hyperparameters from recurrentdqn.yml, with a dense layer instead of the LSTM.
NRDelay-v0:
  policy: MlpPolicy
  n_timesteps: 60000
  gamma: 0.99
  buffer_size: 1000000
  exploration_decay: 0.9999
  exploration_decay_unit: step
  exploration_final_eps: 0.01
  learning_rate: lin_5e-3
  batch_size: 320  # 16 sequences of 20 steps
  learning_starts: 1000
  train_freq: 8
  target_update_interval: 4000
  double_q: true
  policy_kwargs: dict(net_arch=[50, 50, 50], input_offset=3.5, input_scale=2.0, activation_fn=nn.SiLU)

# Random cells with SLAs. The high n_envs puts many different cells into each batch.
NRQoS-v0:
  policy: CandidatePolicy
  n_timesteps: 6000000
  eval_freq: 500000
  n_envs: 512
  env_kwargs: {episode_slots: 500}
  gamma: 0.0  # each action's reward already includes its whole cost
  buffer_size: 400000
  batch_size: 1024
  learning_rate: lin_5e-3
  learning_starts: 20000
  train_freq: 1
  loss: mse  # the Huber loss would underweight rare late transport blocks
  exploration_fraction: 0.1
  exploration_final_eps: 0.3  # only the selected candidate gets a gradient
  policy_kwargs: dict(net_arch=[32, 31], context_arch=[64, 32])

# Random cells with time-varying loads.
NRQuota-v0:
  policy: MlpPolicy
  n_timesteps: 64000
  n_envs: 64
  gamma: 0.5
  double_q: true
  buffer_size: 200000
  batch_size: 256
  learning_rate: lin_3e-3
  learning_starts: 3200
  train_freq: 1
  gradient_steps: 8
  target_update_interval: 1280
  loss: mse
  exploration_fraction: 0.5
  exploration_final_eps: 0.1
  policy_kwargs: dict(net_arch=[64, 64])
  by_observation:
    # A step simulates a second, so there are fewer steps, and more updates for each.
    ocudu:
      n_timesteps: 6400
      gamma: 0.2
      learning_starts: 640
      gradient_steps: 64
      loss: huber
      exploration_fraction: 0.8
      exploration_final_eps: 0.3
      policy_kwargs: dict(net_arch=[64, 32, 8])  # the narrow layer makes similar splits share what is learnt
      env_kwargs: {episode_periods: 10}
      below_period_ms:
        500: {n_timesteps: 32000, gradient_steps: 16, env_kwargs: {episode_periods: 50}}

# Random scenarios of three cells, which share the policy.
NRPower-v0:
  policy: MlpPolicy
  vec_env_wrapper: sb3_nr.shared_policy.VecSharedPolicy  # a timestep is one period of one cell
  n_timesteps: 900000
  eval_freq: 75000  # the zoo counts one timestep for an env's three
  n_envs: 64
  gamma: 0.9
  n_steps: 2
  double_q: true
  dueling: true
  buffer_size: 900000
  batch_size: 512
  learning_rate: lin_2e-3
  learning_starts: 10000
  train_freq: 1
  gradient_steps: 4
  target_update_interval: 6000
  exploration_fraction: 0.2
  exploration_final_eps: 0.03
  policy_kwargs: dict(net_arch=[64, 64])

# Any other env. These hyperparameters solve Taxi.
default:
  policy: MlpPolicy
  n_timesteps: 50000
  n_envs: 4
  buffer_size: 100000
  learning_starts: 1000
  learning_rate: 0.002
  batch_size: 128
  gamma: 0.95
  train_freq: 1
  target_update_interval: 400
  double_q: true
  exploration_fraction: 0.5
  exploration_final_eps: 0.05
