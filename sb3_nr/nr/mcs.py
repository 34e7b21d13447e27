"""The MCS and CQI tables of TS 38.214, and the mapping from a CQI to an MCS."""

from typing import NamedTuple

import numpy as np

from sb3_nr._utils.errors import InputError

MAX_CQI = 15
_MODULATION_ORDERS = (2, 4, 6, 8)  # QPSK, 16QAM, 64QAM and 256QAM


class McsEntry(NamedTuple):
    """One entry of an MCS or CQI table."""

    modulation_order: int  # Qm, in bits per symbol
    code_rate_x1024: float  # R * 1024: a multiple of 0.5, so products with it are exact

    @property
    def bits_per_re(self) -> float:
        """The spectral efficiency, in bits per resource element."""
        return self.modulation_order * self.code_rate_x1024 / 1024


def _build_table(*code_rates_by_modulation: tuple[float, ...]) -> tuple[McsEntry, ...]:
    """Build a table from the values of R * 1024 for QPSK, 16QAM, 64QAM and, if the table has it, 256QAM."""
    return tuple(
        McsEntry(modulation_order, code_rate_x1024)
        for modulation_order, code_rates in zip(_MODULATION_ORDERS, code_rates_by_modulation, strict=False)
        for code_rate_x1024 in code_rates
    )


# TS 38.214 Tables 5.1.3.1-1 to -3, by table number and then by MCS. The reserved indices have no code rate and are
# omitted.
MCS_TABLES = {
    1: _build_table(
        (120, 157, 193, 251, 308, 379, 449, 526, 602, 679),
        (340, 378, 434, 490, 553, 616, 658),
        (438, 466, 517, 567, 616, 666, 719, 772, 822, 873, 910, 948),
    ),
    2: _build_table(
        (120, 193, 308, 449, 602),
        (378, 434, 490, 553, 616, 658),
        (466, 517, 567, 616, 666, 719, 772, 822, 873),
        (682.5, 711, 754, 797, 841, 885, 916.5, 948),
    ),
    3: _build_table(
        (30, 40, 50, 64, 78, 99, 120, 157, 193, 251, 308, 379, 449, 526, 602),
        (340, 378, 434, 490, 553, 616),
        (438, 466, 517, 567, 616, 666, 719, 772),
    ),
}

# TS 38.214 Tables 5.2.2.1-2 to -4, by table number and then by CQI - 1.
CQI_TABLES = {
    1: _build_table((78, 120, 193, 308, 449, 602), (378, 490, 616), (466, 567, 666, 772, 873, 948)),
    2: _build_table((78, 193, 449), (378, 490, 616), (466, 567, 666, 772, 873), (711, 797, 885, 948)),
    3: _build_table((30, 50, 78, 120, 193, 308, 449, 602), (378, 490, 616), (466, 567, 666, 772)),
}


def get_mcs_table(mcs_table: int) -> tuple[McsEntry, ...]:
    """Return the entries of an MCS table, or raise `InputError` if there is no such table.

    :param mcs_table: The number of the table, 1 to 3.
    """
    if mcs_table not in MCS_TABLES:
        raise InputError(f"mcs_table: must be 1, 2 or 3, not {mcs_table}")
    return MCS_TABLES[mcs_table]


def validate_mcs(mcs: int, mcs_table: int) -> None:
    """Raise `InputError` unless the table has an entry for this MCS.

    :param mcs: The MCS index.
    :param mcs_table: The number of the MCS table.
    """
    entry_count = len(get_mcs_table(mcs_table))
    if not 0 <= mcs < entry_count:
        raise InputError(f"mcs: table {mcs_table} allows 0 to {entry_count - 1}, not {mcs}")


def validate_cqi(cqi: int) -> None:
    """Raise `InputError` unless a CQI is 0 to 15.

    :param cqi: The CQI index.
    """
    if not 0 <= cqi <= MAX_CQI:
        raise InputError(f"cqi: must be 0 to {MAX_CQI}, not {cqi}")


def get_mcs_entry(mcs: int, mcs_table: int = 1) -> McsEntry:
    """Return the modulation order and code rate of an MCS.

    :param mcs: The MCS index.
    :param mcs_table: The number of the MCS table.
    """
    validate_mcs(mcs, mcs_table)
    return MCS_TABLES[mcs_table][mcs]


def map_cqi_to_mcs(cqi: int, mcs_table: int = 1) -> int | None:
    """Return the highest MCS whose spectral efficiency does not exceed that of a CQI.

    The standard leaves this mapping to the scheduler. CQI 1 of tables 1 and 2 is below every MCS, and maps to MCS 0.

    :param cqi: The CQI index, 0 to 15.
    :param mcs_table: The number of the MCS table and of the corresponding CQI table.
    :return: The MCS index, or None for CQI 0 (out of range).
    """
    entries = get_mcs_table(mcs_table)
    validate_cqi(cqi)
    if cqi == 0:
        return None
    cqi_efficiency = CQI_TABLES[mcs_table][cqi - 1].bits_per_re
    return max((mcs for mcs, entry in enumerate(entries) if entry.bits_per_re <= cqi_efficiency), default=0)


def get_cqi_efficiencies(table: int) -> np.ndarray:
    """Return the spectral efficiency of CQIs 0 to 15, in bits per resource element (TS 38.214 5.2.2.1).

    :param table: The number of the CQI table.
    """
    return np.array([0.0, *(entry.bits_per_re for entry in CQI_TABLES[table])])
