"""The store of allowed candidates behind `CandidateReplayBuffer`: a first-in, first-out queue of rows in one array.

A span is a pair (first row, row count). Rows are numbered in the order of their arrival, so a span stays valid when
older rows are dropped. The kernels copy bytes, so that they serve any data type.
"""

from typing import Any

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.masked_dqn.storage import INITIAL_COLUMN_BYTES

SPAN_SHAPE = (2,)
_GROWTH_FACTOR = 4
# The live rows move to the start of the array once the dropped ones take this fraction of their memory.
_MAX_DROPPED_FRACTION = 0.25


class CandidateRows:
    """Stores the allowed candidates of transitions. Saved buffers pickle this class: its names must not change.

    :param row_dtype: The data type of one candidate: a subarray of its features
    :param n_envs: The number of parallel envs
    """

    def __init__(self, row_dtype: np.dtype, n_envs: int) -> None:
        self.row_dtype = row_dtype
        self._bytes = np.zeros((0, row_dtype.itemsize), np.uint8)
        self._first_row = 0  # The number of the row in `_bytes[0]`
        self._row_count = 0
        self._newest_spans = np.zeros((n_envs, *SPAN_SHAPE), np.int64)  # Those of each env's last next observation

    @property
    def nbytes(self) -> int:
        """The memory that the rows occupy, in bytes."""
        return self._bytes[: self._row_count].nbytes

    def append_observations(self, candidates: Any, masks: np.ndarray, is_next: bool) -> np.ndarray:
        """Store the allowed candidates of one observation per env, and return their spans.

        :param candidates: The padded candidates, of shape (envs, N, F)
        :param masks: The boolean masks, of shape (envs, N)
        :param is_next: Whether these are the next observations of transitions. If not, an observation that equals its
            env's last next observation shares those rows.
        """
        candidates = np.ascontiguousarray(candidates, self.row_dtype.base)
        candidate_bytes = candidates.view(np.uint8).reshape(*masks.shape, self.row_dtype.itemsize)
        self._reserve_rows(self._row_count + masks.size)
        spans = np.zeros_like(self._newest_spans) if is_next else self._newest_spans.copy()
        self._row_count = _append_rows(self._bytes, self._first_row, self._row_count, candidate_bytes, masks, spans)
        if is_next:
            self._newest_spans = spans
        return spans

    def gather_rows(self, spans: np.ndarray) -> np.ndarray:
        """Return the concatenated rows of several spans, with the shape (rows, F).

        :param spans: The spans, of shape (batch, 2)
        """
        row_bytes = np.empty((spans[:, 1].sum(), self.row_dtype.itemsize), np.uint8)
        _gather_rows(self._bytes[: self._row_count], self._first_row, spans, row_bytes)
        return row_bytes.view(self.row_dtype.base)

    def drop_rows_before(self, row: int) -> None:
        """Allow the memory of old rows to be reused.

        :param row: The number of the oldest row that is still needed
        """
        dropped_count = row - self._first_row
        live_count = self._row_count - dropped_count
        if dropped_count <= _MAX_DROPPED_FRACTION * live_count:
            return
        live_bytes = self._bytes[dropped_count : self._row_count].ravel()
        self._bytes.ravel()[: live_bytes.size] = live_bytes  # NumPy moves a 1-D array without a temporary copy.
        self._first_row = row
        self._row_count = live_count

    def _reserve_rows(self, row_count: int) -> None:
        if row_count <= len(self._bytes):
            return
        row_size = self.row_dtype.itemsize
        stored_bytes = self._bytes[: self._row_count]
        # The operating system commits zeroed pages only when they are first written.
        self._bytes = np.zeros((max(_GROWTH_FACTOR * row_count, INITIAL_COLUMN_BYTES // row_size), row_size), np.uint8)
        self._bytes[: self._row_count] = stored_bytes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bytes": self._bytes[: self._row_count]}


@kernel
def _append_rows(
    store: np.ndarray, first_row: int, row_count: int, candidates: np.ndarray, masks: np.ndarray, spans: np.ndarray
) -> int:
    """Append each env's allowed rows and set its span, unless that span holds them already. Return the row count."""
    for env_index in range(len(masks)):
        start_index = spans[env_index, 0] - first_row
        stored_rows = store[start_index : start_index + spans[env_index, 1]]
        if len(stored_rows) > 0 and _are_rows_equal(stored_rows, candidates[env_index], masks[env_index]):
            continue
        start_index = row_count
        for action in range(masks.shape[1]):
            if masks[env_index, action]:
                _copy_row(candidates[env_index, action], store[row_count])
                row_count += 1
        spans[env_index, 0] = first_row + start_index
        spans[env_index, 1] = row_count - start_index
    return row_count


@inline_kernel
def _are_rows_equal(stored_rows: np.ndarray, candidates: np.ndarray, mask: np.ndarray) -> bool:
    row_index = 0
    has_difference = False
    for action in range(len(mask)):
        if mask[action]:
            if row_index == len(stored_rows):
                return False
            for byte_index in range(candidates.shape[1]):
                has_difference |= stored_rows[row_index, byte_index] != candidates[action, byte_index]
            row_index += 1
    return row_index == len(stored_rows) and not has_difference


@kernel
def _gather_rows(store: np.ndarray, first_row: int, spans: np.ndarray, outputs: np.ndarray) -> None:
    output_index = 0
    for sample_index in range(len(spans)):
        start_index = spans[sample_index, 0] - first_row
        for row_index in range(start_index, start_index + spans[sample_index, 1]):
            if not 0 <= row_index < len(store):
                raise IndexError("A span refers to rows that are not stored.")
            _copy_row(store[row_index], outputs[output_index])
            output_index += 1


@inline_kernel
def _copy_row(source: np.ndarray, target: np.ndarray) -> None:
    for byte_index in range(len(source)):
        target[byte_index] = source[byte_index]
