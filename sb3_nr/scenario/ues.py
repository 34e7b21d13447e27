"""The entries of a scenario's `ues`, their slices, and the flows that they expand to."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sb3_nr import nr
from sb3_nr._utils.strict_model import StrictModel
from sb3_nr.link.specs import DEFAULT_RX_ANTENNAS, Channel, Traffic
from sb3_nr.nr.mcs import validate_cqi, validate_mcs
from sb3_nr.nr.qos import FIVE_QIS, QosCharacteristics
from sb3_nr.nr.tbs import MAX_LAYERS

MAX_FLOWS = 4096
NO_MCS = -1  # for CQI 0, which means that the UE is out of range
MAX_REPETITIONS = 16  # the highest numberOfRepetitions-r16 of TS 38.331

Numerologies = Annotated[list[Annotated[int, Field(ge=0, le=3)]], Field(min_length=1, max_length=4)]
Name = Annotated[str, Field(max_length=200)]
TargetBler = Annotated[float, Field(ge=0, le=0.5)]
_Position = Annotated[list[Annotated[float, Field(ge=-1e6, le=1e6)]], Field(min_length=2, max_length=3)]


class Slice(StrictModel):
    """One UE's traffic in one slice and direction, and its service level agreement (SLA)."""

    name: Name | None = None
    """The slice's name. Flows with the same name belong to one slice."""
    direction: Literal["down", "up"] = "down"
    """The direction of the traffic. With `window_ms`, it must be `down`."""
    rate_mbps: float | None = Field(default=None, ge=1e-9, le=1_000_000)
    """The guaranteed bit rate. It is required with `window_ms`."""
    latency_ms: float | None = Field(default=None, gt=0)
    """The packet delay budget. It is required with `window_ms`."""
    reliability: float = Field(default=0.99, gt=0, lt=1)
    """The fraction of packets that must be delivered within `latency_ms`."""
    priority: int = Field(default=50, ge=0, le=127)
    """A lower value is served first when not all SLAs can be met. Window planners do not read it."""
    five_qi: int | None = None
    """The 5QI, which sets the resource type and the defaults of `priority`, `latency_ms` and `reliability`.
    Values: 1 to 9, 65 to 67, 69 to 76, 79, 80, or 82 to 90."""
    target_bler: TargetBler | None = None
    """The slice's target block error rate. A transport block uses the lowest target among its UE's flows with data.
    Default: the carrier's."""
    configured_grant: bool = False
    """Whether the flow has a grant that recurs without a DCI. In the downlink, this is semi-persistent scheduling. It
    is refused with `window_ms`."""
    repetitions: int = Field(default=1, ge=1, le=MAX_REPETITIONS)
    """How often each transmission is sent, without waiting for feedback. It must be 1 with `window_ms`."""
    rlc: Literal["um", "am"] | None = None
    """The RLC mode. With `am`, RLC retransmits what HARQ gives up.
    Default: `um` with a `latency_ms` under 50, a GBR 5QI, 5QI 7 or `max_retransmissions: 0`; else `am`."""
    traffic: Traffic | None = None
    """The packet arrivals. Default: `rate_mbps` as Poisson arrivals, or as one packet in each window."""

    @property
    def qos(self) -> QosCharacteristics | None:
        """The standardized characteristics of `five_qi`, or None without one."""
        return None if self.five_qi is None else FIVE_QIS[self.five_qi]

    @property
    def is_delay_critical(self) -> bool:
        """Whether the slice has a hard deadline: a `latency_ms`, and a delay-critical 5QI or none."""
        return self.latency_ms is not None and (self.qos is None or self.qos.is_delay_critical)

    def scale_load(self, load: float) -> Self:
        """Return a copy with the guaranteed rate and the traffic scaled.

        :param load: The factor on both rates.
        """
        rate_mbps = None if self.rate_mbps is None else self.rate_mbps * load
        traffic = None if self.traffic is None else self.traffic.scale_load(load)
        return self.model_copy(update={"rate_mbps": rate_mbps, "traffic": traffic})

    @model_validator(mode="before")
    @classmethod
    def _apply_five_qi_defaults(cls, fields: Any) -> Any:
        # Input of a wrong type, which includes bool, is left for field validation to report.
        if not isinstance(fields, dict) or type(fields.get("five_qi")) is not int:
            return fields
        five_qi = fields["five_qi"]
        if five_qi not in FIVE_QIS:
            raise ValueError(f"five_qi: must be one of {', '.join(map(str, FIVE_QIS))}, not {five_qi}")
        qos = FIVE_QIS[five_qi]
        defaults: dict[str, float] = {"priority": qos.priority}
        traffic = fields.get("traffic")
        is_full_buffer = isinstance(traffic, dict | Traffic) and dict(traffic).get("pattern") == "full-buffer"
        if not is_full_buffer:  # a full buffer has no packets to which a delay budget could apply
            defaults["latency_ms"] = qos.delay_budget_ms
            defaults["reliability"] = qos.reliability
        return defaults | fields

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.traffic is None and self.rate_mbps is None:
            raise ValueError("give its traffic or its rate_mbps")
        if self.latency_ms is None:
            self.require_defaults(("reliability",), "needs latency_ms: it is the fraction of packets delivered in time")
        if self.traffic and self.traffic.is_full_buffer:
            self.require_defaults(("configured_grant",), "is sized to the traffic, so it cannot be `full-buffer`")
            if self.rate_mbps is None:
                self.require_defaults(("latency_ms",), "does not apply to `full-buffer` traffic, which has no packets")
        return self


