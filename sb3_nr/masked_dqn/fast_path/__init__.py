"""The compiled implementation of the DQN update and of action selection, which `use_fast_path` switches on and off.

`MaskedDQN.train` defines the algorithm in plain torch. This package computes the same values faster:

- `update` computes the TD error and the loss gradient.
- `q_values` selects the fastest valid way to evaluate a Q-network.
- `perceptron` and `lstm` run the forward and backward passes of layers without autograd, on their `layer_views`.
- `dense`, `last_layer` and `vector_kernels` evaluate the output layer only for the actions that are needed.
- `candidate_values` combines perceptrons to the Q-values of `CandidatePolicy`.
- `features` concatenates vector observations.
- `products` and `activations` hold the arithmetic of those layers.
- `adam` clips the gradients and applies Adam in one kernel.
- `hooks` detects torch hooks. Each shortcut falls back to torch where it would bypass one.
"""
