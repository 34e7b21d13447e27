"""Validation of a schedule from any source. It shares no logic with the allocator, so that it can detect its bugs."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from sb3_nr import nr
from sb3_nr._utils.documents import read_document, validate_document
from sb3_nr._utils.strict_model import StrictModel
from sb3_nr.scenario import Scenario, ScenarioSpec, load_slicing_scenario
from sb3_nr.scenario.grant_settings import get_window_re_per_prb
from sb3_nr.scenario.ues import NO_MCS

MAX_FILE_MB = 50
MAX_VIOLATIONS = 1000  # that a result lists
_RELATIVE_RATE_ERROR = Fraction(1, 10**14)  # a rate that was scaled in floating point is inexact in its last digit
_MAX_NUMEROLOGY = nr.NUMEROLOGIES[-1]


class Allocation(StrictModel):
    """One rectangle of a schedule's JSON document."""

    model_config = ConfigDict(extra="ignore")

    ue: int
    slice: int
    numerology: int
    slot: int
    row: int
    prbs: int


class _Document(StrictModel):
    model_config = ConfigDict(extra="ignore")

    format_version: Literal[1] = 1
    allocations: list[Allocation] = Field(fail_fast=True)


class Violation(NamedTuple):
    """One violated constraint."""

    rule: str  # the constraint's name, as docs/windows.md lists it
    allocations: list[int]  # indices into the schedule's list
    message: str


