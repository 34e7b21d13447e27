"""Proportional prioritized experience replay (Schaul et al., 2016), on a sum tree."""

import numpy as np

from sb3_nr._jit.decorators import kernel

# Added to each absolute TD error, so that no transition has a probability of 0. It is epsilon in the paper.
PRIORITY_EPSILON = 1e-6
_ROOT_NODE = 1


class Priorities:
    """Sample transitions with a probability proportional to `abs(td_error) ** alpha`.

    Node n of the sum tree is the sum of nodes 2n and 2n + 1. The second half of the array holds the leaves, one for
    each transition.

    Saved replay buffers pickle this class: its module, name and attribute names must not change.

    :param alpha: The prioritization exponent. 0 gives uniform sampling.
    """

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self._tree = np.zeros(2)
        self._known = 0  # the number of transitions that have a priority
        self._highest = 1.0  # the maximum priority so far

    def add_transitions(self, start_index: int, end_index: int) -> None:
        """Assign the maximum priority to new transitions, and to any earlier ones that have no priority.

        :param start_index: The index of the first new transition.
        :param end_index: One past the index of the last new transition.
        """
        indices = np.arange(min(start_index, self._known), end_index)
        leaf_count = len(self._tree) // 2
        if end_index > leaf_count:
            leaves = self._tree[leaf_count:]
            self._tree = np.zeros(2 << end_index.bit_length())
            _set_leaves(self._tree, np.arange(leaf_count), leaves)
        self._known = max(self._known, end_index)
        _set_leaves(self._tree, indices, np.full(len(indices), self._highest))

    def update(self, indices: np.ndarray, td_errors: np.ndarray) -> None:
        """Set the priorities of transitions after a gradient step.

        :param indices: The indices of the transitions.
        :param td_errors: The TD error of each transition.
        """
        priorities = (np.abs(td_errors, dtype=np.float64) + PRIORITY_EPSILON) ** self.alpha
        self._highest = max(self._highest, priorities.max())
        _set_leaves(self._tree, indices, priorities)

    def sample(self, batch_size: int, stored_count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Sample one transition from each of `batch_size` equal strata of the total priority.

        :param batch_size: The number of transitions to sample.
        :param stored_count: The number of transitions in the replay buffer.
        :param beta: The importance-sampling exponent. 1 fully corrects the bias of the sampling.
        :return: The indices of the transitions, and their importance-sampling weights, scaled to a maximum of 1.
        """
        if stored_count > self._known:
            self.add_transitions(stored_count, stored_count)
        stratum_width = self._tree[_ROOT_NODE] / batch_size
        prefix_sums = (np.arange(batch_size) + np.random.random(batch_size)) * stratum_width
        indices = np.empty(batch_size, dtype=np.int64)
        _find_leaves(self._tree, prefix_sums, indices)
        priorities = self._tree[len(self._tree) // 2 + indices]
        return indices, ((priorities.min() / priorities) ** beta).astype(np.float32)


@kernel
def _set_leaves(tree: np.ndarray, leaf_indices: np.ndarray, priorities: np.ndarray) -> None:
    """Write `priorities` to the leaves `leaf_indices`, and update the sums of their ancestors."""
    for batch_index in range(len(leaf_indices)):
        node = len(tree) // 2 + leaf_indices[batch_index]
        tree[node] = priorities[batch_index]
        while node > _ROOT_NODE:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _find_leaves(tree: np.ndarray, prefix_sums: np.ndarray, leaf_indices: np.ndarray) -> None:
    """Write to `leaf_indices` the leaf at which the cumulative priority exceeds each of `prefix_sums`."""
    leaf_count = len(tree) // 2
    for batch_index in range(len(prefix_sums)):
        node = _ROOT_NODE
        remainder = prefix_sums[batch_index]
        while node < leaf_count:
            node *= 2
            # A rounding error must not lead into an empty subtree, past the last transition.
            if remainder >= tree[node] and tree[node + 1] > 0:
                remainder -= tree[node]
                node += 1
        leaf_indices[batch_index] = node - leaf_count
