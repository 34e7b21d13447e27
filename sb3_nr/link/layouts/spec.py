"""The `layout` entry of a scenario."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, Strict, model_validator

from sb3_nr._utils.strict_model import OptionalCsvPath, StrictModel
from sb3_nr.nr.carrier import FREQUENCY_RANGES_GHZ, TYPICAL_CARRIERS_GHZ, find_frequency_range

MAX_CELLS = 64
MAX_COORDINATE_M = 100_000
# The hexagonal clusters that tile the plane, by site count N = i^2 + i j + j^2. The shift parameters (i, j) are the
# offset from one cluster to the next, in inter-site distances along two axes that are 60 degrees apart.
CLUSTER_SHIFTS = {1: (1, 0), 3: (1, 1), 7: (2, 1), 19: (3, 2)}

_Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE_M, le=MAX_COORDINATE_M)]
_Position = Annotated[tuple[_Coordinate, _Coordinate], Strict(False)]
_Length = Annotated[float, Field(ge=1, le=MAX_COORDINATE_M)]

# The keys that a `coupling_loss` file replaces
_GEOMETRY_KEYS = (
    "sites",
    "site_positions_m",
    "sectors",
    "site_distance_m",
    "site_height_m",
    "downtilt_deg",
    "hall_m",
    "indoor_share",
    "high_loss_share",
    "car_speed_kmh",
    "min_distance_m",
    "ue_height_m",
    "shadowing",
)


class Deployment(NamedTuple):
    """The parameters of a layout with all defaults resolved. A `Layout` key overrides the field of the same name."""

    sites: int
    sectors: int
    site_distance_m: float
    site_height_m: float
    downtilt_deg: float
    carrier_ghz: float
    power_dbm_per_mhz: float
    min_distance_m: float  # the minimum 2D distance between a dropped UE and a site
    ue_height_m: float  # above the floor
    indoor_share: float
    high_loss_share: float = 0.5


class SiteGrid(NamedTuple):
    """The rectangular grid of sites in the middle of a hall. Each field is a pair for the x and y axes."""

    site_counts: tuple[int, int]
    spacing_m: tuple[float, float]
    hall_m: tuple[float, float]


# The calibration scenarios of TR 38.901 Tables 7.8-1 and 7.8-7.
_URBAN_MACRO = Deployment(
    sites=19,
    sectors=3,
    site_distance_m=500,
    site_height_m=25,
    downtilt_deg=12,
    carrier_ghz=6,
    power_dbm_per_mhz=49 - 10 * math.log10(20),  # 49 dBm over 20 MHz
    min_distance_m=35,
    ue_height_m=1.5,
    indoor_share=0.8,
)
_URBAN_MICRO = _URBAN_MACRO._replace(
    site_distance_m=200,
    site_height_m=10,
    power_dbm_per_mhz=44 - 10 * math.log10(20),  # 44 dBm over 20 MHz
    min_distance_m=10,
)
_INDOOR_HOTSPOT = Deployment(
    sites=12,
    sectors=3,
    site_distance_m=20,
    site_height_m=3,
    downtilt_deg=20,
    carrier_ghz=6,
    power_dbm_per_mhz=24 - 10 * math.log10(20),  # 24 dBm over 20 MHz
    min_distance_m=0,
    ue_height_m=1,
    indoor_share=0,
)
_SPARSE_FACTORY = Deployment(
    sites=18,
    sectors=1,
    site_distance_m=50,
    site_height_m=8,
    downtilt_deg=20,
    carrier_ghz=3.5,
    power_dbm_per_mhz=30 - 10 * math.log10(100),  # 30 dBm over 100 MHz
    min_distance_m=1,
    ue_height_m=1.5,
    indoor_share=0,
)
_DEFAULT_DEPLOYMENTS = {
    "uma": _URBAN_MACRO,
    "umi": _URBAN_MICRO,
    "inh": _INDOOR_HOTSPOT,
    "inf-sh": _SPARSE_FACTORY,
    "inf-dh": _SPARSE_FACTORY._replace(site_distance_m=20),
    None: _URBAN_MACRO._replace(sectors=1, carrier_ghz=TYPICAL_CARRIERS_GHZ[1]),  # with `coupling_loss`
}
# The median coupling loss to the serving cell in those scenarios (3GPP R1-165974 and R1-1909704). Both factories have
# the same power, and the sparse one has the higher losses.
_MEDIAN_LOSSES_DB = {"uma": 120.3, "umi": 112.3, "inf-sh": 69.0, "inh": 59.3}


class Layout(StrictModel):
    """The sites and their propagation model. A key that is None takes its value from the calibration scenario."""

    model: Literal["uma", "umi", "inh", "inf-sh", "inf-dh"] | None = None
    """The deployment and propagation model of TR 38.901. Give either this key or `coupling_loss`."""
    coupling_loss: OptionalCsvPath = None
    """A CSV file of losses in dB, with a row for each position and a column for each cell.
    Values: a path, relative to the scenario file."""
    sites: int | None = Field(default=None, ge=1, le=MAX_CELLS)
    """The number of sites. The outdoor grids have 1, 3, 7 or 19. A layout has at most 64 cells.
    Default: the model's."""
    site_positions_m: Annotated[tuple[_Position, ...], Strict(False), Field(min_length=1)] | None = None
    """The positions of the sites, which replace the model's grid and disable wrap-around.
    Values: a list of `[x, y]`, within 100 km of the origin."""
    sectors: Literal[1, 3] | None = None
    """The cells of a site: one with an isotropic antenna, or three with sector antennas. Default: the model's."""
    site_distance_m: float | None = Field(default=None, ge=5, le=5000)
    """The distance between neighbouring sites. Default: the model's."""
    hall_m: Annotated[tuple[_Length, _Length], Strict(False)] | None = None
    """The size of an indoor model's hall.
    Values: `[x, y]`, each from 1 to 100,000. Default: it grows with the sites."""
    site_height_m: float | None = Field(default=None, ge=1.5, le=150)
    """The height of the sites' antennas. Default: the model's."""
    downtilt_deg: float | None = Field(default=None, ge=0, le=60)
    """The downtilt of the sector antennas. It needs `sectors: 3`. Default: the model's."""
    carrier_ghz: float | None = Field(default=None, ge=0.5, le=100)
    """The carrier frequency, which must suit the bandwidth and the numerology.
    Values: 0.5 to 7.125, or 24.25 to 71. Default: the model's, or 28 in frequency range 2."""
    power_dbm: float | None = Field(default=None, ge=-30, le=80)
    """A cell's total transmit power. Default: the model's power per MHz, times the bandwidth. With
    `coupling_loss`, that of the model whose losses are closest to the file's."""
    indoor_share: float | None = Field(default=None, ge=0, le=1)
    """In `uma` and `umi`, the fraction of the UEs that are indoors. Default: 0.8."""
    high_loss_share: float | None = Field(default=None, ge=0, le=1)
    """The fraction of the indoor UEs whose building has a high penetration loss. Default: 0.5."""
    car_speed_kmh: float | None = Field(default=None, ge=0, le=500)
    """In `uma` and `umi`, puts the outdoor UEs into cars with this speed. A car's loss has a mean of 9 dB and a
    standard deviation of 5 dB (TR 38.901 7.4.3.2)."""
    min_distance_m: float | None = Field(default=None, ge=0, le=1000)
    """The minimum distance on the ground between a dropped UE and a site. Default: the model's."""
    ue_height_m: float | None = Field(default=None, ge=0.1, le=50)
    """The height of a dropped UE above the ground or its floor. Default: the model's."""
    shadowing: bool = True
    """Whether the losses include the log-normal terms. Line of sight is sampled in either case."""
    ue_noise_figure_db: float = Field(default=9.0, ge=0, le=30)
    """The noise figure of a UE, over a thermal noise of -174 dBm/Hz."""
    cell_noise_figure_db: float = Field(default=5.0, ge=0, le=30)
    """The noise figure of a cell."""
    uplink_p0_dbm: float = Field(default=-80.0, ge=-202, le=24)
    """P0 of the open-loop power control (TS 38.213 7.1.1). A UE transmits P0 + alpha x its coupling loss in each 180
    kHz, and at most 23 dBm in all."""
    uplink_alpha: float = Field(default=0.8, ge=0, le=1)
    """The factor alpha of that power control."""

    @property
    def propagation_model(self) -> str:
        """The `model` of a layout without `coupling_loss`."""
        assert self.model is not None
        return self.model

    @property
    def is_outdoor(self) -> bool:
        """Whether the sites are outdoors on a hexagonal grid, as opposed to indoors in a hall."""
        return self.model in ("uma", "umi")

    @property
    def file_losses_db(self) -> np.ndarray:
        """The content of the `coupling_loss` file, indexed by [position, cell]."""
        from sb3_nr.link.layouts.coupling_loss import read_coupling_losses  # imports pandas

        assert self.coupling_loss is not None
        return read_coupling_losses(self.coupling_loss)

    @property
    def power_model(self) -> str:
        """The model that gives the default power: `model`, or the one whose median loss is closest to the file's."""
        if self.model is not None:
            return self.model
        from sb3_nr.link.layouts.coupling_loss import NO_SIGNAL_LOSS_DB  # imports pandas

        serving_losses_db = self.file_losses_db.min(axis=1)
        # A ray tracer's grid also has positions without any signal, such as those inside walls.
        covered_losses_db = serving_losses_db[serving_losses_db < NO_SIGNAL_LOSS_DB]
        median_loss_db = np.median(covered_losses_db) if len(covered_losses_db) else NO_SIGNAL_LOSS_DB
        return min(_MEDIAN_LOSSES_DB, key=lambda model: abs(_MEDIAN_LOSSES_DB[model] - median_loss_db))

    @property
    def wall_margins(self) -> tuple[float, float]:
        """The distances from a hall's outer sites to its walls along x and y, in site spacings.

        They are those of TR 38.901 Figure 7.2-1 and Table 7.8-7.
        """
        return 0.5, 0.75 if self.model == "inh" else 0.5

    @property
    def site_grid(self) -> SiteGrid:
        """The sites of an indoor model without `site_positions_m`."""
        site_count = self.deployment.sites
        distance_m = self.deployment.site_distance_m
        x_margin, y_margin = self.wall_margins
        grids = []
        for row_count in range(1, site_count + 1):
            column_count, remainder = divmod(site_count, row_count)
            if remainder:
                continue
            # The size of the hall, in site spacings
            x_size = column_count - 1 + 2 * x_margin
            y_size = row_count - 1 + 2 * y_margin
            hall_m = self.hall_m or (x_size * distance_m, y_size * distance_m)
            grids.append(SiteGrid((column_count, row_count), (hall_m[0] / x_size, hall_m[1] / y_size), hall_m))
        if self.hall_m is None:
            # The squarest grid that has at least 1.5 times as many columns as rows
            max_row_count = max(1, math.isqrt(2 * site_count // 3))
            return [grid for grid in grids if grid.site_counts[1] <= max_row_count][-1]
        grid = max(grids, key=lambda grid: min(grid.spacing_m))
        return grid if self.site_distance_m is None else grid._replace(spacing_m=(distance_m, distance_m))

    @property
    def deployment(self) -> Deployment:
        """The model's calibration scenario, overridden by the keys that are given."""
        overrides = {key: getattr(self, key) for key in Deployment._fields if getattr(self, key, None) is not None}
        if self.site_positions_m is not None:
            overrides["sites"] = len(self.site_positions_m)
        if self.coupling_loss is not None:
            overrides["sites"] = self.file_losses_db.shape[1]
        return _DEFAULT_DEPLOYMENTS[self.model]._replace(**overrides)

    @property
    def cell_count(self) -> int:
        """The number of cells over all sites."""
        return self.deployment.sites * self.deployment.sectors

    def compute_cell_power_dbm(self, bandwidth_mhz: float) -> float:
        """Compute a cell's total transmit power.

        :param bandwidth_mhz: The channel bandwidth, to which the default power is proportional.
        """
        if self.power_dbm is not None:
            return self.power_dbm
        return _DEFAULT_DEPLOYMENTS[self.power_model].power_dbm_per_mhz + 10 * math.log10(bandwidth_mhz)

    def require_in_hall(self, key: str, positions_m: Iterable[Sequence[float]]) -> None:
        """Raise `ValueError` if `hall_m` is given and a position lies outside it.

        :param key: The name of the positions in the message.
        :param positions_m: The positions, each starting with x and y.
        """
        if self.hall_m is None:
            return
        length_m, width_m = self.hall_m
        for x_m, y_m, *_ in positions_m:
            if not (0 <= x_m <= length_m and 0 <= y_m <= width_m):
                raise ValueError(
                    f"{key}: [{x_m:g}, {y_m:g}] lies outside the hall from [0, 0] to hall_m=[{length_m:g}, {width_m:g}]"
                )

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if (self.model is None) == (self.coupling_loss is None):
            raise ValueError("give exactly one of model and coupling_loss")
        if self.coupling_loss is not None:
            self.require_defaults(_GEOMETRY_KEYS, "does not apply together with coupling_loss, which has all losses")
            if self.cell_count > MAX_CELLS:
                raise ValueError(
                    f"{self.coupling_loss}: has {self.cell_count:,} columns of losses, one for each cell, "
                    f"and a layout has at most {MAX_CELLS} cells"
                )
        if find_frequency_range(self.deployment.carrier_ghz) is None:
            ranges = " and ".join(f"{min_ghz:g} to {max_ghz:g}" for min_ghz, max_ghz in FREQUENCY_RANGES_GHZ.values())
            raise ValueError(f"carrier_ghz: the frequency ranges of NR are {ranges} GHz, not {self.carrier_ghz:g}")
        if self.site_positions_m is not None and self.sites not in (None, len(self.site_positions_m)):
            raise ValueError(f"sites is {self.sites}, but site_positions_m lists {len(self.site_positions_m)}")
        if self.is_outdoor and self.site_positions_m is None and self.deployment.sites not in CLUSTER_SHIFTS:
            raise ValueError(f"{self.model} wraps around 1, 3, 7 or 19 sites; for {self.sites}, give site_positions_m")
        if self.cell_count > MAX_CELLS:
            raise ValueError(f"a layout has at most {MAX_CELLS} cells, and sites x sectors is {self.cell_count}")
        if (self.indoor_share, self.high_loss_share) != (None, None) and not self.is_outdoor:
            raise ValueError(f"indoor_share and high_loss_share apply only to uma and umi, not to {self.model}")
        if not self.is_outdoor:
            self.require_defaults(("car_speed_kmh",), f"applies only to uma and umi, not to {self.model}")
        if self.downtilt_deg is not None and self.deployment.sectors == 1:
            raise ValueError("downtilt_deg needs `sectors: 3`: the antenna of a single-sector site is isotropic")
        if self.hall_m is not None:
            self._validate_hall()
        return self

    def _validate_hall(self) -> None:
        if self.is_outdoor:
            raise ValueError(f"hall_m applies only to inh, inf-sh and inf-dh, not to {self.model}")
        if self.site_positions_m is not None:
            self.require_defaults(("site_distance_m",), "does not apply together with hall_m and site_positions_m")
            self.require_in_hall("site_positions_m", self.site_positions_m)
            return
        grid = self.site_grid
        if any((count - 1) * spacing_m > size_m for count, spacing_m, size_m in zip(*grid, strict=True)):
            raise ValueError(
                f"{self.deployment.sites} sites with site_distance_m={self.site_distance_m:g} do not fit into "
                f"hall_m=[{grid.hall_m[0]:g}, {grid.hall_m[1]:g}]"
            )
