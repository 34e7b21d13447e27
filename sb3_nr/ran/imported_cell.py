"""The settings of a cell from any stack's config, and the conversions that the stacks share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sb3_nr._utils.errors import InputError
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.ran.config_section import ConfigSection
from sb3_nr.ran.protocol import SliceId

# The operating bands of TS 38.104 Tables 5.2-1 and 5.2-2.
FIRST_FR2_BAND = 257
TDD_BANDS = frozenset((34, 38, 39, 40, 41, 46, 48, 50, 51, 53, 54, 77, 78, 79, 90, 96, 101, 102, 104, *range(257, 264)))

_MAX_TDD_PERIOD_SLOTS = 320  # maxNrofSlots of TS 38.331


class TddPattern(NamedTuple):
    """A TDD-UL-DL-Pattern of TS 38.331, with its period in slots."""

    period_slots: int
    dl_slots: int
    dl_symbols: int
    ul_slots: int
    ul_symbols: int


@dataclass
class ImportedCell:
    """What a gNB's config says of one cell.

    :param scenario_keys: The top-level keys of its scenario, without `quotas` and `ues`.
    :param ue_keys: The keys of each entry of `ues`.
    :param slices: The scenario's quota of each slice, which is empty if the config sets none.
    :param notes: A sentence for each setting that was approximated or left out.
    """

    scenario_keys: dict[str, Any] = field(default_factory=dict)
    ue_keys: dict[str, Any] = field(default_factory=dict)
    slices: dict[SliceId, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def set_tdd(self, patterns: Sequence[TddPattern], source: str) -> None:
        """Set `tdd` and `special_slot` (TS 38.213 11.1).

        :param patterns: The first pattern, and the second if there is one.
        :param source: Their location in the config.
        """
        slot_types = ""
        special_slots = []  # the DL and UL symbols of each slot that is neither D nor U
        for pattern in patterns:
            special_count = pattern.period_slots - pattern.dl_slots - pattern.ul_slots
            symbol_count = pattern.dl_symbols + pattern.ul_symbols
            if symbol_count > SYMBOLS_PER_SLOT * special_count or pattern.period_slots > _MAX_TDD_PERIOD_SLOTS:
                raise InputError(
                    f"{source}: the slots and symbols must fit a period of at most {_MAX_TDD_PERIOD_SLOTS} slots, "
                    f"but they are {pattern._asdict()}"
                )
            slot_types += "D" * pattern.dl_slots + "S" * special_count + "U" * pattern.ul_slots
            for slot_index in range(special_count):
                is_first = slot_index == 0
                is_last = slot_index == special_count - 1
                special_slots.append((pattern.dl_symbols if is_first else 0, pattern.ul_symbols if is_last else 0))
        self.scenario_keys["tdd"] = slot_types
        if not special_slots:
            return
        dl_symbols, ul_symbols = (sum(counts) // len(special_slots) for counts in zip(*special_slots, strict=True))
        self.scenario_keys["special_slot"] = [dl_symbols, SYMBOLS_PER_SLOT - dl_symbols - ul_symbols, ul_symbols]
        if len(set(special_slots)) > 1:
            self.notes.append(
                f"{source}: its special slots differ, with {special_slots} downlink and uplink symbols. "
                "`special_slot` is their mean, rounded down."
            )

    def select_dl_value[Value](self, name: str, dl_value: Value, ul_value: Value) -> Value:
        """Return the downlink's value of a key that a scenario has once, and note if the uplink's differs.

        :param name: The scenario's key.
        :param dl_value: The value that the config gives the downlink.
        :param ul_value: That of the uplink.
        """
        if dl_value != ul_value:
            self.notes.append(f"`{name}` is the downlink's, {dl_value}. The uplink's is {ul_value}.")
        return dl_value

    def add_unread_keys(self, section: ConfigSection, ignored_keys: Sequence[str] = ()) -> None:
        """Note the keys of a section that were not read.

        :param section: A section with radio settings.
        :param ignored_keys: Keys that are not radio settings, such as identities and addresses.
        """
        keys = [key for key in dict.fromkeys(section.iterate_unread_keys()) if key.split(".")[0] not in ignored_keys]
        if keys:
            self.notes.append(f"Not carried over from {section.path}: {', '.join(keys)}.")

    def select_cell[Cell](self, cells: Sequence[Cell], cell_index: int) -> Cell:
        """Return one of a config's cells, and note if there are others.

        :param cells: The cells.
        :param cell_index: The index of the requested one.
        """
        if not 0 <= cell_index < len(cells):
            raise InputError(f"the cell index must be 0 to {len(cells) - 1} for this config, not {cell_index}")
        if len(cells) > 1:
            self.notes.append(f"This is cell {cell_index} of {len(cells)}. `--cell` selects another.")
        return cells[cell_index]
