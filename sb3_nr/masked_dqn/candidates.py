"""CandidatePolicy: one small network scores each row of a variable-length list of candidate actions.

Saved models and replay buffers pickle the classes of this module: their names and attribute names must not change.
"""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_nr._jit import mlp
from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.buffers import MaskedReplayBuffer
from sb3_nr.masked_dqn.candidate_network import CANDIDATES_KEY, CONTEXT_KEY, CandidateNetwork, is_standard_network
from sb3_nr.masked_dqn.candidate_rows import SPAN_SHAPE, CandidateRows
from sb3_nr.masked_dqn.fast_path.candidate_values import get_candidate_evaluator
from sb3_nr.masked_dqn.masks import MASK_KEY, pack_masks, to_mask_batch
from sb3_nr.masked_dqn.networks import MaskedQNetwork
from sb3_nr.masked_dqn.policies import MaskedPolicy, RecurrentState
from sb3_nr.masked_dqn.storage import CURRENT, CURRENT_MASK_COLUMN, NEXT, NEXT_MASK_COLUMN

# By prefix, the replay column that holds the spans of the observations' candidates
_SPAN_COLUMNS = {CURRENT: f"{CURRENT}/span", NEXT: f"{NEXT}/span"}

_DEFAULT_NET_ARCH = (32, 32)
_DEFAULT_CONTEXT_ARCH = (64, 64)