@dataclass(frozen=True)
class FlowScore:
    """The scores of one flow in a valid schedule."""

    ue: int
    slice: int
    bits: int
    throughput_ratio: float
    latency_ratio: float
    met: bool


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`.

    :param violations: The violated constraints. A missed SLA is not a violation.
    :param flows: Each flow's scores, or an empty list if there are violations.
    :param idealised_grid: Whether the standard lacks one of the numerologies, so that `carrier-prbs` is not checked.
    """

    violations: list[Violation]
    flows: list[FlowScore]
    idealised_grid: bool

    @property
    def valid(self) -> bool:
        """Whether the schedule violates no constraint."""
        return not self.violations

    @property
    def slas_met(self) -> int:
        """The number of flows whose SLA is met."""
        return sum(flow.met for flow in self.flows)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document."""
        return {
            "format_version": 1,
            "valid": self.valid,
            "violations": [violation._asdict() for violation in self.violations],
            "flows": [asdict(flow) for flow in self.flows],
            "slas_met": self.slas_met,
            "idealised_grid": self.idealised_grid,
        }


class _TransportBlock(NamedTuple):
    """The fields that all rectangles of one transport block (TB) share."""

    ue: int
    slice: int
    numerology: int
    slot: int

    @property
    def start_ms(self) -> float:
        return self.slot / 2**self.numerology  # exact in binary floating point

    @property
    def end_ms(self) -> float:
        return (self.slot + 1) / 2**self.numerology


def check(scenario: ScenarioSpec, schedule: Any) -> CheckResult:
    """Check a schedule against the constraints of a scenario's grid, and score it if it is valid.

    :param scenario: A scenario with `window_ms`: a built-in name, a path, a mapping or a loaded scenario.
    :param schedule: The path of a JSON file, its document, a list of allocations, or the result of `schedule`.
    """
    loaded = load_slicing_scenario(scenario)
    allocations = _read_allocations(schedule)
    loaded.require_fixed_mcs()

    violations = []
    well_formed: dict[int, Allocation] = {}
    indices_by_tb: dict[_TransportBlock, list[int]] = defaultdict(list)
    for index, allocation in enumerate(allocations):
        violation = _check_allocation(loaded, index, allocation)
        if violation is not None:
            violations.append(violation)
            continue
        well_formed[index] = allocation
        tb = _TransportBlock(allocation.ue, allocation.slice, allocation.numerology, allocation.slot)
        indices_by_tb[tb].append(index)

    prbs_by_tb = {tb: sum(well_formed[index].prbs for index in indices) for tb, indices in indices_by_tb.items()}
    for tb, prb_count in prbs_by_tb.items():
        if prb_count > nr.MAX_PRBS:
            message = f"{prb_count} PRBs in one block, over {nr.MAX_PRBS}"
            violations.append(Violation("block-size", indices_by_tb[tb], message))
    carrier_prbs = nr.get_mixed_carrier_prb_counts(
        loaded.bandwidth_mhz, loaded.allowed_numerologies, loaded.frequency_range
    )
    violations += islice(_check_spacing(well_formed, loaded.grant_settings.guard_prbs), MAX_VIOLATIONS)
    violations += _check_ue_constraints(loaded, indices_by_tb)
    violations += _check_carrier_prbs(loaded, carrier_prbs, well_formed)
    return CheckResult(
        violations=violations[:MAX_VIOLATIONS],
        flows=[] if violations else _score_flows(loaded, prbs_by_tb),
        idealised_grid=not carrier_prbs,
    )


def _read_allocations(schedule: Any) -> list[Allocation]:
    source = "schedule"
    if isinstance(schedule, str | os.PathLike):
        source = os.fspath(schedule)
        schedule = read_document(Path(schedule), MAX_FILE_MB, as_json=True)
    elif hasattr(schedule, "to_dict"):
        schedule = schedule.to_dict()
    if isinstance(schedule, Sequence) and not isinstance(schedule, str):
        schedule = {"allocations": schedule}
    if isinstance(schedule, Mapping):
        schedule = {key: schedule[key] for key in _Document.model_fields if key in schedule}
    return validate_document(_Document, schedule, source).allocations


def _check_allocation(scenario: Scenario, index: int, allocation: Allocation) -> Violation | None:
    """Return the first constraint that the allocation violates by itself, or None."""
    ue = allocation.ue
    numerology = allocation.numerology
    if not 0 <= ue < len(scenario.ue_groups):
        return Violation("unknown-flow", [index], f"there is no UE {ue}; the last is {len(scenario.ue_groups) - 1}")
    ue_group = scenario.ue_groups[ue]
    if not 0 <= allocation.slice < len(ue_group.slices):
        message = f"UE {ue} has no slice {allocation.slice}; its last is {len(ue_group.slices) - 1}"
        return Violation("unknown-flow", [index], message)
    if numerology not in scenario.get_numerologies(ue_group):
        message = f"UE {ue} may use numerologies {list(scenario.get_numerologies(ue_group))}, not {numerology}"
        return Violation("numerology", [index], message)
    if allocation.prbs < 1:
        return Violation("block-size", [index], f"a rectangle has at least 1 PRB, not {allocation.prbs}")
    if allocation.slot < 0 or allocation.slot + 1 > scenario.window_ms * 2**numerology:
        message = f"slot {allocation.slot} of numerology {numerology} is not inside {scenario.window_ms:g} ms"
        return Violation("outside-window", [index], message)
    end_row = allocation.row + allocation.prbs * 2**numerology
    if allocation.row < 0 or end_row > scenario.frequency_unit_count:
        last_row = scenario.frequency_unit_count - 1
        message = f"it takes rows {allocation.row} to {end_row - 1}, and the carrier has 0 to {last_row}"
        return Violation("outside-carrier", [index], message)
    return None


def _get_columns(allocation: Allocation, column_numerology: int) -> range:
    """Return the slots of `column_numerology` that the allocation covers."""
    width = 2 ** (column_numerology - allocation.numerology)
    return range(allocation.slot * width, (allocation.slot + 1) * width)


def _check_spacing(allocations: dict[int, Allocation], guard_prbs: int) -> Iterator[Violation]:
    """Find overlaps and missing guard bands: sweep each slot of the highest numerology from its lowest row upwards."""
    spans_by_column = defaultdict(list)
    for index, allocation in allocations.items():
        for column in _get_columns(allocation, _MAX_NUMEROLOGY):
            spans_by_column[column].append((allocation.row, allocation.prbs * 2**allocation.numerology, index))
    reported_pairs = set()
    for column, spans in sorted(spans_by_column.items()):
        max_end_row = 0
        spans.sort()
        _, _, highest_index = spans[0]  # of the allocation that ends at `max_end_row`
        for row, row_count, index in spans:
            numerologies = {allocations[highest_index].numerology, allocations[index].numerology}
            guard_rows = guard_prbs * 2 ** max(numerologies) if len(numerologies) > 1 else 0
            if row < max_end_row + guard_rows and (highest_index, index) not in reported_pairs:
                reported_pairs.add((highest_index, index))
                start_ms = column / 2**_MAX_NUMEROLOGY
                if row < max_end_row:
                    yield Violation(
                        "overlap", sorted([highest_index, index]), f"both take row {row} at {start_ms:g} ms"
                    )
                else:
                    message = (
                        f"numerologies {min(numerologies)} and {max(numerologies)} are {row - max_end_row} rows apart "
                        f"at {start_ms:g} ms, and guard_prbs={guard_prbs} needs {guard_rows}"
                    )
                    yield Violation("guard-band", sorted([highest_index, index]), message)
            if row + row_count > max_end_row:
                max_end_row = row + row_count
                highest_index = index


def _check_carrier_prbs(
    scenario: Scenario, carrier_prbs: dict[int, int], allocations: dict[int, Allocation]
) -> Iterator[Violation]:
    """Check that each numerology and the higher ones fit into its N_RB (Table 5.3.2-1 of TS 38.101-1 and -2)."""
    column_numerology = scenario.allowed_numerologies[-1]
    for numerology, max_prbs in carrier_prbs.items():
        max_rows = max_prbs * 2**numerology
        if max_rows == scenario.frequency_unit_count:  # an excess is reported as `overlap` or `outside-carrier`
            continue
        indices_by_column = defaultdict(list)
        for index, allocation in allocations.items():
            if allocation.numerology >= numerology:
                for column in _get_columns(allocation, column_numerology):
                    indices_by_column[column].append(index)
        for column, indices in sorted(indices_by_column.items()):
            row_count = sum(allocations[index].prbs * 2 ** allocations[index].numerology for index in indices)
            if row_count > max_rows:
                start_ms = column / 2**column_numerology
                message = (
                    f"numerologies from {numerology} up take {row_count} rows at {start_ms:g} ms; TS 38.101 allows "
                    f"{max_rows}, which are {max_prbs} PRBs, at {scenario.bandwidth_mhz} MHz"
                )
                yield Violation("carrier-prbs", indices, message)


def _check_ue_constraints(scenario: Scenario, indices_by_tb: dict[_TransportBlock, list[int]]) -> Iterator[Violation]:
    """Check the paper's group rule: a UE receives one TB at a time and, without switching, uses one numerology."""
    tb_list_by_ue = defaultdict(list)
    for tb in sorted(indices_by_tb, key=lambda tb: tb.start_ms):
        tb_list_by_ue[tb.ue].append(tb)
    for ue, (first_tb, *later_tb_list) in sorted(tb_list_by_ue.items()):
        last_ending_tb = first_tb
        for tb in later_tb_list:
            if tb.start_ms < last_ending_tb.end_ms:
                indices = sorted([indices_by_tb[last_ending_tb][0], indices_by_tb[tb][0]])
                message = f"UE {ue} receives two transport blocks at {tb.start_ms:g} ms"
                yield Violation("one-block-at-a-time", indices, message)
            if tb.end_ms > last_ending_tb.end_ms:
                last_ending_tb = tb
        if scenario.numerology_switching:
            continue
        for tb in later_tb_list:
            if tb.numerology != first_tb.numerology:
                indices = sorted([indices_by_tb[first_tb][0], indices_by_tb[tb][0]])
                message = f"UE {ue} uses numerologies {first_tb.numerology} and {tb.numerology}, and may not switch"
                yield Violation("one-numerology", indices, message)
                break


def _score_flows(scenario: Scenario, prbs_by_tb: dict[_TransportBlock, int]) -> list[FlowScore]:
    tb_list_by_flow = defaultdict(list)
    for tb in prbs_by_tb:
        tb_list_by_flow[tb.ue, tb.slice].append(tb)
    scores = []
    for ue, slice_index, ue_group, sla, _ in scenario.flows:
        mcs = ue_group.fixed_mcs
        deadline_ms = sla.latency_ms or math.inf
        bits = 0
        total_prbs = 0
        on_time_prbs = 0
        for tb in tb_list_by_flow[ue, slice_index]:
            prb_count = prbs_by_tb[tb]
            total_prbs += prb_count
            if tb.end_ms <= deadline_ms:
                on_time_prbs += prb_count
            if mcs is not None and mcs != NO_MCS:
                re_per_prb = get_window_re_per_prb(scenario, ue_group.channel is not None)
                bits += nr.compute_tbs(mcs, prb_count, ue_group.mcs_table, ue_group.min_layers, re_per_prb)
        demand_bits = Fraction(str(sla.rate_mbps)) * Fraction(str(scenario.window_ms)) * 1000
        required_bits = math.ceil(demand_bits * (1 - _RELATIVE_RATE_ERROR))
        latency_ratio = on_time_prbs / total_prbs if total_prbs else 0.0
        scores.append(
            FlowScore(
                ue=ue,
                slice=slice_index,
                bits=bits,
                throughput_ratio=bits / required_bits,
                latency_ratio=latency_ratio,
                met=bits >= required_bits and latency_ratio == 1,
            )
        )
    return scores
