# The delay paper's Table I. The paper's network is the policy's default: dense, LSTM, dense, with 50 units each.
NRDelay-v0:
  policy: MlpLstmPolicy
  n_timesteps: 60000  # 200 episodes of 300 steps
  gamma: 0.99
  buffer_size: 1000000
  exploration_initial_eps: 1.0
  exploration_decay: 0.9999
  exploration_decay_unit: step
  sequence_length: 20
  # The paper does not give the next five values.
  exploration_final_eps: 0.01
  learning_rate: lin_5e-3
  batch_size: 16  # sequences
  learning_starts: 1000
  burn_in: 5
  # Deviation: Algorithm 1 updates at every step. One update per 8 steps still samples each transition about 40 times.
  train_freq: 8
  # Deviation: Algorithm 1 has no target network and no double Q-learning.
  # Rare target updates keep the effective horizon short: with an interval of 500, some seeds end above a delay of 0.30.
  target_update_interval: 4000
  double_q: true
  # Deviation: inputs are centred on the mean RB capacity, and scaled. The paper names no activation function.
  policy_kwargs: dict(input_offset=3.5, input_scale=2.0, activation_fn=nn.SiLU)

default:
  policy: MlpLstmPolicy
  n_timesteps: 100000
  n_envs: 4
  buffer_size: 100000
  learning_starts: 1000
  learning_rate: 0.001
  batch_size: 16
  train_freq: 2
  target_update_interval: 500
  double_q: true
  exploration_fraction: 0.3
