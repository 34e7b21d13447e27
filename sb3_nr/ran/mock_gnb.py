"""A simulated gNB behind OCUDU's remote control protocol, against which `sb3-nr control` can be rehearsed."""

import itertools
import logging
import threading

from sb3_nr.cell.engine import SlotEngine
from sb3_nr.envs.quota import assign_quota_per_slice
from sb3_nr.envs.quota_gnb import FIRST_RNTI, MetricsReporter, get_ue_slices, set_slice_ratios
from sb3_nr.envs.quota_ocudu import Ratios
from sb3_nr.ran.protocol import SliceId
from sb3_nr.ran.slice_map import SliceMap
from sb3_nr.scenario import Scenario
from sb3_nr.schedulers.registry import SLOT_SCHEDULERS, SchedulerContext, resolve_scheduler

_logger = logging.getLogger(__name__)


class MockGnb:
    """The simulator behind a `MockServer`, whose `set_ratios` argument is this object's method.

    It runs `srsran-qos`, with the arrivals and channels of `NRQuota-v0` after `reset(seed=seed)`.

    :param scenario: A scenario without a window. Its `quotas` are the gNB's config.
    :param slice_map: Gives each slice its identity, and the UEs their RNTIs.
    :param seed: The seed of the run.
    """

    def __init__(self, scenario: Scenario, slice_map: SliceMap, seed: int = 0) -> None:
        self.engine = SlotEngine(scenario, seed)
        assign_quota_per_slice(self.engine)
        self.rntis = _assign_rntis(scenario, slice_map)
        """The C-RNTI of each UE."""
        self._slice_ids = slice_map.slice_ids
        self._reporter = MetricsReporter(self.engine, self.rntis)
        context = SchedulerContext.from_engine(self.engine, seed)
        self._scheduler = resolve_scheduler(SLOT_SCHEDULERS, "srsran-qos").create(context)
        self._lock = threading.Lock()  # commands arrive in the server's threads

    def set_ratios(self, slice_id: SliceId, min_ratio: int, max_ratio: int) -> None:
        """Set a slice's quota for the next period. What OCUDU ignores in silence causes a warning here.

        :param slice_id: The slice.
        :param min_ratio: The minimum, in percent of the PRBs.
        :param max_ratio: The maximum, in percent of the PRBs.
        """
        if slice_id not in self._slice_ids:
            _logger.warning("The cell has no slice with %s. The reply is a success, but nothing changes.", slice_id)
            return
        with self._lock:
            is_applied = set_slice_ratios(self.engine, self._slice_ids.index(slice_id), Ratios(min_ratio, max_ratio))
        if not is_applied:
            _logger.warning(
                "A minimum of %s exceeds its maximum. The reply is a success, but nothing changes.", slice_id
            )

    def run_period(self, period_ms: float) -> dict[str, object]:
        """Simulate one period under the current quotas, and return the scheduler's metrics message.

        :param period_ms: The period, rounded to whole slots. With 0, the report shows the cell before any traffic.
        """
        with self._lock:
            end_slot = self.engine.step_count + round(period_ms / self.engine.scenario.slot_ms)
            self.engine.run_until(self._scheduler, end_slot)
            return self._reporter.generate_message()


def _assign_rntis(scenario: Scenario, slice_map: SliceMap) -> list[int]:
    """Give each UE an RNTI that the map lists for exactly its slices or, if none is left, one that it does not list."""
    slices_by_rnti: dict[int, list[int]] = {}
    for slice_index, entry in enumerate(slice_map.entries):
        for rnti in dict.fromkeys(entry.rntis):
            slices_by_rnti.setdefault(rnti, []).append(slice_index)
    unlisted_rntis = itertools.filterfalse(set(slices_by_rnti).__contains__, itertools.count(FIRST_RNTI))
    rntis = []
    for slice_indices in get_ue_slices(scenario):
        matches = (rnti for rnti, listed_indices in slices_by_rnti.items() if listed_indices == slice_indices)
        rntis.append(next(itertools.chain(matches, unlisted_rntis)))
        slices_by_rnti.pop(rntis[-1], None)
    return rntis
