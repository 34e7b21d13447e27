"""OCUDU's scheduler metrics message: the keys that the observation reads."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, Field

from sb3_nr.nr.mcs import MAX_CQI

DEFAULT_REPORT_PERIOD_MS = 1000  # OCUDU's `du_report_period`
NO_CQI = -1

_MAX_AMOUNT = 1e15  # keeps sums and quotients finite
_MAX_MCS = 31
_MAX_RANK = 8

_Amount = Annotated[float, Field(ge=0, le=_MAX_AMOUNT, strict=True)]
_Mcs = Annotated[float, Field(ge=0, le=_MAX_MCS, strict=True)]
_Rank = Annotated[float, Field(ge=0, le=_MAX_RANK, strict=True)]


class UeMetrics(BaseModel):
    """An entry of `ue_list`: one UE in one period, over all its bearers. Other keys are ignored."""

    rnti: int
    ue: int | None = None  # the DU's index of the UE
    pci: int | None = None
    cqi: float = Field(default=NO_CQI, ge=NO_CQI, le=MAX_CQI)  # the rounded mean
    dl_brate: _Amount  # acknowledged MAC bits per second
    ul_brate: _Amount
    dl_bs: _Amount  # the bytes that wait at the end of the period
    bsr: _Amount  # the same in the uplink, by the latest buffer status report
    dl_mcs: _Mcs = 0  # the rounded mean
    ul_mcs: _Mcs = 0
    dl_ri: _Rank = 1  # the mean rank
    ul_ri: _Rank = 1
    dl_nof_ok: _Amount = 0  # HARQ ACKs
    dl_nof_nok: _Amount = 0  # HARQ NACKs
    ul_nof_ok: _Amount = 0
    ul_nof_nok: _Amount = 0


class CellMetrics(BaseModel):
    """An entry of `cells`."""

    ue_list: list[UeMetrics] = []  # absent if the cell has no UEs


class MetricsMessage(BaseModel):
    """The scheduler's report on one period."""

    cells: list[CellMetrics]
    timestamp: datetime | None = None  # in UTC, without a zone

    @property
    def ues(self) -> list[UeMetrics]:
        """The UEs of all cells."""
        return [ue for cell in self.cells for ue in cell.ue_list]
