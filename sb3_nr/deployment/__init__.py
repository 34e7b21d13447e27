"""Loading a saved MaskedDQN or RecurrentDQN, and exporting its policy to ONNX."""
