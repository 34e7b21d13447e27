"""The public interface through which a scheduler allocates one window."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr._utils.errors import InputError
from sb3_nr.scenario.schema import TICKS_PER_MS, Scenario
from sb3_nr.slicing.grid.allocator import (
    MCS_COLUMN,
    book_retx,
    get_available_prbs,
    initialize_grid,
    place_transport_blocks,
    resize_tb,
)
from sb3_nr.slicing.grid.carrier_limits import get_row_limits
from sb3_nr.slicing.grid.flow_status import FlowStatus, create_static_statuses
from sb3_nr.slicing.grid.slot_tree import NODES_PER_MS, NUMEROLOGY_COUNT, count_slots_before, get_node
from sb3_nr.slicing.grid.state import (
    FlowState,
    GridConfig,
    GridState,
    Retransmission,
    SlotState,
    UeState,
    get_retransmissions,
)
from sb3_nr.slicing.grid.tbs_tables import build_tbs_tables, compute_tb_prbs, get_mcs


class Option(NamedTuple):
    """A slot that ends by a flow's deadline, in which the flow can add from 1 to `prbs` PRBs."""

    numerology: int
    slot: int
    prbs: int


class Grid:
    """The resource grid of one window, initially empty. A scheduler is a callable that takes it and calls `place`.

    Flows are indexed as in `scenario.flows`. The grid enforces every constraint, so a scheduler cannot produce an
    invalid schedule. A simulation of consecutive windows passes the arguments after `seed`. The arrays among them have
    one value per flow, and override the scenario's values.

    :param scenario: A scenario with `window_ms`.
    :param seed: The seed of `rng` and of the built-in schedulers.
    :param demand_bits: The bits that each flow requires. A flow that requires none counts as met.
    :param mcs: Each flow's MCS, or -1 if its UE is out of range.
    :param tb_header_bits: The bits of each transport block that do not count for its flow.
    :param max_retx_count: The number of retransmissions that `book_retx` may add.
    """

    def __init__(
        self,
        scenario: Scenario,
        seed: int = 0,
        demand_bits: np.ndarray | None = None,
        mcs: np.ndarray | None = None,
        tb_header_bits: int = 0,
        max_retx_count: int = 0,
    ) -> None:
        flow_table = scenario.flow_table
        if mcs is None:
            scenario.require_fixed_mcs()
            mcs = flow_table.integer_columns[:, MCS_COLUMN]
        demand_bits = flow_table.demand_bits if demand_bits is None else np.array(demand_bits, np.float64)
        self.scenario = scenario
        self.seed = seed
        self._tb_header_bits = tb_header_bits
        # What a built-in scheduler reuses in the next window on this grid, by scheduler.
        self.scheduler_buffers: dict[object, Any] = {}
        self.proof: dict[str, float | bool] = {}  # a solver's bounds, which are added to the schedule's document

        flow_count = len(flow_table.integer_columns)
        ue_count = len(scenario.ue_groups)
        ms_count = ceil_div(scenario.tick_count, TICKS_PER_MS)
        self.state = GridState(
            config=GridConfig.zeros(
                1,
                row_count=scenario.frequency_unit_count,
                tick_count=scenario.tick_count,
                allows_switching=scenario.numerology_switching,
                row_limits=get_row_limits(scenario),
                guard_prbs=scenario.grant_settings.guard_prbs,
            ),
            flows=FlowState.zeros(flow_count),
            ues=UeState.zeros(ue_count),
            slots=SlotState.zeros(NODES_PER_MS * ms_count),
            ue_busy_ticks=np.zeros((ue_count, ms_count), np.uint8),
            tb_prbs=np.zeros((flow_count, NODES_PER_MS * ms_count), np.int16),
            retransmissions=Retransmission.zeros(max_retx_count),
            tbs_tables=build_tbs_tables(flow_table.profiles, tb_header_bits),
        )
        initialize_grid(self.state, flow_table.integer_columns, np.array(mcs, np.int64), demand_bits)

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator that a scheduler should use, so that `seed` reproduces its result."""
        return np.random.default_rng(self.seed)

    @cached_property
    def statuses(self) -> RecordArray[FlowStatus]:
        """Each flow's packet deadlines and predicted channel. A simulation replaces those of a single window."""
        return create_static_statuses(self.state)

    def reset_seed(self, seed: int) -> None:
        """Set `seed`, and restart `rng` from it.

        :param seed: The seed.
        """
        self.seed = seed
        vars(self).pop("rng", None)

    @property
    def flows(self) -> range:
        """The flow indices."""
        return range(len(self.state.flows))

    def missing_bits(self, flow: int) -> int:
        """Return a flow's required bits minus its allocated bits, or 0 if it has them all.

        :param flow: The flow's index.
        """
        record = self.state.flows[flow]
        return max(0, int(record["required_bits"] - record["allocated_bits"]))

    def options(self, flow: int) -> list[Option]:
        """Return the slots before a flow's deadline in which it can add PRBs, ordered by numerology and then by time.

        :param flow: The flow's index.
        """
        deadline_tick = int(self.state.flows[flow]["deadline_tick"])
        available_prbs = np.zeros((NUMEROLOGY_COUNT, deadline_tick), np.int64)
        _fill_available_prbs(self.state, flow, available_prbs)
        numerologies, slots = available_prbs.nonzero()
        prb_counts = available_prbs[numerologies, slots]
        return list(map(Option, numerologies.tolist(), slots.tolist(), prb_counts.tolist(), strict=True))

    def prbs_to_finish(self, flow: int, numerology: int, slot: int) -> int:
        """Return the PRBs that a flow must add in one slot to get its missing bits. They may exceed those available.

        :param flow: The flow's index.
        :param numerology: The slot's numerology.
        :param slot: The slot's index among those of its numerology.
        """
        tbs_table = self.state.tbs_tables[self.state.flows[flow]["mcs_entry"]]
        current_prbs = int(self.state.tb_prbs[flow, self._get_checked_node(flow, numerology, slot)])
        required_tbs_bits = self.missing_bits(flow) + int(tbs_table[current_prbs]["tbs_bits"])
        return max(0, compute_tb_prbs(tbs_table, required_tbs_bits) - current_prbs)

    def place(self, flow: int, numerology: int, slot: int, prbs: int) -> None:
        """Add PRBs to a flow's transport block in a slot. Their rows are assigned after the scheduler returns.

        :param flow: The flow's index.
        :param numerology: The slot's numerology.
        :param slot: The slot's index among those of its numerology.
        :param prbs: The number of PRBs to add.
        :raises InputError: If the allocation would violate a constraint of the grid.
        """
        node = self._get_checked_node(flow, numerology, slot)
        available_prbs = get_available_prbs(self.state, int(flow), node)
        if prbs not in range(available_prbs + 1):
            raise InputError(
                f"cannot place prbs={prbs}: flow {flow} has {available_prbs} available PRBs in slot {slot} of "
                f"numerology {numerology}; `options` lists the slots that have free rows and that its UE can use"
            )
        if prbs:
            resize_tb(self.state, int(flow), node, int(self.state.tb_prbs[flow, node]) + int(prbs))

    def create_empty_copy(self, demand_bits: np.ndarray | None = None) -> Grid:
        """Create an empty grid with the same scenario, seed, MCSs and retransmissions.

        :param demand_bits: The bits that each flow requires. Default: this grid's demands.
        """
        flows = self.state.flows
        retransmissions = get_retransmissions(self.state)
        grid = Grid(
            self.scenario,
            self.seed,
            flows["demand_bits"] if demand_bits is None else demand_bits,
            mcs=get_mcs(flows["mcs_entry"]),
            tb_header_bits=self._tb_header_bits,
            max_retx_count=len(retransmissions),
        )
        for retx in retransmissions:
            book_retx(grid.state, retx["ue_index"], retx["harq_id"], retx["node"], retx["prb_count"])
        if demand_bits is None:
            grid.statuses = self.statuses
        return grid

    def adopt_plan(self, planned_grid: Grid) -> None:
        """Take over the MCSs and the transport blocks of a copy, without any rows that it left unusable.

        :param planned_grid: A result of `create_empty_copy`, which a scheduler has filled.
        """
        for name in ("mcs_entry", "max_bits_per_prb"):
            self.state.flows[name] = planned_grid.state.flows[name]
        place_transport_blocks(self.state, planned_grid.state.tb_prbs)

    def _get_checked_node(self, flow: int, numerology: int, slot: int) -> int:
        """Validate a scheduler's arguments, and return the slot's node."""
        if flow not in self.flows:
            raise InputError(f"flow must be from 0 to {len(self.flows) - 1}, not {flow}")
        if numerology not in self.scenario.allowed_numerologies:
            raise InputError(f"numerology must be one of {list(self.scenario.allowed_numerologies)}, not {numerology}")
        slot_count = count_slots_before(self.scenario.tick_count, int(numerology))
        if slot not in range(slot_count):
            raise InputError(f"slot {slot} is outside the window's {slot_count} slots of numerology {numerology}")
        return get_node(int(numerology), int(slot))


WindowScheduler = Callable[[Grid], object]
"""A window scheduler. It allocates through `Grid.place`, and its return value is not used."""


@kernel
def _fill_available_prbs(state: GridState, flow_index: int, available_prbs: np.ndarray) -> None:
    """Fill `available_prbs[numerology, slot]` for the slots that end by the flow's deadline."""
    for numerology in range(NUMEROLOGY_COUNT):
        for slot_index in range(count_slots_before(state.flows[flow_index].deadline_tick, numerology)):
            node = get_node(numerology, slot_index)
            available_prbs[numerology, slot_index] = get_available_prbs(state, flow_index, node)
