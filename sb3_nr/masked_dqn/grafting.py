"""Adds masks to a policy class or a replay buffer class that was written for SB3's DQN.

This is the only class that the package creates at run time, and only when a user passes such a class. Two documented
behaviours need it (docs/masked-dqn.md, "In place of DQN"):

- A subclass of `ReplayBuffer` keeps the masks, also where the observation has none. Its `super().add` and
  `super().sample` must therefore reach `MaskedReplayBuffer`, which only a change of its method resolution order does.
- With a subclass of `DQNPolicy`, `model.policy` is an instance of that class, and obeys masks in `predict`, in
  `forward` and after `save` and `load`. A wrapper would have another type and other state dict keys.

Saved files name `_new` in this module: do not move or rename it.
"""

from functools import cache
from typing import Any


@cache
def derive_masked_class(user_class: type, masked_class: type) -> Any:
    """Return `user_class` as if it were derived from `masked_class`, instead of from the SB3 class that both extend.

    :param user_class: A policy class or a replay buffer class
    :param masked_class: `MaskedPolicy` or `MaskedReplayBuffer`
    :return: One of the two classes if it extends the other, or else a new class that extends both
    """
    if issubclass(user_class, masked_class):
        return user_class
    if issubclass(masked_class, user_class):
        return masked_class

    def reduce_instance(instance: Any, protocol: int) -> Any:
        # pickle finds a class by its name, which would resolve to `user_class`.
        return _new, (user_class, masked_class), instance.__getstate__()

    namespace = {"__reduce_ex__": reduce_instance, "__module__": user_class.__module__}
    return type(user_class.__name__, (user_class, masked_class), namespace)


def _new(user_class: type, masked_class: type) -> Any:
    """Create an uninitialized instance of the derived class, for pickle."""
    return object.__new__(derive_masked_class(user_class, masked_class))
