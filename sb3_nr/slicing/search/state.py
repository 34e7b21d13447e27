"""The working state of the search, and its random number generator."""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr.slicing.field_types import FloatPerNumerology
from sb3_nr.slicing.grid.admission import Admission

PERCENT = 100

# A linear congruential generator with the constants of Numerical Recipes.
_LCG_BITS = 32
LCG_MODULUS = 1 << _LCG_BITS
_LCG_MULTIPLIER = 1664525
_LCG_INCREMENT = 1013904223


class SearchContext(Record):
    """The scalar state of a search. A flow is pending while it is admitted and queued behind the current flow."""

    rng_state: int
    work: int  # the work done so far; one unit is about the cost of one candidate
    pending_prbs: float  # the missing PRBs of all pending flows
    pending_prbs_by_min_numerology: FloatPerNumerology  # the same, by the lowest numerology that a flow can use
    pending_prbs_by_max_numerology: FloatPerNumerology  # the same, by the highest


class CandidateSet(NamedTuple):
    """The candidate allocations of the current flow, and the state from which they are generated."""

    context: RecordArray[SearchContext]  # one record
    nodes: np.ndarray  # [candidate]: its slot
    prb_counts: np.ndarray  # [candidate]: the size of the TB, including the PRBs that the flow already has there
    features: np.ndarray  # [candidate, feature]
    slot_nodes: np.ndarray  # scratch space: the slots in which candidates are generated
    reserved_ticks: np.ndarray  # [numerology]: scratch space for the minimum time of the UE's later flows
    slack_ticks: np.ndarray  # [numerology]: the time that the current flow can take without starving those flows
    pending_prbs_by_ue: np.ndarray
    busy_pending_prbs: np.ndarray  # [tick]: the pending PRBs of the UEs that receive a TB in that tick


class Search(NamedTuple):
    """The state of a search on one grid."""

    admission: Admission
    candidates: CandidateSet
    batch: np.ndarray  # the indices of the flows that a repair reallocates
    saved_tb_prbs: np.ndarray  # [index in `batch`, node]: their TBs before the repair
    best_tb_prbs: np.ndarray  # [flow, node]: the best schedule so far, while `planning.py` tries others


class Effort(NamedTuple):
    """The work budget of a search: `pass_count` times the work of the first pass, and at least `min_work`."""

    pass_count: float
    min_work: int


SINGLE_PASS = Effort(pass_count=1.0, min_work=0)


@inline_kernel
def sample_int(context: SearchContext, high: int) -> int:
    """Return a uniform random integer in [0, `high`).

    :param context: The search's context, whose `rng_state` advances.
    :param high: The exclusive upper bound.
    """
    context.rng_state = (context.rng_state * _LCG_MULTIPLIER + _LCG_INCREMENT) & (LCG_MODULUS - 1)
    return (context.rng_state * high) >> _LCG_BITS
