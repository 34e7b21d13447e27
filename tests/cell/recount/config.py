"""A scenario document with its defaults applied, and the standard's tables. Times are in ticks."""

import math

from sb3_nr import nr

SYMBOLS_PER_SLOT = 14
SUBCARRIERS_PER_PRB = 12
REGS_PER_CCE = 6  # a REG is one PRB in one symbol
MAX_NUMEROLOGY = 3
TICKS_PER_MS = SYMBOLS_PER_SLOT << MAX_NUMEROLOGY  # a tick is the shortest symbol

# In symbols, by processing capability and numerology: TS 38.214 Tables 5.3-1 and 5.3-2, and 6.4-1 and 6.4-2.
N1_SYMBOLS = {1: (8, 10, 17, 20), 2: (3, 4.5, 9)}
N2_SYMBOLS = {1: (10, 12, 23, 36), 2: (5, 5.5, 11)}


def get_symbol_ticks(numerology):
    return 1 << (MAX_NUMEROLOGY - numerology)


def get_slot_ticks(numerology):
    return SYMBOLS_PER_SLOT * get_symbol_ticks(numerology)


def convert_to_ticks(time_ms):
    return round(time_ms * TICKS_PER_MS, 6)  # the rounding removes floating-point error


def get_direction(sla):
    return sla.get("direction", "down")


def is_full_buffer(sla):
    return sla["traffic"].get("pattern") == "full-buffer"


class Config:
    """The keys of a scenario document. A link is a pair of a UE index and a direction."""

    def __init__(self, document):
        self.document = document
        self.has_window = "window_ms" in document
        self.numerology = document.get("numerology")
        self.ue_entries = [entry for entry in document["ues"] for _ in range(entry.get("count", 1))]
        self.ue_numerologies = {entry.get("numerology", self.numerology) for entry in self.ue_entries}
        self.flows = [(ue, sla) for ue, entry in enumerate(self.ue_entries) for sla in entry["slices"]]
        self.slices_by_link = {}
        for ue, sla in self.flows:
            self.slices_by_link.setdefault((ue, get_direction(sla)), []).append(sla)

        self.pdcch_period_symbols = document.get("pdcch_period_symbols", SYMBOLS_PER_SLOT)
        self.has_mini_slots = self.pdcch_period_symbols < SYMBOLS_PER_SLOT
        self.grant_symbols = document.get("grant_symbols", [2, 4, 7, 14] if self.has_mini_slots else [14])
        is_fr2 = document.get("frequency_range") == 2
        default_capability = (1 if is_fr2 else 2) if self.has_mini_slots else None
        self.processing_capability = document.get("processing_capability", default_capability)
        self.has_l2_headers = document.get("l2_headers", not self.has_window)
        self.guard_prbs = document.get("guard_prbs", 0 if self.has_window else 1)
        self.max_tx_count = 1 + document.get("max_retransmissions", 3)
        if not self.has_window:
            self.coreset_symbols = document.get("coreset_symbols") or self._compute_default_coreset_symbols()
            self._tdd_symbols = self._list_tdd_symbols()

    def get_prb_count(self, numerology):
        if self.has_window:  # a window's grid has the PRBs of its lowest numerology
            return self.get_unit_count() >> numerology
        return self._get_standard_prb_count(numerology)

    def get_unit_count(self):
        """Return the carrier's width in frequency units of 180 kHz, the width of a PRB of numerology 0."""
        if not self.has_window:
            return self.get_prb_count(self.numerology) << self.numerology
        numerologies = nr.get_carrier_numerologies(self.document["bandwidth_mhz"], self.document.get("frequency_range"))
        lowest = min(set(numerologies) & set(self.document.get("numerologies", numerologies)))
        return self._get_standard_prb_count(lowest) << lowest

    def get_max_unit_count(self, numerologies):
        """Return the carrier's greatest width under some numerologies. A lower one has narrower guard bands."""
        return max(self.get_prb_count(numerology) << numerology for numerology in numerologies)

    def get_ue_numerology(self, ue):
        return self.ue_entries[ue].get("numerology", self.numerology)

    def count_cces(self, numerology):
        return self.coreset_symbols * (self.get_prb_count(numerology) // REGS_PER_CCE)

    def get_n1_ticks(self, numerology, symbol_count):
        """Return N1 plus d_1,1 of TS 38.214 5.3, by which capability 1 needs longer for fewer than 7 symbols."""
        extension_symbols = min(max(7 - symbol_count, 0), 3) if self.processing_capability == 1 else 0
        return (N1_SYMBOLS[self.processing_capability][numerology] + extension_symbols) * get_symbol_ticks(numerology)

    def get_n2_ticks(self, numerology):
        return N2_SYMBOLS[self.processing_capability][numerology] * get_symbol_ticks(numerology)

    def is_acknowledged_mode(self, sla):
        is_um_default = sla.get("latency_ms", math.inf) < 50 or self.max_tx_count == 1
        return sla.get("rlc", "um" if is_um_default else "am") == "am"

    def compute_slot_re_count(self, direction, symbol_count):
        """Return the data resource elements in one PRB of a whole slot, of which a direction has some symbols."""
        default_re_count = 156 - SUBCARRIERS_PER_PRB * self.coreset_symbols if direction == "down" else 144
        missing_re_count = SUBCARRIERS_PER_PRB * (SYMBOLS_PER_SLOT - symbol_count)
        return self.document.get("re_per_prb", default_re_count) - missing_re_count

    def count_slot_symbols(self, slot, direction):
        """Count a direction's symbols in a slot of the carrier."""
        if not self.document.get("tdd"):
            return SYMBOLS_PER_SLOT
        first_symbol = slot * SYMBOLS_PER_SLOT % len(self._tdd_symbols)
        return self._tdd_symbols[first_symbol : first_symbol + SYMBOLS_PER_SLOT].count(direction)

    def has_direction(self, direction, start, end):
        """Return whether the TDD pattern gives all ticks from `start` up to `end` to a direction."""
        if not self.document.get("tdd"):
            return True
        symbol_ticks = get_symbol_ticks(self.numerology)
        symbols = range(math.floor(start / symbol_ticks), math.ceil(end / symbol_ticks))
        return all(self._tdd_symbols[symbol % len(self._tdd_symbols)] == direction for symbol in symbols)

    def find_next_symbol(self, direction, numerology, time):
        """Return the start of the first whole symbol of a direction, from `time` on."""
        symbol_ticks = get_symbol_ticks(numerology)
        start = math.ceil(time / symbol_ticks) * symbol_ticks
        while not self.has_direction(direction, start, start + symbol_ticks):
            start += symbol_ticks
        return start

    def _get_standard_prb_count(self, numerology):
        document = self.document
        return nr.get_carrier_prb_count(document["bandwidth_mhz"], numerology, document.get("frequency_range"))

    def _compute_default_coreset_symbols(self):
        cces_per_symbol = self.get_prb_count(self.numerology) // REGS_PER_CCE
        return min(math.ceil(16 / cces_per_symbol), 3, self.pdcch_period_symbols)

    def _list_tdd_symbols(self):
        dl_count, guard_count, ul_count = self.document.get("special_slot", [10, 2, 2])
        symbols_by_slot_type = {
            "D": ["down"] * SYMBOLS_PER_SLOT,
            "S": ["down"] * dl_count + ["guard"] * guard_count + ["up"] * ul_count,
            "U": ["up"] * SYMBOLS_PER_SLOT,
        }
        return [symbol for slot_type in self.document.get("tdd") or "" for symbol in symbols_by_slot_type[slot_type]]
