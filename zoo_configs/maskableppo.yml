# sb3-contrib's MaskablePPO, as a baseline. The hyperparameters are common defaults, not tuned per env.
# MlpPolicy becomes MultiInputPolicy where the observation is a Dict.
default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 8
  n_steps: 256
  batch_size: 256
  n_epochs: 10
  learning_rate: 0.0003
  gamma: 0.99
  ent_coef: 0.01

# The observations are unscaled and the rewards are far from 0, so both are normalized.
NRDelay-v0:
  <<: *default
  normalize: true

NRQoS-v0:
  <<: *default
  n_timesteps: 400000
  eval_freq: 100000  # an episode has thousands of steps
  env_kwargs: {episode_slots: 300}
  n_envs: 128
  n_steps: 64
  batch_size: 1024
  n_epochs: 2
  gamma: 0.0  # each action's reward already includes its whole cost
  learning_rate: lin_1e-3
  ent_coef: 0.003

NRQuota-v0:
  <<: *default
  n_timesteps: 50000
  n_envs: 64
  n_steps: 16
  gamma: 0.5
  learning_rate: lin_3e-3
  ent_coef: 0.003
  by_observation:
    ocudu:
      n_timesteps: 20000
      n_steps: 8
      gamma: 0.2
      env_kwargs: {episode_periods: 10}
      below_period_ms:
        500: {n_timesteps: 100000, env_kwargs: {episode_periods: 50}}

# Random scenarios of three cells, which share the policy.
NRPower-v0:
  <<: *default
  vec_env_wrapper: sb3_nr.shared_policy.VecSharedPolicy  # a timestep is one period of one cell
  n_timesteps: 600000
  eval_freq: 50000  # the zoo counts one timestep for an env's three
  n_envs: 64
  n_steps: 32
  batch_size: 1024
  n_epochs: 5
  gamma: 0.92
  gae_lambda: 0.7
  learning_rate: lin_3e-3
  ent_coef: 0.003
