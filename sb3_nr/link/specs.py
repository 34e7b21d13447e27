"""The `channel` and `traffic` entries of a scenario. Imports neither pandas nor numba."""

import math
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sb3_nr._utils.errors import InputError
from sb3_nr.link.trace_spec import TraceSpec

MAX_RATE_MBPS = 100_000
MAX_PACKET_BYTES = 100_000_000
DEFAULT_BUFFER_BYTES = 10**6
DEFAULT_RX_ANTENNAS = 2
_MAX_BUFFER_BYTES = 10**9
MAX_ANTENNAS = 16
_MAX_REPLAY_SPEED = 1_000_000
_MAX_PERIOD_MS = 86_400_000  # one day
_SPEED_OF_LIGHT_KMH = 1.079_252_849e9
_FTP_FILE_BYTES = 500_000  # 3GPP's FTP model 3
_MIN_BUFFERED_FRAMES = 20  # the default buffer holds at least this many XR frames or FTP files


class Channel(TraceSpec):
    """One UE's channel. Its level is a mean SNR, a fixed CQI or a trace; in a layout, the geometry sets the level."""

    snr_db: float | None = Field(default=None, ge=-30, le=60)
    """The mean SNR of each layer after the antennas are combined."""
    cqi: int | None = Field(default=None, ge=0, le=15)
    """A constant CQI. A UE at CQI 0 is not served."""
    uplink_snr_db: float | None = Field(default=None, ge=-30, le=60)
    """The mean SNR of the uplink, whatever the number of PRBs. Default: that of the downlink."""
    fading: Literal["rayleigh", "none"] | None = None
    """The fast fading around the mean level. With `gnb_array`, `none` leaves only the direct ray.
    Default: `none` with `cqi` or `trace`, else `rayleigh`."""
    doppler_hz: float = Field(default=10.0, ge=0, le=5000)
    """The maximum Doppler shift. The limit is 2,000 Hz at 15 kHz, and doubles with each numerology."""
    speed_kmh: float | None = Field(default=None, ge=0, le=500)
    """The UE's speed, in place of `doppler_hz`. It is converted at the layout's carrier frequency, or else at 3.5 GHz
    (28 GHz in frequency range 2)."""
    delay_spread_ns: float = Field(default=300.0, ge=0, le=10_000)
    """The RMS delay spread. The limit is 9,375 ns at 15 kHz, and halves with each numerology. It is refused with
    `gnb_array`."""
    rx_antennas: int = Field(default=DEFAULT_RX_ANTENNAS, ge=1, le=MAX_ANTENNAS)
    """The receive antennas in both directions. With `gnb_array`, they are those of the UE alone.
    Default: the greater of 2 and `layers`."""

    @property
    def has_level(self) -> bool:
        """Whether one of `snr_db`, `cqi` and `trace` is given."""
        return (self.snr_db, self.cqi, self.trace) != (None, None, None)

    @property
    def has_fading(self) -> bool:
        """Whether the channel has Rayleigh fading, explicitly or by default."""
        if self.fading is None:
            return self.cqi is None and self.trace is None
        return self.fading == "rayleigh"

    def compute_max_doppler_hz(self, carrier_ghz: float) -> float:
        """Compute the maximum Doppler shift from `speed_kmh`, or return `doppler_hz` if no speed is given.

        :param carrier_ghz: The carrier frequency.
        """
        if self.speed_kmh is None:
            return self.doppler_hz
        return 1e9 * carrier_ghz * self.speed_kmh / _SPEED_OF_LIGHT_KMH

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        level_keys = [key for key in ("snr_db", "cqi", "trace") if getattr(self, key) is not None]
        if len(level_keys) > 1:
            raise ValueError(f"give exactly one of snr_db, cqi and trace, not {' and '.join(level_keys)}")
        if not self.has_fading:
            self.require_defaults(("doppler_hz", "speed_kmh", "delay_spread_ns"), "needs `fading: rayleigh`")
        if self.speed_kmh is not None:
            self.require_defaults(("doppler_hz",), "follows from speed_kmh: give only one of them")
        return self


