"""The `gnb_array` entry of a scenario."""

from typing import Self

from pydantic import Field, model_validator

from sb3_nr._utils.strict_model import StrictModel

MAX_PORTS = 64
UE_TRANSMIT_ANTENNA_COUNT = 2  # as in TR 37.910's uplink SU-MIMO, unless a fixed rank needs more
_MAX_DEFAULT_PORTS = 32  # of the Type I codebook (TS 38.214 Table 5.2.2.2.1-2)
_MAX_ELEMENTS_PER_SIDE = 64


class GnbArray(StrictModel):
    """Each cell's uniform rectangular array: (M, N, P; Mp, Np) in the notation of TR 37.910."""

    rows: int = Field(ge=1, le=_MAX_ELEMENTS_PER_SIDE)
    """The rows of elements in one polarization."""
    columns: int = Field(ge=1, le=_MAX_ELEMENTS_PER_SIDE)
    """The columns of elements in one polarization."""
    polarizations: int = Field(default=2, ge=1, le=2)
    """The number of polarizations. One is vertical, and two are slanted by +45 and -45 degrees."""
    port_rows: int | None = Field(default=None, ge=1, le=_MAX_ELEMENTS_PER_SIDE)
    """The rows of ports, which must divide `rows`. Default: the most that give at most 32 ports."""
    port_columns: int | None = Field(default=None, ge=1, le=_MAX_ELEMENTS_PER_SIDE)
    """The columns of ports, which must divide `columns`. An array has at most 64 ports. Default: `columns`."""
    row_spacing: float = Field(default=0.5, ge=0.25, le=2)
    """The distance between two rows of elements, in wavelengths."""
    column_spacing: float = Field(default=0.5, ge=0.25, le=2)
    """The distance between two columns of elements, in wavelengths."""

    @property
    def port_shape(self) -> tuple[int, int]:
        """The rows and the columns of ports in one polarization, with the defaults applied."""
        port_columns = self.port_columns or self.columns
        max_port_rows = max(_MAX_DEFAULT_PORTS // (self.polarizations * port_columns), 1)
        divisors = (count for count in range(max_port_rows, 0, -1) if self.rows % count == 0)
        return self.port_rows or next(divisors), port_columns

    @property
    def port_count(self) -> int:
        """The number of antenna ports."""
        port_rows, port_columns = self.port_shape
        return self.polarizations * port_rows * port_columns

    @model_validator(mode="after")
    def _validate_ports(self) -> Self:
        for key, port_count in zip(("rows", "columns"), self.port_shape, strict=True):
            if getattr(self, key) % port_count:
                raise ValueError(f"port_{key}: must divide {key}={getattr(self, key)}, which {port_count} does not")
        if self.port_count > MAX_PORTS:
            raise ValueError(
                f"polarizations x port_rows x port_columns is {self.port_count} ports, and the limit is {MAX_PORTS}"
            )
        return self
