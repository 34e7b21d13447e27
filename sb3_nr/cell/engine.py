"""The engines: Python drivers that generate traffic chunk by chunk, run the compiled loop and call the scheduler."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.parallel_compile import compile_in_parallel
from sb3_nr._jit.records import RecordArray
from sb3_nr.cell.builder import build_initial_state, create_flow_counters
from sb3_nr.cell.metrics.link_totals import LinkTotals, compute_link_totals
from sb3_nr.cell.metrics.logs import CsvLogWriter
from sb3_nr.cell.metrics.summary import RunMetrics
from sb3_nr.cell.metrics.timeseries import TimeSeries
from sb3_nr.cell.metrics.totals import count_measured_late_packets
from sb3_nr.cell.olla_calibration import MAX_RECORDED_SLOTS, GrantRecorder, calibrate_ollas
from sb3_nr.cell.slot_loop import AWAITING_GRANTS, GRANTS_REJECTED, advance_slots
from sb3_nr.cell.state import GrantLogEntry, SimState, StepLogEntry
from sb3_nr.link.timing import NO_WARMUP, RunTiming
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import Grant
from sb3_nr.mac.resource_grid import create_slot_grants
from sb3_nr.mac.scheduler import EnvScheduler, SlotScheduler
from sb3_nr.mac.validation import GrantError, describe_invalid_grants
from sb3_nr.scenario import Scenario

_MAX_CHUNK_STEPS = 512  # the steps for which arrivals are generated at once; fewer for very dense traffic
# The least OLLA step in each quarter of a warm-up without calibration. The small steps remove the large ones' noise.
_WARMUP_OLLA_STEPS_DB = (2.0, 2.0, 1.0, 0.5)
_MAX_LOG_ENTRIES = 50_000  # limits the memory of the grant log

type GrantHandler = Callable[[GnbState, RecordArray[GrantLogEntry], RecordArray[Grant]], None]


class Engine[Scheduler]:
    """The base class of the slot engine and the window engine. A step is a slot or a window.

    :param scenario: The scenario.
    :param seed: Determines the arrivals, the channels, the UE positions and the decoding errors.
    :param load: A factor on all traffic.
    :param timing: The run's warm-up and trace segments.
    """

    def __init__(self, scenario: Scenario, seed: int, load: float = 1.0, timing: RunTiming = NO_WARMUP) -> None:
        initial_state = build_initial_state(scenario, seed, load, timing)
        self.scenario = scenario
        self.step_ms = scenario.step_ms
        self.warmup_steps = round(timing.warmup_ms / self.step_ms)
        self.gnb = initial_state.gnb
        self.geometry = initial_state.geometry
        self._sim = initial_state.sim
        self._traffic = initial_state.traffic
        self._chunk_steps = int(np.clip(self._traffic.max_chunk_ms / self.step_ms, 1, _MAX_CHUNK_STEPS))
        self._chunk_end_step = 0
        self._time_series = TimeSeries(self.step_ms)
        self._time_series_end_step = 0
        self._log_writer: CsvLogWriter | None = None
        self._grant_handlers: list[GrantHandler] = []

    @property
    def step_count(self) -> int:
        """The number of completed slots or windows, including those of the warm-up."""
        return int(self._sim.clock["step"][0])

    def run_until(self, scheduler: Scheduler, until_step: int) -> None:
        """Run until `step_count` reaches `until_step`.

        :param scheduler: Makes every decision.
        :param until_step: The step at whose start the run stops.
        """
        while self.step_count < until_step:
            self.run_chunk(scheduler, until_step)

    def run_chunk(self, scheduler: Scheduler, until_step: int) -> None:
        """Run at least one step and at most one chunk, so that the caller can report progress.

        :param scheduler: Makes every decision.
        :param until_step: The step at whose start the run stops at the latest.
        """
        raise NotImplementedError

    def warm_up(self, run_until: Callable[[int], None]) -> None:
        """Run the warm-up of a new engine, and start the measurement.

        :param run_until: Runs this engine with its scheduler until `step_count` reaches the given step.
        """
        self._settle_ollas(run_until)
        run_until(self.warmup_steps)
        self._ensure_arrivals(self.step_count + 1)
        sim = self._sim
        sim.clock["measurement_start_step"] = self.step_count
        sim.queues.end_warmup(self.step_count * self.step_ms)
        counters = create_flow_counters(len(sim.counters))
        counters["warmup_prb_count"] = sim.counters["prb_count"]
        sim.counters[:] = counters
        sim.wait_counts[:] = 0
        sim.directions["total_prbs"] = 0
        sim.energies["warmup_extra_energy"] = sim.energies["extra_energy"]
        sim.energies["warmup_sleep_step_count"] = sim.energies["sleep_step_count"]
        self._time_series = TimeSeries(self.step_ms)
        self._time_series_end_step = self.step_count

    def compute_metrics(self) -> RunMetrics:
        """Return a snapshot of the metrics of the completed steps after the warm-up."""
        return RunMetrics(self.scenario, self._sim, self.gnb)

    def get_time_series(self) -> TimeSeries:
        """Return the metrics of the cell over the completed steps."""
        self._update_time_series()
        return self._time_series

    def get_assumptions(self) -> list[str]:
        """Return notes on how the run departs from a real cell, which its result must state."""
        layout = self.scenario.layout
        if layout is None or layout.coupling_loss is None or layout.power_dbm is not None:
            return []
        power_dbm = layout.compute_cell_power_dbm(self.scenario.bandwidth_mhz)
        return [
            f"layout: power_dbm is {power_dbm:.1f}, that of {layout.power_model}, whose median loss is closest to that "
            "of the coupling_loss file."
        ]

    @contextmanager
    def write_logs(self, log_writer: CsvLogWriter) -> Iterator[None]:
        """Log the run inside a `with` block. The packets that are still outstanding are written when the block ends.

        :param log_writer: The writer of packets.csv and grants.csv.
        """
        self._log_writer = log_writer
        try:
            with self.log_grants(log_writer.write_grants):
                yield
        finally:
            log_writer.write_packets(self.scenario, self.gnb, self._sim.queues, is_final=True)
            self._log_writer = None

    @contextmanager
    def log_grants(self, handler: GrantHandler) -> Iterator[None]:
        """Pass on, in batches, the transmissions that end inside a `with` block. Such blocks may be nested.

        :param handler: Receives the gNB's state, entries of the grant log, and the grant of each entry.
        """
        self._flush_grant_log()
        self._grant_handlers.append(handler)
        try:
            yield
        finally:
            self._flush_grant_log()
            self._grant_handlers.pop()
            if not self._grant_handlers:
                self._sim = self._sim._replace(grant_log=GrantLogEntry.zeros(0), logged_grants=Grant.zeros(0))

    def _settle_ollas(self, run_until: Callable[[int], None]) -> None:
        """Run the warm-up or a part of it, and leave the OLLAs near their steady state."""
        if self.warmup_steps == 0 or self.scenario.outer_loop_step_db == 0:
            return
        # Virtual transmissions imitate neither the precoders of an array nor the dynamic grants of a joint plan.
        is_joint = self.gnb.config["is_joint"][0]
        has_configured_grants = self._sim.buffers["cg_bits"].any()
        if self.scenario.gnb_array or (is_joint and not has_configured_grants):
            self._run_with_large_olla_steps(run_until, self.warmup_steps)
            return
        if is_joint:
            self._run_with_large_olla_steps(run_until, self.warmup_steps // 2)
        self._run_calibration_passes(run_until)

    def _run_with_large_olla_steps(self, run_until: Callable[[int], None], end_step: int) -> None:
        step_db = self.scenario.outer_loop_step_db
        for part_count, min_step_db in enumerate(_WARMUP_OLLA_STEPS_DB, start=1):
            self.gnb.config["olla_step_db"] = max(min_step_db, step_db)
            run_until(end_step * part_count // len(_WARMUP_OLLA_STEPS_DB))
        self.gnb.config["olla_step_db"] = step_db

    def _run_calibration_passes(self, run_until: Callable[[int], None]) -> None:
        has_interference = self.gnb.config["cell_count"][0] > 1
        pass_count = 2 if has_interference else 1  # the first pass changes the load, and so the interference
        pass_steps = min((self.warmup_steps - self.step_count) // (pass_count + 1), MAX_RECORDED_SLOTS)
        if pass_steps == 0:
            return
        history = self._sim.avg_interference
        if has_interference and len(history) < pass_steps:  # the ring buffer must hold all slots of a pass
            self._sim = self._sim._replace(avg_interference=np.resize(history, (pass_steps, *history.shape[1:])))
        packet_bits = [source.mean_packet_bits for source in self._traffic.sources]
        for _ in range(pass_count):
            recorder = GrantRecorder(self.gnb)
            with self.log_grants(recorder.write_grants):
                run_until(self.step_count + pass_steps)
            calibrate_ollas(self.scenario, self._sim, self.gnb, recorder, packet_bits)

    def _update_time_series(self) -> None:
        chunk_start_step = self._sim.clock["chunk_start_step"][0]
        entries = self._sim.step_log[self._time_series_end_step - chunk_start_step : self.step_count - chunk_start_step]
        self._time_series_end_step = self.step_count
        self._time_series.extend(self._convert_step_log(entries))

    def _convert_step_log(self, entries: RecordArray[StepLogEntry]) -> dict[str, np.ndarray]:
        """Return the columns of the time series for some steps."""
        packet_flow_count = max(np.count_nonzero(self.gnb.flows["is_full_buffer"] == 0), 1)
        return {
            "throughput_mbps": entries["delivered_bits"] / self.step_ms / 1000,
            "hol_delay_ms": entries["hol_delay_sum_steps"] * self.step_ms / packet_flow_count,
            "buffer_bytes": entries["queued_bits"] / 8 / len(self.scenario.ue_groups),
        }

    def _ensure_arrivals(self, until_step: int) -> int:
        """Start the next chunk if the current one is complete, and return min(`until_step`, the chunk's end)."""
        if self.step_count == self._chunk_end_step < until_step:
            self._start_next_chunk()
        return min(until_step, self._chunk_end_step)

    def _start_next_chunk(self) -> None:
        self._update_time_series()
        self._flush_grant_log()
        if self._log_writer:
            self._log_writer.write_packets(self.scenario, self.gnb, self._sim.queues, is_final=False)
        end_step = self._chunk_end_step + self._chunk_steps
        arrivals = self._traffic.generate_until(end_step * self.step_ms)
        self._sim = self._sim._replace(
            queues=self._sim.queues.with_arrivals(arrivals), step_log=StepLogEntry.zeros(self._chunk_steps)
        )
        self._sim.clock["chunk_start_step"] = self._chunk_end_step
        self._chunk_end_step = end_step

    def _reserve_grant_log(self, entry_count: int) -> None:
        """Make sure that the grant log has space for `entry_count` more entries, if grants are logged."""
        if self._grant_handlers and len(self._sim.grant_log) < self._sim.clock["grant_log_length"][0] + entry_count:
            self._flush_grant_log()
            if len(self._sim.grant_log) < entry_count:
                self._sim = self._sim._replace(
                    grant_log=GrantLogEntry.zeros(entry_count), logged_grants=Grant.zeros(entry_count)
                )

    def _flush_grant_log(self) -> None:
        if self._grant_handlers:
            entry_count = self._sim.clock["grant_log_length"][0]
            for handler in self._grant_handlers:
                handler(self.gnb, self._sim.grant_log[:entry_count], self._sim.logged_grants[:entry_count])
            self._sim.clock["grant_log_length"] = 0


class SlotEngine(Engine[SlotScheduler | EnvScheduler]):
    """Simulates cells that are scheduled slot by slot. Invalid grants raise a `GrantError`.

    :param scenario: A scenario without `window_ms`.
    :param seed: Determines the arrivals, the channels, the UE positions and the decoding errors.
    :param load: A factor on all traffic.
    :param timing: The run's warm-up and trace segments.
    """

    def __init__(self, scenario: Scenario, seed: int, load: float = 1.0, timing: RunTiming = NO_WARMUP) -> None:
        super().__init__(scenario, seed, load, timing)
        self.grants = create_slot_grants(self.gnb)
        self._advance_slots = BoundKernel(advance_slots)

    def run_chunk(self, scheduler: SlotScheduler | EnvScheduler, until_step: int) -> None:
        """Run up to one chunk, and call the scheduler at each scheduling occasion. See `Engine.run_chunk`."""
        if isinstance(scheduler, EnvScheduler):
            scheduler.step_engine(self, until_step)
            return
        sim, stop_slot = self.prepare_chunk(until_step)
        gnb = self.gnb
        grants = self.grants
        if self.step_count == 0 and hasattr(scheduler, "get_kernel_and_state"):
            scheduler_kernel, scheduler_state = scheduler.get_kernel_and_state()
            compile_in_parallel(
                (advance_slots, (sim, gnb, grants, stop_slot)),
                (count_measured_late_packets, (sim.queues, 0.0, np.zeros((0, 2), np.int64))),  # for `compute_metrics`
                (scheduler_kernel, (gnb, grants, *scheduler_state)),
            )
        status = self._advance_slots.call_pinned(sim, gnb, grants, stop_slot)
        while status == AWAITING_GRANTS:
            scheduler(gnb, grants)
            status = self._advance_slots.repeat_call()
        self._check_status(status)

    def advance_to_occasion(self, until_slot: int) -> bool:
        """Commit `grants`, and run until the next scheduling occasion with data or a retransmission.

        :param until_slot: The slot at whose start the run stops at the latest.
        :return: Whether there is such an occasion before `until_slot`. If so, the caller fills `grants` for it.
        """
        while self.step_count < until_slot:
            sim, stop_slot = self.prepare_chunk(until_slot)
            status = self._advance_slots.call(sim, self.gnb, self.grants, stop_slot)
            if status == AWAITING_GRANTS:
                return True
            self._check_status(status)
        return False

    def prepare_chunk(self, until_slot: int) -> tuple[SimState, int]:
        """Provide the arrivals and the log space that `advance_slots` needs. The envs' kernels call that themselves.

        :param until_slot: The slot at whose start the run is to stop.
        :return: The simulator's state, and the slot up to which it may be advanced before the next call.
        """
        stop_slot = self._ensure_arrivals(until_slot)
        if self._grant_handlers:
            # A link's transmissions do not overlap, so at most this many of them end in one slot.
            max_count_per_link = math.ceil(
                self.gnb.config["ticks_per_slot"][0] / self.gnb.times["duration_ticks"].min()
            )
            max_count_per_slot = len(self.gnb.links) * max_count_per_link
            stop_slot = min(stop_slot, self.step_count + math.ceil(_MAX_LOG_ENTRIES / max_count_per_slot))
            self._reserve_grant_log(max_count_per_slot * (stop_slot - self.step_count))
        return self._sim, stop_slot

    def compute_link_totals(self) -> LinkTotals:
        """Return a snapshot of what the gNB has counted for each link."""
        return compute_link_totals(self._sim, self.gnb)

    def _check_status(self, status: int) -> None:
        if status == GRANTS_REJECTED:
            raise GrantError(describe_invalid_grants(self.gnb, self.grants))