class UEGroup(StrictModel):
    """UEs with the same configuration. Their fading and packet arrivals are independent."""

    name: Name | None = None
    """The group's name, by which `--group` selects it."""
    count: int = Field(default=1, ge=1, le=MAX_FLOWS)
    """The number of UEs, in all cells together."""
    count_per_cell: int | None = Field(default=None, ge=1, le=MAX_FLOWS)
    """The number of UEs that each cell serves, in place of `count`."""
    mcs: int | None = None
    """A fixed MCS index. Without a `channel`, the link never changes or fails. Values: an index of `mcs_table`."""
    cqi: int | None = None
    """A fixed CQI, in place of `mcs`. A single window needs one of the two. Values: 0 to 15."""
    mcs_table: int = Field(default=1, ge=1, le=3)
    """The MCS and CQI tables of TS 38.214: 1 has up to 64QAM, 2 has up to 256QAM, and 3 has low code rates."""
    layers: int | Literal["auto"] = 1
    """The rank, which is at most `channel.rx_antennas`. With `auto`, which needs `gnb_array`, each CSI report selects
    it.
    Values: 1 to 4, or `auto`. Default: 1, or `auto` with `gnb_array`."""
    numerologies: Numerologies | None = None
    """With `window_ms`, the numerologies that these UEs may use.
    Values: a list of integers from 0 to 3. Default: all of the window."""
    numerology: int | None = Field(default=None, ge=0, le=3)
    """The numerology of the UEs' active bandwidth part, which the standard must list for the carrier. A layout allows
    only the carrier's.
    Default: the carrier's."""
    channel: Channel | None = None
    """The UEs' radio channel."""
    positions_m: list[_Position] | None = None
    """In a layout, the positions of the first UEs. The other UEs are dropped at random.
    Values: a list of `[x, y]` or `[x, y, height]`, up to `count`."""
    slices: list[Slice] = Field(default=[], max_length=MAX_FLOWS)
    """The slices of each UE. Give either this key or `traffic`."""
    traffic: Traffic | None = None
    """A shorthand for a single best-effort slice, which is named like the group."""

    @property
    def fixed_mcs(self) -> int | None:
        """The MCS that `mcs` or a constant CQI determines: NO_MCS for CQI 0, and None if neither is given."""
        if self.mcs is not None:
            return self.mcs
        cqi = self.cqi
        if cqi is None and self.channel is not None:
            cqi = self.channel.cqi
        if cqi is None:
            return None
        mcs = nr.map_cqi_to_mcs(cqi, self.mcs_table)
        return NO_MCS if mcs is None else mcs

    @property
    def min_layers(self) -> int:
        """The fixed rank, or 1 with `auto`."""
        return 1 if self.layers == "auto" else self.layers

    @property
    def rx_antenna_count(self) -> int:
        """The receive antennas of each link, also if there is no `channel`."""
        return self.channel.rx_antennas if self.channel else max(DEFAULT_RX_ANTENNAS, self.min_layers)

    @property
    def diversity_order(self) -> int:
        """The independent branches of each layer. A zero-forcing receiver spends one antenna on each other layer."""
        return self.rx_antenna_count - self.min_layers + 1

    @property
    def flows_per_ue(self) -> int:
        """The number of flows of each UE: one for each slice, or one for `traffic`."""
        return len(self.slices) or 1

    def scale_load(self, load: float) -> Self:
        """Return a copy with all guaranteed rates and all traffic scaled.

        :param load: The factor on the rates.
        """
        traffic = None if self.traffic is None else self.traffic.scale_load(load)
        return self.model_copy(update={"slices": [sla.scale_load(load) for sla in self.slices], "traffic": traffic})

    @field_validator("layers", mode="before")
    @classmethod
    def _validate_layers(cls, layers: Any) -> Any:
        if layers != "auto" and not (type(layers) is int and 1 <= layers <= MAX_LAYERS):
            raise ValueError(f"must be `auto` or a whole number from 1 to {MAX_LAYERS}, not {layers!r:.60}")
        return layers

    @field_validator("channel")
    @classmethod
    def _apply_rx_antennas_default(cls, channel: Channel | None, info: ValidationInfo) -> Channel | None:
        if channel is None:
            return None
        layers = info.data.get("layers")  # None if it is invalid
        return channel.apply_defaults(rx_antennas=max(DEFAULT_RX_ANTENNAS, layers if isinstance(layers, int) else 1))

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.count_per_cell is not None:
            self.require_defaults(("count",), "does not apply together with count_per_cell: give only one of them")
            self.require_defaults(("positions_m",), "needs `count`, not count_per_cell: a position determines its cell")
        if self.min_layers > self.rx_antenna_count:
            raise ValueError(
                f"layers={self.layers} needs at least as many receive antennas, "
                f"but channel.rx_antennas is {self.rx_antenna_count}"
            )
        if self.mcs is not None and self.cqi is not None:
            raise ValueError(f"give mcs or cqi, not both (mcs={self.mcs}, cqi={self.cqi})")
        if self.mcs is not None:
            validate_mcs(self.mcs, self.mcs_table)
        if self.cqi is not None:
            validate_cqi(self.cqi)
        if bool(self.slices) == (self.traffic is not None):
            raise ValueError("give either slices, or traffic for one best-effort slice")
        return self


class Flow(NamedTuple):
    """One slice of one UE in one direction. The slicing paper calls it a virtual UE."""

    ue: int  # the UE's index in the scenario
    slice: int  # the slice's index within the UE
    group: UEGroup
    sla: Slice
    index_in_group: int  # the UE's index within `group`

    @property
    def slice_name(self) -> str:
        """The name of the slice, which defaults to one made from its index."""
        return self.sla.name or f"slice {self.slice}"

    @property
    def latency_ms(self) -> float:
        """The packet delay budget, or infinity if the flow has none."""
        return self.sla.latency_ms or math.inf

    @property
    def rate_mbps(self) -> float:
        """The guaranteed bit rate, or 0 if the flow has none."""
        return self.sla.rate_mbps or 0.0
