"""`sb3-nr mock-gnb`."""

import time
from contextlib import suppress
from typing import Annotated

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr.cli.control import DurationOption, SliceMapOption, resolve_duration_s
from sb3_nr.cli.options import ScenarioArgument, SeedOption
from sb3_nr.cli.output import print_table, show_spinner

_MAX_PORT = 65535
_MAX_PERIOD_MS = 60_000


def serve_mock_gnb(
    scenario_spec: ScenarioArgument,
    slice_map_path: SliceMapOption,
    port: Annotated[
        int, typer.Option(min=0, max=_MAX_PORT, help="The TCP port on 127.0.0.1.", show_default="a free one")
    ] = 0,
    period_ms: Annotated[int, typer.Option(min=1, max=_MAX_PERIOD_MS, help="The period of the reports.")] = 1000,
    duration_s: DurationOption = None,
    seed: SeedOption = 0,
) -> None:
    """Simulate a scenario behind OCUDU's remote control protocol, to rehearse `control` without a network."""
    from sb3_nr.envs.quota_gnb import get_ue_slices
    from sb3_nr.ran.mock_gnb import MockGnb
    from sb3_nr.ran.mock_server import MockServer
    from sb3_nr.ran.slice_map import SliceMap
    from sb3_nr.scenario import load_scenario

    duration_s = resolve_duration_s(duration_s)
    scenario = load_scenario(scenario_spec)
    if scenario.window_ms:
        raise InputError(f"{scenario_spec}: window_ms: a gNB schedules slot by slot, so the scenario must not set it")
    slice_map = SliceMap(slice_map_path, scenario.slice_names)
    with show_spinner("Starting"):
        MockGnb(scenario, slice_map, seed).run_period(1)  # compiles, so that no report is late
    gnb = MockGnb(scenario, slice_map, seed)
    ue_rows = [
        (ue_index, hex(rnti), ", ".join(scenario.slice_names[index] for index in slice_indices))
        for ue_index, (rnti, slice_indices) in enumerate(zip(gnb.rntis, get_ue_slices(scenario), strict=True))
    ]
    print_table(None, ["UE", "RNTI", "slices"], ue_rows)

    period_s = period_ms / 1000
    with MockServer(gnb.set_ratios, port) as server, suppress(KeyboardInterrupt):
        print(f"Listening on {server.url}\nThe simulation starts with the first subscription.", flush=True)
        while not (server.has_subscriber.wait(period_s) or server.has_quit.is_set()):
            pass
        server.publish(gnb.run_period(0))
        # Each period is simulated at its end, so the commands that arrive during it apply to all of it, as in the env.
        report_time_s = time.monotonic() + period_s
        simulated_s = 0.0
        while simulated_s < duration_s and not server.has_quit.wait(report_time_s - time.monotonic()):
            server.publish(gnb.run_period(period_ms))
            simulated_s = gnb.engine.step_count * scenario.slot_ms / 1000
            report_time_s = max(report_time_s + period_s, time.monotonic() + period_s / 2)
    if gnb.engine.step_count:
        columns = ("slice", "throughput_mbps", "prb_share", "late_share", "sla_met_share")
        rows = [[row[column] for column in columns] for row in gnb.engine.compute_metrics().slices]
        print_table(f"After {gnb.engine.step_count * scenario.slot_ms / 1000:g} s", columns, rows)