class CandidateReplayBuffer(MaskedReplayBuffer):
    """Stores only the allowed candidates. It takes the arguments of `MaskedReplayBuffer`.

    The candidates are in a `CandidateRows`, where consecutive transitions share an observation's rows. An action is
    stored as its index among the allowed candidates, and `sample` returns those candidates in the first rows.
    """

    omits_unused_rows = False  # Whether `sample_batch` leaves out the candidates on which the update does not depend

    def _declare_columns(self) -> None:
        super()._declare_columns()
        del self.columns[CURRENT_MASK_COLUMN]
        del self.columns[NEXT_MASK_COLUMN]
        for name in _SPAN_COLUMNS.values():
            self.declare_column(name, SPAN_SHAPE, np.int64)

    def _reset_bookkeeping(self) -> None:
        super()._reset_bookkeeping()
        self._rows = self._create_row_store()

    def _create_row_store(self) -> CandidateRows:
        space = self._get_entry_spaces()[CANDIDATES_KEY]
        return CandidateRows(np.dtype((self._maybe_cast_dtype(space.dtype), space.shape[1:])), self.n_envs)

    def resize(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Switch to an env with another number of candidates. The stored transitions remain valid.

        :param observation_space: The observation space of the new env
        :param action_space: The action space of the new env
        """
        self.set_spaces(observation_space, action_space)

    def _get_stored_keys(self) -> list[str]:
        return [key for key in self.keys if key == CONTEXT_KEY]

    @property
    def nbytes(self) -> int:
        """The memory that the stored transitions occupy, in bytes."""
        return super().nbytes + self._rows.nbytes

    def _encode_transitions(
        self, obs: Any, next_obs: Any, actions: np.ndarray, next_masks: np.ndarray | None
    ) -> dict[str, Any]:
        assert next_masks is not None
        if self.full:  # No transition refers to older rows than those that are about to be overwritten.
            oldest_spans = self.columns[_SPAN_COLUMNS[CURRENT]][self.pos * self.n_envs :][: self.n_envs]
            self._rows.drop_rows_before(int(oldest_spans[:, 0].min()))
        masks = to_mask_batch(obs[MASK_KEY], self.n_envs, self.n_actions)
        spans = self._rows.append_observations(self._read_entry(obs, CANDIDATES_KEY), masks, is_next=False)
        next_spans = self._rows.append_observations(
            self._read_entry(next_obs, CANDIDATES_KEY), next_masks, is_next=True
        )
        return {
            "action": np.count_nonzero(masks & (np.arange(self.n_actions) < actions[:, None]), axis=1),
            _SPAN_COLUMNS[CURRENT]: spans,
            _SPAN_COLUMNS[NEXT]: next_spans,
            **self._encode_observations(obs, next_obs),
        }

    def _decode_transitions(
        self, indices: np.ndarray, last_indices: np.ndarray
    ) -> tuple[Any, np.ndarray, Any, np.ndarray | None]:
        spans = self._get_spans(CURRENT, indices)
        next_spans = self._get_spans(NEXT, last_indices)
        actions = self.columns["action"][indices]
        if self.omits_unused_rows and self.gamma == 0:
            next_spans[:, 1] = 0
        if self.omits_unused_rows and CONTEXT_KEY not in self.keys:  # Without a baseline, Q is the action's score.
            spans[:, 0] += actions
            spans[:, 1] = 1
            actions.fill(0)
        observations = self._gather_observations(CURRENT, indices, spans)
        next_observations = self._gather_observations(NEXT, last_indices, next_spans)
        return observations, actions, next_observations, pack_masks(next_observations[MASK_KEY])

    def _get_full_observations(self, prefix: str, indices: np.ndarray) -> Any:
        entries = self._gather_observations(prefix, indices, self._get_spans(prefix, indices))
        padding_count = max(self.n_actions - entries[MASK_KEY].shape[1], 0)
        masks = np.pad(entries[MASK_KEY], ((0, 0), (0, padding_count)))
        candidates = np.zeros(masks.shape, dtype=self._rows.row_dtype)
        candidates[masks] = entries[CANDIDATES_KEY]
        return entries | {CANDIDATES_KEY: candidates, MASK_KEY: masks}

    def _get_next_masks(self, indices: np.ndarray) -> np.ndarray | None:
        return pack_masks(self._get_full_observations(NEXT, indices)[MASK_KEY])

    def _get_spans(self, prefix: str, indices: np.ndarray) -> np.ndarray:
        return self.columns[_SPAN_COLUMNS[prefix]].take(indices, axis=0)

    def _gather_observations(self, prefix: str, indices: np.ndarray, spans: np.ndarray) -> dict[str, np.ndarray]:
        """Return observations with compact candidates, and with masks that allow each one's first rows."""
        row_counts = spans[:, 1:]
        return {
            CANDIDATES_KEY: self._rows.gather_rows(spans),
            MASK_KEY: np.arange(row_counts.max(initial=1)) < row_counts,
            **{key: self._get_entries(prefix, key, indices) for key in self._get_stored_keys()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_rows" not in state:
            self._migrate_byte_columns()

    def _migrate_byte_columns(self) -> None:
        """Convert the columns of released buffers, which hold each observation's rows as one `bytes` object."""
        self._rows = self._create_row_store()
        row_dtype = self._rows.row_dtype
        byte_columns = {prefix: self.columns.pop(f"{prefix}/rows", None) for prefix in _SPAN_COLUMNS}
        for name in _SPAN_COLUMNS.values():
            self.columns[name] = np.zeros((self.transition_count, *SPAN_SHAPE), np.int64)
        for position in np.roll(np.arange(self.size()), -self.pos):  # From the oldest step to the newest
            step_slice = slice(position * self.n_envs, (position + 1) * self.n_envs)
            for prefix, byte_column in byte_columns.items():
                assert byte_column is not None
                row_counts = np.array([len(rows) // row_dtype.itemsize for rows in byte_column[step_slice]])
                masks = np.arange(row_counts.max(initial=1)) < row_counts[:, None]
                candidates = np.zeros(masks.shape, row_dtype)
                candidates[masks] = np.frombuffer(b"".join(byte_column[step_slice]), row_dtype)
                self.columns[_SPAN_COLUMNS[prefix]][step_slice] = self._rows.append_observations(
                    candidates, masks, prefix == NEXT
                )
        vars(self).pop("_newest_rows", None)
        vars(self).pop("_row_layout", None)


class CandidatePolicy(MaskedPolicy):
    """The MaskedDQN policy for action sets of any size.

    The greedy action is the allowed candidate of highest score, and the first of several. The number of candidates N
    may differ from that of training.

    :param observation_space: A Dict of `candidates`, a Box (N, F) with one row of features per action; `action_mask`,
        a MultiBinary(N); and optionally `context`, a Box (K,) that describes the state
    :param action_space: Discrete(N)
    :param lr_schedule: The learning rate schedule
    :param net_arch: The hidden layers of the scorer, which uses ReLU
    :param context_arch: The hidden layers of V(context). With a context, the scorer only has to rank the candidates.
    :param baseline: Whether V estimates the "mean" or the "max" of the allowed candidates' Q-values
    :param optimizer_kwargs: The keyword arguments of the optimizer, except the learning rate
    :param kwargs: `optimizer_class`, `dueling` and `requires_mask`, as for `MaskedPolicy`
    """

    network_class = CandidateNetwork
    buffer_class = CandidateReplayBuffer

    q_net: CandidateNetwork

    def __init__(
        self,
        observation_space: spaces.Dict,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        context_arch: list[int] | None = None,
        baseline: str = "mean",
        optimizer_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        shapes = _get_shapes(observation_space)
        is_valid_space = _get_feature_counts(observation_space) is not None
        if not is_valid_space or not _is_index_space(action_space, shapes[CANDIDATES_KEY][0]):
            raise InputError(
                "CandidatePolicy needs Discrete(N) actions and a Dict observation of `candidates` (N, F), "
                f"`action_mask` (N,) and optionally `context` (K,), but got {action_space} and {shapes}."
            )
        if baseline not in ("mean", "max"):
            raise InputError(f"baseline must be 'mean' or 'max', not {baseline!r}.")
        unsupported_names = sorted(kwargs.keys() - {"optimizer_class", "dueling", "requires_mask"})
        if unsupported_names:
            raise InputError(
                f"CandidatePolicy does not accept {', '.join(unsupported_names)}: its scorer is a plain ReLU network."
            )
        if net_arch is None:
            net_arch = list(_DEFAULT_NET_ARCH)
        if context_arch is None:
            context_arch = list(_DEFAULT_CONTEXT_ARCH)
        self.dueling = {"context_arch": context_arch, "baseline": baseline}  # The arguments of the state value
        super().__init__(
            observation_space, action_space, lr_schedule, net_arch, optimizer_kwargs=optimizer_kwargs, **kwargs
        )

    @property
    def input_space(self) -> spaces.Space:
        """The whole observation space, because the network reads the mask too."""
        return self.observation_space

    def make_dueling(self, lr_schedule: Schedule) -> None:
        """Check that the observation has a context, with which the network is dueling already.

        :param lr_schedule: Unused
        """
        if self.q_net.value_net is None:
            raise InputError(
                "dueling=True requires the observation entry `context`, from which CandidatePolicy computes the state "
                f"value, but the entries are {list(self.get_entry_spaces())}."
            )

    def configure_buffer(self, buffer: Any, use_fast_path: bool) -> None:
        """Tell a replay buffer which parts of its observations the update needs.

        :param buffer: A `MaskedReplayBuffer`
        :param use_fast_path: The model's setting. A plain `train` may have been edited to read any Q-value.
        """
        super().configure_buffer(buffer, use_fast_path)
        buffer.omits_unused_rows = use_fast_path and is_standard_network(self.q_net)

    def _get_network_kwargs(self) -> dict[str, Any]:
        return {**self.net_args, "features_extractor": None, **self.dueling}

    def _select_greedy_actions(
        self, observations: Any, masks: np.ndarray | None, state: RecurrentState, episode_starts: np.ndarray | None
    ) -> tuple[np.ndarray, RecurrentState]:
        assert masks is not None
        candidate_rows = observations[CANDIDATES_KEY].reshape(masks.size, -1)
        allowed_candidates = candidate_rows.compress(masks.ravel(), axis=0)
        if self.use_fast_path and (evaluator := get_candidate_evaluator(self.q_net, allowed_candidates)):
            return evaluator.score_candidates(allowed_candidates, masks)[0].actions, state
        return self.q_net.select_best_candidates(self._to_tensors(allowed_candidates), masks).actions, state

    def _get_expected_shapes(self, raw_entries: dict[str, Any]) -> dict[str, Any]:
        candidate_count, feature_count = _get_shapes(self.observation_space)[CANDIDATES_KEY]
        if np.ndim(raw_entries.get(CANDIDATES_KEY, ())) >= 2:
            candidate_count = np.shape(raw_entries[CANDIDATES_KEY])[-2]
        return {CANDIDATES_KEY: (candidate_count, feature_count), MASK_KEY: (candidate_count,)}

    def get_scorer_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of `candidate_scorer.npz`: copies of `weight_0` (out, in), `bias_0`, `weight_1`, ..."""
        parameters = _get_scorer_parameters(self.q_net)
        arrays = {name: parameter.detach().cpu().numpy().copy() for name, parameter in parameters.items()}
        return {**arrays, "format_version": np.array(mlp.FORMAT_VERSION)}

    def load_scorer_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Set the scorer's weights in both the online network and the target network.

        :param arrays: Arrays with the names and shapes that `get_scorer_arrays` returns
        """
        expected_shapes = {name: tuple(value.shape) for name, value in _get_scorer_parameters(self.q_net).items()}
        actual_shapes = {name: np.shape(arrays[name]) for name in arrays if name != "format_version"}
        if actual_shapes != expected_shapes:
            raise InputError(f"`arrays` must have the shapes {expected_shapes}, but has {actual_shapes}.")
        with th.no_grad():
            for network in (self.q_net, self.q_net_target):
                for name, parameter in _get_scorer_parameters(network).items():
                    parameter.copy_(th.tensor(arrays[name]))

    def get_extra_zip_members(self) -> dict[str, bytes]:
        """Return `candidate_scorer.npz`, with which the scorer runs without torch."""
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **self.get_scorer_arrays())
        return {mlp.ZIP_MEMBER: file.getvalue()}

    @classmethod
    def supports_resize(cls, saved_space: spaces.Space, new_space: spaces.Space) -> bool:
        """Return whether two observation spaces have the same feature counts F and K.

        :param saved_space: The observation space of training
        :param new_space: The observation space of the new env
        """
        return _get_feature_counts(saved_space) == _get_feature_counts(new_space)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("observation_space", "action_space", "lr_schedule", "net_arch", "optimizer_class", "optimizer_kwargs")
        parameters = super()._get_constructor_parameters()
        return {name: parameters[name] for name in names} | self.dueling


def _get_scorer_parameters(network: MaskedQNetwork) -> dict[str, th.Tensor]:
    linear_layers = [layer for layer in network.q_net if isinstance(layer, nn.Linear)]
    return {
        f"{name}_{layer_index}": parameter
        for layer_index, layer in enumerate(linear_layers)
        for name, parameter in layer.named_parameters()
    }


def _is_index_space(action_space: spaces.Space, candidate_count: int) -> bool:
    """Return whether the actions are the indices of `candidate_count` candidates."""
    return isinstance(action_space, spaces.Discrete) and action_space.n == candidate_count and action_space.start == 0


def _get_shapes(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: entry.shape for key, entry in space.spaces.items()}
    return space.shape


def _get_feature_counts(space: spaces.Space) -> tuple[int, int] | None:
    """Return F and K (0 without a context), or None if the observation space is invalid."""
    shapes = _get_shapes(space)
    if not isinstance(shapes, dict) or shapes.keys() - {CONTEXT_KEY} != {CANDIDATES_KEY, MASK_KEY}:
        return None
    candidates_shape = shapes[CANDIDATES_KEY]
    context_shape = shapes.get(CONTEXT_KEY, (0,))
    if len(candidates_shape) != 2 or len(context_shape) != 1 or shapes[MASK_KEY] != candidates_shape[:1]:
        return None
    return candidates_shape[1], context_shape[0]
