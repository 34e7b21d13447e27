# The pretrained model, for `--algo recurrentdqn`. docs/models/NRDelay-v0.md has the command.
NRDelay-v0:
  policy: MlpLstmPolicy
  n_timesteps: 6000000
  n_envs: 64
  # A good policy rarely queues bits for more than two steps, so a short horizon adds little bias and far less variance.
  gamma: 0.5
  buffer_size: 500000
  learning_starts: 1000
  learning_rate: lin_5e-3
  exploration_fraction: 0.2
  exploration_final_eps: 0.05
  train_freq: 2
  batch_size: 64
  sequence_length: 4
  burn_in: 0
  target_update_interval: 10000
  double_q: true
  # The skip connection gives the last layers the current capacities directly, not only through the LSTM's gates.
  policy_kwargs: >-
    dict(pre_lstm_arch=[128, 128], lstm_hidden_size=16, lstm_skip=True, net_arch=[128],
    activation_fn=nn.SiLU, input_offset=3.5, input_scale=2.0)