class Traffic(TraceSpec):
    """The packet arrivals of one flow, and the size of its buffer."""

    rate_mbps: float | None = Field(default=None, ge=0, le=MAX_RATE_MBPS)
    """The long-run mean rate."""
    period_ms: float | None = Field(default=None, ge=0.001, le=_MAX_PERIOD_MS)
    """The interval between the packets of periodic traffic, in place of `rate_mbps`. A load factor divides it."""
    packet_bytes: float = Field(default=1500.0, ge=0.125, le=MAX_PACKET_BYTES)
    """The size of every packet. It may be fractional: 6.25 is 50 bits. Default: 1,500, or 500,000 for `ftp`."""
    pattern: Literal["poisson", "periodic", "bursty", "xr", "ftp", "full-buffer"] = "poisson"
    """The arrival process. Default: `periodic` with `period_ms`, else `poisson`."""
    on_ms: float = Field(default=20.0, ge=0.1, le=1e6)
    """For `bursty`, the mean length of a burst."""
    off_ms: float = Field(default=80.0, ge=0.1, le=1e6)
    """For `bursty`, the mean time between bursts."""
    fps: float = Field(default=60.0, ge=1, le=1000)
    """For `xr`, the frames per second."""
    source: str | None = None
    """Keep only the packets of a capture that have this source address."""
    destination: str | None = None
    """Keep only the packets of a capture that have this destination address."""
    speed: float = Field(default=1.0, gt=0, le=_MAX_REPLAY_SPEED)
    """The replay speed of a capture, relative to real time. A load factor multiplies it."""
    buffer_bytes: int | None = Field(default=None, ge=1, le=_MAX_BUFFER_BYTES)
    """The size of the flow's buffer. Default: 1,000,000, or 20 frames or files if that is more."""

    @property
    def is_full_buffer(self) -> bool:
        """Whether the flow always has data to send."""
        return self.pattern == "full-buffer"

    @property
    def offered_mbps(self) -> float | None:
        """The mean rate that `rate_mbps` or `period_ms` gives, or None for a trace or a full buffer."""
        if self.period_ms is None:
            return self.rate_mbps
        return self.packet_bits / self.period_ms / 1000

    @property
    def packet_bits(self) -> int:
        """The size of a packet, or for `xr` the mean size of a frame."""
        if self.pattern == "xr":
            return max(round(1e6 * (self.rate_mbps or 0) / self.fps), 1)
        return max(round(8 * self.packet_bytes), 1)

    @property
    def buffer_bits(self) -> int:
        """The size of the buffer. The default is 1 MB, or 20 XR frames or FTP files if that is more."""
        if self.buffer_bytes is not None:
            return 8 * self.buffer_bytes
        if self.pattern in ("xr", "ftp"):
            return max(8 * DEFAULT_BUFFER_BYTES, _MIN_BUFFERED_FRAMES * self.packet_bits)
        return 8 * DEFAULT_BUFFER_BYTES

    @property
    def max_load(self) -> float:
        """The highest factor that `scale_load` accepts, less a margin for rounding errors."""
        _, value, max_value = self._get_scalable_key()
        return max_value / (value or 1e-9) * (1 - 1e-9)

    @property
    def _max_rate_mbps(self) -> int:
        """The limit on `rate_mbps`. For `xr`, it also keeps the mean frame within MAX_PACKET_BYTES."""
        if self.pattern == "xr":
            return min(MAX_RATE_MBPS, math.floor(8e-6 * MAX_PACKET_BYTES * self.fps))
        return MAX_RATE_MBPS

    def scale_load(self, load: float) -> Traffic:
        """Return this traffic at a multiple of its rate: more packets, larger XR frames, or a faster replay.

        :param load: The factor on the rate.
        """
        if self.is_full_buffer or load == 1:
            return self
        key, value, max_value = self._get_scalable_key()
        scaled_value = load * value
        if scaled_value > max_value:
            raise InputError(
                f"a load of {load:g} makes a flow's {key} {scaled_value:,.0f}, and the limit is {max_value:,}"
            )
        # The copy is not validated: frames may outgrow their buffer, and are then dropped in the simulation.
        update = {key: scaled_value, "period_ms": None}
        return self.model_construct(self.model_fields_set | {key}, **dict(self) | update)

    def _get_scalable_key(self) -> tuple[str, float, int]:
        """Return the key that a load multiplies, its value and its maximum. A `period_ms` is scaled as a rate."""
        if self.offered_mbps is None:
            return "speed", self.speed, _MAX_REPLAY_SPEED
        return "rate_mbps", self.offered_mbps, self._max_rate_mbps

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("period_ms") is not None:
            return {"pattern": "periodic"} | fields
        if fields.get("pattern") == "ftp":
            return {"packet_bytes": _FTP_FILE_BYTES} | fields
        return fields

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.pattern != "periodic":
            self.require_defaults(("period_ms",), f"makes periodic traffic, not `pattern: {self.pattern}`")
        if self.is_full_buffer:
            self.require_defaults(("rate_mbps", "trace", "packet_bytes"), "does not apply to `pattern: full-buffer`")
        elif sum(value is not None for value in (self.rate_mbps, self.period_ms, self.trace)) != 1:
            raise ValueError("give exactly one of rate_mbps and trace, or period_ms in place of rate_mbps")
        if self.trace is not None:
            self.require_defaults(("packet_bytes", "pattern"), "does not apply to a trace")
        else:
            self.require_defaults(("source", "destination", "speed"), "applies only to a trace")
        if self.pattern != "bursty":
            self.require_defaults(("on_ms", "off_ms"), "needs `pattern: bursty`")
        if self.pattern == "xr":
            self.require_defaults(("packet_bytes",), "does not apply to `pattern: xr`: a frame is rate_mbps / fps")
        else:
            self.require_defaults(("fps",), "needs `pattern: xr`")
        if (self.offered_mbps or 0) > MAX_RATE_MBPS:
            raise ValueError(
                f"packet_bytes={self.packet_bytes:g} with period_ms={self.period_ms:g} is more than the limit of "
                f"{MAX_RATE_MBPS:,} Mbit/s"
            )
        if (self.rate_mbps or 0) > self._max_rate_mbps:
            raise ValueError(
                f"rate_mbps={self.rate_mbps:g} at fps={self.fps:g} makes frames larger than the limit of "
                f"{MAX_PACKET_BYTES:,} bytes"
            )
        if self.offered_mbps is not None and self.packet_bits > self.buffer_bits:
            raise ValueError(
                f"a packet of {self.packet_bits / 8:g} bytes never fits into buffer_bytes = {self.buffer_bits // 8}"
            )
        return self
