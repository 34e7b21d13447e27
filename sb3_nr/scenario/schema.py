"""The schema of a scenario: a carrier, its link settings and its UEs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationInfo, field_validator, model_validator

from sb3_nr import nr
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.strict_model import StrictModel
from sb3_nr.link.layouts.reuse import FrequencyReuse
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.mimo.spec import UE_TRANSMIT_ANTENNA_COUNT, GnbArray
from sb3_nr.link.specs import DEFAULT_BUFFER_BYTES, MAX_PACKET_BYTES, MAX_RATE_MBPS, Traffic
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT, TYPICAL_CARRIERS_GHZ
from sb3_nr.nr.pdcch import MAX_CORESET_SYMBOLS
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.nr.tdd import DL
from sb3_nr.scenario.dtx import Dtx
from sb3_nr.scenario.frequency import apply_carrier_default, apply_frequency_range_default
from sb3_nr.scenario.grant_settings import GrantSettings, get_window_re_per_prb, resolve_grant_settings
from sb3_nr.scenario.ues import MAX_FLOWS, NO_MCS, Flow, Name, Numerologies, Slice, TargetBler, UEGroup
from sb3_nr.scenario.validation import MAX_LISTED_NAMES, MAX_UES, validate_scenario

MAX_WINDOW_MS = 20
TICKS_PER_MS = 8  # a tick is the shortest slot, that of numerology 3
DEFAULT_SPECIAL_SLOT = (10, 2, 2)  # downlink, guard and uplink symbols
_MIN_BUFFERED_WINDOWS = 4  # the default traffic's buffer holds the data of at least this many windows

_GrantSymbols = Annotated[
    list[Annotated[int, Field(ge=2, le=SYMBOLS_PER_SLOT)]], Field(min_length=1, max_length=SYMBOLS_PER_SLOT)
]


class Quota(StrictModel):
    """A slice's ratios of each slot's PRBs, in percent (TS 28.541 4.3.36)."""

    dedicated: float = Field(default=0, ge=0, le=100)
    """The percentage that is reserved for the slice, even when it has no data."""
    min: float | None = Field(default=None, ge=0, le=100)
    """The percentage that the slice is guaranteed while it has data, including `dedicated`. Default: `dedicated`."""
    max: float = Field(default=100, ge=0, le=100)
    """The highest percentage that the slice may use."""

    @property
    def guaranteed(self) -> float:
        """The value of `min`, which defaults to `dedicated`."""
        return self.dedicated if self.min is None else self.min

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if not self.dedicated <= self.guaranteed <= self.max:
            raise ValueError(
                f"needs dedicated <= min <= max, not {self.dedicated:g}, {self.guaranteed:g}, {self.max:g}"
            )
        return self


@dataclass(frozen=True, eq=False)
class FlowTable:
    """The flows of a window as arrays, for compiled code."""

    # [flow, column]. The columns are the UE index, the slice index, the index into `profiles`, the MCS, the bit mask
    # of the allowed numerologies, and the deadline in ticks.
    integer_columns: np.ndarray
    demand_bits: np.ndarray  # [flow]: the guaranteed rate times the window, not rounded
    profiles: tuple[tuple[int, int, int], ...]  # the distinct values of (mcs_table, layers, re_per_prb)
    has_fixed_mcs: bool  # whether every UE has one


class Scenario(StrictModel):
    """A cell or a layout of cells, and its UEs. `docs/reference/scenario-keys.md` is generated from the keys.

    With `window_ms` it is planned window by window over mixed numerologies. Otherwise it is scheduled slot by slot.
    """

    kind: Literal["slicing", "cell"]
    """The type of the scenario. Default: `slicing` with `window_ms`, else `cell`."""
    name: Name | None = None
    """The scenario's name in reports."""
    bandwidth_mhz: int
    """The carrier's channel bandwidth. Values: those of TS 38.101-1 and -2, from 5 to 400."""
    frequency_range: int | None = Field(default=None, ge=1, le=2)
    """The NR frequency range. Default: that of `layout.carrier_ghz`, else 1 up to 100 MHz and 2 above."""
    re_per_prb: int | None = Field(default=None, ge=1, le=168)
    """The resource elements for data in a PRB of a whole slot. The standard counts at most 156.
    Default: 156 - 12 x `coreset_symbols` in the downlink, and 144 in the uplink."""
    cqi_period_slots: int = Field(default=10, ge=1, le=640)
    """The period of a UE's CSI reports."""
    cqi_delay_slots: int = Field(default=4, ge=0, le=640)
    """The age of a CSI report when it reaches the gNB."""
    target_bler: TargetBler = 0.1
    """The target block error rate of first transmissions, where the scheduler selects no MCS. With 0, no transport
    block fails."""
    outer_loop_step_db: float = Field(default=0.25, ge=0, le=3)
    """The step of the outer-loop link adaptation on a NACK. With 0, the outer loop is off."""
    implementation_loss_db: float | None = Field(default=None, ge=0, le=10)
    """How much more SNR a receiver needs than an ideal one. Default: 1.5."""
    harq_delay_slots: int = Field(default=4, ge=1, le=64)
    """The minimum delay before a retransmission. It is refused with a `processing_capability`."""
    max_retransmissions: int = Field(default=3, ge=0, le=16)
    """The number of retransmissions after which HARQ gives up a transport block."""
    discard_late: bool = False
    """Whether packets that can no longer meet their deadline are dropped, under every scheduler."""
    l2_headers: bool | None = None
    """Whether PDCP, RLC and MAC headers take bits. Default: true, or false with `window_ms`."""
    guard_prbs: int | None = Field(default=None, ge=0, le=16)
    """The PRBs of the wider spacing that stay empty between grants of different numerologies.
    Default: 1, or 0 with `window_ms`."""
    dtx: Dtx | None = None
    """A fixed cycle of activity and sleep."""

    # The keys of window-by-window planning.
    window_ms: float | None = Field(default=None, gt=0, le=MAX_WINDOW_MS)
    """The length of a planning window, which must hold at least one slot."""
    numerologies: Numerologies | None = None
    """The numerologies of the window, of which the standard must list one for the carrier.
    Values: a list of integers from 0 to 3. Default: those that the standard lists."""
    numerology_switching: bool = False
    """Whether a UE may change its numerology within a window."""

    # The keys of slot-by-slot scheduling.
    numerology: int | None = Field(default=None, ge=0, le=3)
    """The carrier's numerology, which the standard must list for it. Default: required without `window_ms`."""
    tdd: Annotated[str, Field(max_length=160)] | None = None
    """The TDD pattern, such as `DDDSU`. Without it, each direction has a carrier of its own.
    Values: up to 160 of the letters D, S and U."""
    special_slot: list[Annotated[int, Field(ge=0)]] = Field(
        default=list(DEFAULT_SPECIAL_SLOT), min_length=3, max_length=3
    )
    """The downlink, guard and uplink symbols of an S slot. The two directions need a guard symbol between them.
    Values: three integers that add up to 14."""
    layout: Layout | None = None
    """The sites and the propagation model of several cells."""
    gnb_array: GnbArray | None = None
    """Each cell's antenna array. It needs a `layout`."""
    frequency_reuse: FrequencyReuse | None = None
    """A fixed division of the carrier among the cells. It needs a `layout` of at least 2 cells."""
    quotas: dict[str, Quota] = Field(default={})
    """The PRB quota of each slice, by the slice's name. The minima of a direction add up to at most 100."""
    rbg_configuration: int = Field(default=1, ge=1, le=3)
    """The column of TS 38.214 Table 5.1.2.2.1-1 that sets the size of resource block groups (RBGs)."""
    cqi_report: Literal["group", "wideband"] = "group"
    """With `group`, a CSI report has a CQI for each sub-band. With `wideband`, it has one for the carrier."""
    max_ues_per_slot: int = Field(default=16, ge=1, le=MAX_UES)
    """The most UEs that get a DCI in one slot and direction. Configured grants do not count."""
    sr_period_slots: int = Field(default=10, ge=1, le=640)
    """The period of a UE's opportunities for a scheduling request."""
    k2_slots: int = Field(default=2, ge=0, le=32)
    """The minimum delay from an uplink grant to its data. It is refused with a `processing_capability`."""
    resource_allocation: Literal["dynamic", "type1"] = "dynamic"
    """With `dynamic`, a downlink grant is whole RBGs or one run of PRBs. With `type1`, it is always one run."""
    coreset_symbols: int | None = Field(default=None, ge=1, le=MAX_CORESET_SYMBOLS)
    """The length of the CORESET, which is at most `pdcch_period_symbols`. Default: the fewest that give 16 CCEs."""
    pdcch_period_symbols: int = SYMBOLS_PER_SLOT
    """The period of the PDCCH monitoring occasions. A value below 14 gives mini-slots. Values: 1, 2, 4, 7 or 14."""
    grant_symbols: _GrantSymbols | None = None
    """The lengths that a grant may have. A length of 14 is the rest of the slot.
    Values: a list of integers from 2 to 14. Default: `[14]`, or `[2, 4, 7, 14]` with mini-slots."""
    preemption: bool = False
    """Whether a downlink mini-slot may overwrite a running grant. It needs mini-slots."""
    processing_capability: int | None = Field(default=None, ge=1, le=2)
    """The UE capability whose processing times N1 and N2 set the timing. Frequency range 2 has only capability 1.
    Default: none without mini-slots; with them 2, or 1 in frequency range 2."""

    ues: list[UEGroup] = Field(min_length=1, max_length=MAX_FLOWS)
    """The groups of UEs. Together they have at most 4,096 flows and, without `window_ms`, at most 1,024 UEs."""

    @cached_property
    def allowed_numerologies(self) -> tuple[int, ...]:
        """The numerologies of a window, in ascending order, or else the carrier's alone."""
        if self.numerology is not None:
            return (self.numerology,)
        standard_numerologies = nr.get_carrier_numerologies(self.bandwidth_mhz, self.frequency_range)
        return tuple(sorted(set(self.numerologies or standard_numerologies)))

    @cached_property
    def grant_settings(self) -> GrantSettings:
        """The keys that shape the grants, with their defaults applied."""
        return resolve_grant_settings(self)

    @property
    def slot_ms(self) -> float:
        """The slot duration of the carrier's numerology, or of a window's lowest one."""
        return nr.get_slot_duration_ms(self.allowed_numerologies[0])

    @property
    def step_ms(self) -> float:
        """The interval between scheduling decisions: a window or a slot."""
        return self.window_ms or self.slot_ms

    @property
    def resolved_frequency_range(self) -> int:
        """The `frequency_range`, or else that of the bandwidth."""
        return self.frequency_range or nr.get_default_frequency_range(self.bandwidth_mhz)

    @property
    def cell_count(self) -> int:
        """The number of cells, which is 1 without a layout."""
        return self.layout.cell_count if self.layout else 1

    @property
    def carrier_ghz(self) -> float:
        """The carrier frequency: that of the layout, or a typical one for the frequency range."""
        if self.layout:
            return self.layout.deployment.carrier_ghz
        return TYPICAL_CARRIERS_GHZ[self.resolved_frequency_range]

    @cached_property
    def frequency_unit_count(self) -> int:
        """The size of the carrier in frequency units of 180 kHz, the width of a PRB of numerology 0.

        Each is one row of the grid in `sb3_nr.slicing`.
        """
        standard_numerologies = nr.get_carrier_numerologies(self.bandwidth_mhz, self.frequency_range)
        for numerology in self.allowed_numerologies:
            if numerology in standard_numerologies:
                return nr.get_carrier_prb_count(self.bandwidth_mhz, numerology, self.frequency_range) << numerology
        raise ValueError(
            f"numerologies: must include one of {list(standard_numerologies)}, which the standard lists for "
            f"{self.bandwidth_mhz} MHz, not only {list(self.allowed_numerologies)}"
        )

    @cached_property
    def column_count(self) -> int:
        """The length of a window, in slots of its highest numerology."""
        return math.floor(self.step_ms * 2 ** self.allowed_numerologies[-1])

    @cached_property
    def tick_count(self) -> int:
        """The length of a window, in slots of numerology 3."""
        return self.column_count * (TICKS_PER_MS >> self.allowed_numerologies[-1])

    @cached_property
    def ue_groups(self) -> tuple[UEGroup, ...]:
        """The UE group of each UE, by UE index."""
        return tuple(group for group in self.ues for _ in range(self.count_ues(group)))

    @cached_property
    def flows(self) -> tuple[Flow, ...]:
        """All flows, ordered by UE and then by slice. Results list flows in this order."""
        flows = []
        ue_index = 0
        for group_index, group in enumerate(self.ues):
            slices = group.slices or [Slice(name=group.name or f"ues[{group_index}]", traffic=group.traffic)]
            for index_in_group in range(self.count_ues(group)):
                for slice_index, sla in enumerate(slices):
                    flows.append(Flow(ue_index, slice_index, group, sla, index_in_group))
                ue_index += 1
        return tuple(flows)

    @cached_property
    def slice_names(self) -> tuple[str, ...]:
        """The distinct slice names, in order of appearance. Flows with the same name belong to one slice."""
        return tuple(dict.fromkeys(flow.slice_name for flow in self.flows))

    @cached_property
    def flow_table(self) -> FlowTable:
        """The flows as arrays, for the window planners."""
        profile_indices: dict[tuple[int, int, int], int] = {}
        rows = []
        for flow in self.flows:
            group = flow.group
            profile = (group.mcs_table, group.min_layers, get_window_re_per_prb(self, group.channel is not None))
            profile_index = profile_indices.setdefault(profile, len(profile_indices))
            mcs = NO_MCS if group.fixed_mcs is None else group.fixed_mcs
            numerology_mask = sum(1 << numerology for numerology in self.get_numerologies(group))
            deadline_ticks = math.floor(min(flow.latency_ms * TICKS_PER_MS, self.tick_count))
            rows.append((flow.ue, flow.slice, profile_index, mcs, numerology_mask, deadline_ticks))
        return FlowTable(
            integer_columns=np.array(rows),
            demand_bits=np.array([flow.rate_mbps for flow in self.flows]) * self.step_ms * 1000,
            profiles=tuple(profile_indices),
            has_fixed_mcs=all(group.fixed_mcs is not None for group in self.ues),
        )

    def count_ues(self, group: UEGroup) -> int:
        """Return the number of UEs of an entry of `ues`, in all cells together.

        :param group: An entry of `ues`.
        """
        return group.count if group.count_per_cell is None else group.count_per_cell * self.cell_count

    def get_numerologies(self, group: UEGroup) -> tuple[int, ...]:
        """Return the cell's numerologies that a UE group may use, in ascending order.

        :param group: An entry of `ues`.
        """
        group_numerologies = group.numerologies or nr.NUMEROLOGIES
        return tuple(numerology for numerology in self.allowed_numerologies if numerology in group_numerologies)

    def get_bwp_numerology(self, group: UEGroup) -> int:
        """Return the numerology of a UE group's active bandwidth part, in a scenario without a window.

        :param group: An entry of `ues`.
        """
        return self.allowed_numerologies[0] if group.numerology is None else group.numerology

    def get_ranks(self, group: UEGroup, direction: int) -> range:
        """Return the numbers of layers that a UE group's links may have. Those of the downlink include the uplink's.

        :param group: An entry of `ues`.
        :param direction: DL or UL.
        """
        max_layers = group.min_layers
        if self.gnb_array and group.layers == "auto":
            limit = MAX_LAYERS if direction == DL else UE_TRANSMIT_ANTENNA_COUNT
            max_layers = min(group.rx_antenna_count, self.gnb_array.port_count, limit)
        return range(group.min_layers, max_layers + 1)

    def get_prb_count(self, numerology: int) -> int:
        """Return the size of the carrier in PRBs of a numerology, or raise `InputError` if the standard lists none.

        :param numerology: The numerology.
        """
        return nr.get_carrier_prb_count(self.bandwidth_mhz, numerology, self.frequency_range)

    def require_fixed_mcs(self) -> None:
        """Raise `InputError` unless every UE has a fixed MCS, which planning a single window requires."""
        if not self.flow_table.has_fixed_mcs:
            raise InputError(
                "ues: a single window needs an mcs or cqi for each UE; a UE with only a channel needs `simulate`"
            )

    def get_traffic(self, sla: Slice) -> Traffic:
        """Return a slice's traffic.

        A slice without `traffic` offers its guaranteed rate: as one packet in each window, or as Poisson arrivals if
        the scenario has no window.

        :param sla: A slice of one of the scenario's flows.
        """
        if sla.traffic is not None:
            return sla.traffic
        rate_mbps = sla.rate_mbps or 0
        if self.window_ms is None:
            return Traffic(rate_mbps=min(rate_mbps, MAX_RATE_MBPS))
        window_bits = math.ceil(round(rate_mbps * self.window_ms * 1000, 6))  # `round` removes floating-point error
        packet_bits = min(max(window_bits, 1), 8 * MAX_PACKET_BYTES)
        return Traffic(
            rate_mbps=min(packet_bits / self.window_ms / 1000, MAX_RATE_MBPS),
            packet_bytes=packet_bits / 8,
            pattern="periodic",
            buffer_bytes=max(DEFAULT_BUFFER_BYTES, _MIN_BUFFERED_WINDOWS * packet_bits // 8),
        )

    def scale_load(self, load: float) -> Self:
        """Return a copy with all guaranteed rates and all traffic scaled.

        :param load: The factor on the rates.
        """
        return self.model_copy(update={"ues": [group.scale_load(load) for group in self.ues]})

    def find_group_index(self, group: str | int | None) -> int:
        """Return the index of an entry of `ues`, or raise `InputError` unless exactly one matches.

        :param group: The entry's name or index. None matches every entry, so it suffices if there is only one.
        """
        matches = [group_index for group_index, entry in enumerate(self.ues) if group is None or entry.name == group]
        if not matches:
            matches = [group_index for group_index in range(len(self.ues)) if str(group_index) == str(group)]
        if len(matches) != 1:
            choices = ", ".join(
                f"{group_index} ({entry.name or 'no name'})"
                for group_index, entry in enumerate(self.ues[:MAX_LISTED_NAMES])
            )
            raise InputError(f"group: must name one entry of `ues`, by name or position: {choices}")
        return matches[0]

    def get_max_count(self, group_index: int) -> int:
        """Return the highest count that `with_count` accepts, which keeps the scenario within its UE and flow limits.

        :param group_index: The index of the entry.
        """
        group = self.ues[group_index]
        max_added_ues = (MAX_FLOWS - len(self.flows)) // group.flows_per_ue
        if self.window_ms is None:
            max_added_ues = min(max_added_ues, MAX_UES - len(self.ue_groups))
        max_ue_count = self.count_ues(group) + max_added_ues
        return max_ue_count if group.count_per_cell is None else max_ue_count // self.cell_count

    def with_count(self, group_index: int, count: int) -> Self:
        """Return a copy in which one entry of `ues` has another `count`, or `count_per_cell` if it has that key.

        :param group_index: The index of the entry.
        :param count: The key's new value. Any `positions_m` beyond it are removed.
        """
        groups = list(self.ues)
        group = groups[group_index]
        key = "count" if group.count_per_cell is None else "count_per_cell"
        max_count = self.get_max_count(group_index)
        if not 1 <= count <= max_count:
            raise InputError(f"{key}: this entry of `ues` allows 1 to {max_count:,}, not {count}")
        positions_m = group.positions_m[:count] if group.positions_m else None
        groups[group_index] = group.model_copy(update={key: count, "positions_m": positions_m})
        return self.model_copy(update={"ues": groups})

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("window_ms") is None:
            return {"kind": "cell"} | apply_frequency_range_default(fields)
        return {"kind": "slicing"} | fields

    @field_validator("layout")
    @classmethod
    def _apply_carrier_default(cls, layout: Layout | None, info: ValidationInfo) -> Layout | None:
        if layout is None or "bandwidth_mhz" not in info.data:  # `info.data` lacks the keys that are invalid
            return layout
        default_range = nr.get_default_frequency_range(info.data["bandwidth_mhz"])
        return apply_carrier_default(layout, info.data.get("frequency_range") or default_range)

    @field_validator("ues")
    @classmethod
    def _apply_layers_default(cls, groups: list[UEGroup], info: ValidationInfo) -> list[UEGroup]:
        layers = "auto" if info.data.get("gnb_array") else 1
        return [group if group.layers == layers else group.apply_defaults(layers=layers) for group in groups]

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        validate_scenario(self)
        if self.window_ms is not None:
            _ = self.flow_table  # cached at load time, so that the first decision is as fast as later ones
        return self
