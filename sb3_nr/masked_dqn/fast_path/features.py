"""Computes a Q-network's features in NumPy where its extractor only concatenates vectors."""

from typing import Any

import numpy as np
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_nr.masked_dqn.batches import to_tensors
from sb3_nr.masked_dqn.fast_path.hooks import is_unmodified
from sb3_nr.masked_dqn.networks import MaskedQNetwork


def compute_features(network: MaskedQNetwork, obs: Any) -> Any:
    """Return the result of `network.compute_features`: as an array, or as a tensor if it needs gradients.

    :param network: A Q-network on the CPU, of a class that does not override that method
    :param obs: A batch of observations, as arrays or tensors
    """
    keys = network.vector_keys
    if keys is None or not is_unmodified(network.features_extractor, FlattenExtractor, CombinedExtractor):
        tensor = network.compute_features(to_tensors(obs, network.device))
        return tensor if tensor.requires_grad else tensor.numpy()
    vectors = [obs[key] for key in keys] if isinstance(obs, dict) else [obs]
    features = np.asarray(vectors[0] if len(vectors) == 1 else np.concatenate(vectors, axis=1), np.float32)
    if network.rescales:
        return (features - network.offset.numpy()) / network.scale.numpy()
    return features
