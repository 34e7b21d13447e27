# NRDelay-v0.yml without the LSTM, for `--algo maskeddqn`: the comparison in docs/models/NRDelay-v0.md.
NRDelay-v0:
  policy: MlpPolicy
  n_timesteps: 6000000
  n_envs: 64
  gamma: 0.5
  buffer_size: 500000
  learning_starts: 1000
  learning_rate: lin_5e-3
  exploration_fraction: 0.2
  exploration_final_eps: 0.05
  train_freq: 2
  batch_size: 256  # 64 sequences of 4 steps
  target_update_interval: 10000
  double_q: true
  policy_kwargs: dict(net_arch=[128, 128, 128], activation_fn=nn.SiLU, input_offset=3.5, input_scale=2.0)
