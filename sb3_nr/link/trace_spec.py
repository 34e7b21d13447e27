"""The scenario keys that control how a recorded trace is read and replayed. Imports neither pandas nor numba."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sb3_nr._utils.strict_model import OptionalCsvPath, StrictModel

TimeUnit = Literal["s", "ms", "us", "ns", "days"]
GapMode = Literal["until-next", "since-previous"]


class CsvOptions(StrictModel):
    """The options for parsing a recorded CSV file. A column is given by its name or by its 1-based position."""

    time_column: str | int | None = None
    """The column of the times. Values: a name, or an index from 1. Default: detected."""
    value_column: str | int | None = None
    """The column of the CQIs, SNRs or packet sizes. With two indices, the file needs no header.
    Values: a name, or an index from 1. Default: detected."""
    time_unit: TimeUnit | None = None
    """The unit of the times. Default: from a row of units, the column's name or an epoch time, else `s`."""
    snr_unit: Literal["db", "linear"] | None = None
    """The unit of the SNRs. Default: from the column's name or the file's format, else `db`."""
    gaps: GapMode | None = None
    """If set, the time column holds the interval until the next row or since the previous one, not timestamps."""
    delimiter: str | None = Field(default=None, pattern='^[^"\r\n]$')
    """The field separator. A space matches any run of spaces.
    Values: one character. Default: a comma, semicolon, tab or vertical bar."""
    where: dict[str, str | int] | None = None
    """Keep only the rows in which each of these columns has the given value.
    Values: a mapping, such as `{IMSI: 1002}`."""
    both_directions: bool = False
    """Treat all rows as one direction, even if they appear to contain both downlink and uplink."""
    one_series: bool = False
    """Treat all rows as one series, even if a column appears to separate several UEs, carriers or flows."""


class TraceSpec(CsvOptions):
    """The keys that `Channel` and `Traffic` share, since either can replay a recorded CSV file."""

    trace: OptionalCsvPath = None
    """The CSV file: a log of CQIs or SNRs for a channel, or a packet capture for traffic.
    Values: a path, relative to the scenario file."""
    trace_kind: Literal["cqi", "snr"] | None = None
    """The quantity in a channel's log. Default: detected from the column names, with CQI preferred."""
    start_s: float = Field(default=0.0, ge=0, le=1e7)
    """The trace time at which the replay starts."""
    stagger_s: float = Field(default=0.0, ge=0, le=1e7)
    """How much later in the trace each further UE of the group starts. With 0, all replay the same rows at once."""

    def get_replay_start_s(self, index_in_group: int) -> float:
        """Return the trace time at which a UE's replay starts.

        :param index_in_group: The UE's index within its UE group.
        """
        return self.start_s + index_in_group * self.stagger_s

    @model_validator(mode="after")
    def _validate_trace_keys(self) -> Self:
        if self.trace is None:
            self.require_defaults(tuple(TraceSpec.model_fields), "applies only to a trace")
        return self
