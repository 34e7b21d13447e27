"""What wrappers of the slot envs read: `env.unwrapped.view` and `info["figures"]`.

Both are read-only views of the simulator's records, under the names that docs/envs.md lists. A field that is not
renamed here has its name from `sb3_nr.mac.gnb_state`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Record, RecordArray
from sb3_nr.cell.metrics.totals import FlowTotals
from sb3_nr.envs.info_types import UnstackedArrays
from sb3_nr.mac.gnb_state import FlowState, GnbState, LinkState, SchedulingOccasion
from sb3_nr.mac.link_adaptation import LinkTables


def _rename_fields(record_type: type[Record], **public_names: str) -> np.dtype:
    """Return a dtype with the memory layout of `record_type`, in which some fields are renamed."""
    dtype = record_type.dtype
    return np.dtype([(public_names.get(name, name), dtype[name]) for name in dtype.names or ()])


_OCCASION_DTYPE = _rename_fields(
    SchedulingOccasion,
    pdcch_slot="slot",
    pxsch_slot="data_slot",
    cell_index="cell",
    active_flow_count="waiting",
)
_LINK_DTYPE = _rename_fields(
    LinkState,
    ue_index="ue",
    cell_index="cell",
    mean_sinr_db="mean_snr_db",
    csi_measurement_slot="measured_slot",
    free_harq_count="free_processes",
)
_FLOW_DTYPE = _rename_fields(
    FlowState,
    scenario_index="number",
    link_index="link",
    slice_index="slice",
    quota_index="quota",
    is_sr_only="is_request",
)
_TOTALS_DTYPE = _rename_fields(
    FlowTotals,
    arrived_packets="packets",
    evaluated_packets="judged_packets",
    outstanding_bits="queued_bits",
    prb_count="prbs",
)
_TOTALS_KEYS = _TOTALS_DTYPE.names or ()


class GnbView(NamedTuple):
    """The value of `env.unwrapped.view`. It shares the memory of a `GnbState`, so it follows the run."""

    config: np.ndarray
    turn: np.ndarray  # `GnbState.occasion`
    tdd_slots: np.ndarray
    rbg_sizes: np.ndarray
    tables: LinkTables
    links: np.ndarray
    cqi: np.ndarray
    flows: np.ndarray
    packets: np.ndarray
    quotas: np.ndarray
    waiting: np.ndarray  # `GnbState.active_flows`
    retx_links: np.ndarray


def create_gnb_view(gnb: GnbState) -> GnbView:
    """Create a read-only view of a gNB's state.

    :param gnb: The state, which stays writable.
    """
    return GnbView(
        config=_view_read_only(gnb.config),
        turn=_view_read_only(gnb.occasion, _OCCASION_DTYPE),
        tdd_slots=_view_read_only(gnb.tdd_slots),
        rbg_sizes=_view_read_only(gnb.rbg_sizes),
        tables=LinkTables(*map(_view_read_only, gnb.tables)),
        links=_view_read_only(gnb.links, _LINK_DTYPE),
        cqi=_view_read_only(gnb.cqi),
        flows=_view_read_only(gnb.flows, _FLOW_DTYPE),
        packets=_view_read_only(gnb.packets),
        quotas=_view_read_only(gnb.quotas),
        waiting=_view_read_only(gnb.active_flows),
        retx_links=_view_read_only(gnb.retx_links),
    )


class FlowTotalsView(UnstackedArrays):
    """The value of `info["figures"]`: a read-only array by flow for each field of `FlowTotals`.

    :param totals: The totals, which must not change afterwards.
    """

    def __init__(self, totals: RecordArray[FlowTotals]) -> None:
        self._totals = _view_read_only(totals, _TOTALS_DTYPE)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in _TOTALS_KEYS:
            raise KeyError(f"{key!r} is not one of {', '.join(_TOTALS_KEYS)}")
        return self._totals[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_TOTALS_KEYS)

    def __len__(self) -> int:
        return len(_TOTALS_KEYS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FlowTotalsView) and np.array_equal(self._totals, other._totals)

    def __deepcopy__(self, memo: object) -> FlowTotalsView:
        return self  # it is immutable, and SB3 deep-copies every info


def _view_read_only(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    view = array.view() if dtype is None else array.view(dtype)
    view.flags.writeable = False
    return view
