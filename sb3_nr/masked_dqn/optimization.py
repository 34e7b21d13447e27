"""The default optimizer, and the optimizer step with gradient clipping."""

from typing import Any

import torch as th
from torch import nn


class FusedAdam(th.optim.Adam):
    """torch's Adam, with `fused=True` by default. Files written by `policy.save` name this class: do not move it.

    :param params: The parameters to optimize
    :param kwargs: The other arguments of `th.optim.Adam`
    """

    def __init__(self, params: Any, **kwargs: Any) -> None:
        kwargs.setdefault("fused", not kwargs.get("foreach"))
        super().__init__(params, **kwargs)


def clip_and_step(optimizer: th.optim.Optimizer, parameters: list[th.Tensor], max_grad_norm: float | None) -> None:
    """Clip the gradients, and step the optimizer.

    :param optimizer: The optimizer to step
    :param parameters: The parameters whose gradients are clipped
    :param max_grad_norm: The maximum norm of the gradient, or None for no clipping
    """
    if max_grad_norm is not None:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    optimizer.step()
