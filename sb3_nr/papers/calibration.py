"""Compare the radio model with external results: geometry, arrays, block error rates, latency and throughput."""

from sb3_nr.evaluation.campaign import Campaign, Job
from sb3_nr.evaluation.report import Report
from sb3_nr.papers import (
    calibration_arrays,
    calibration_bler,
    calibration_efficiency,
    calibration_geometry,
    calibration_latency,
    calibration_throughput,
)

_FULL_DROP_COUNT = 500
_QUICK_DROP_COUNT = 50
_ARRAY_DROP_DIVISOR = 5  # a drop with clusters takes much longer


def run_reproduction(campaign: Campaign, quick: bool = False, seed: int = 0) -> Report:
    """Measure each reference value in the simulator, and write the report.

    :param campaign: Runs the jobs, and gives the report's directory.
    :param quick: Whether the geometry is measured on a tenth as many UEs, and the spectral efficiency in short runs.
    :param seed: The seed of the UE drops and the simulations.
    :return: The written report.
    """
    drop_count = _QUICK_DROP_COUNT if quick else _FULL_DROP_COUNT
    settings = {"quick": quick, "seed": seed, "ues_per_layout": drop_count * calibration_geometry.UES_PER_DROP}
    report = Report(campaign.output_directory, "The radio model, calibrated", settings, reference_name="The reference")

    geometry_jobs = [
        Job(model, calibration_geometry.measure_percentiles, {"model": model, "drop_count": drop_count, "seed": seed})
        for model in calibration_geometry.REFERENCES
    ]
    geometry_outcomes = report.add_outcomes(campaign.run(geometry_jobs, "Dropping UEs"))
    if geometry_outcomes:
        calibration_geometry.fill_report(report, {outcome.job.name: outcome.value for outcome in geometry_outcomes})

    array_settings = {"drop_count": drop_count // _ARRAY_DROP_DIVISOR, "seed": seed}
    array_jobs = [
        Job(key, calibration_arrays.measure_percentiles, array_settings | {"reference_key": key})
        for key in calibration_arrays.REFERENCES
    ]
    array_outcomes = report.add_outcomes(campaign.run(array_jobs, "Sampling clusters"))
    if array_outcomes:
        calibration_arrays.fill_report(report, {outcome.job.name: outcome.value for outcome in array_outcomes})

    efficiency_jobs = [
        Job(key, calibration_efficiency.simulate_efficiencies, {"case_key": key, "quick": quick, "seed": seed})
        for key in calibration_efficiency.CASES
    ]
    efficiency_outcomes = report.add_outcomes(campaign.run(efficiency_jobs, "Simulating arrays"))
    if efficiency_outcomes:
        calibration_efficiency.fill_report(report, {outcome.job.name: outcome.value for outcome in efficiency_outcomes})

    calibration_bler.fill_report(report)

    throughput_job = Job("throughput", calibration_throughput.simulate_throughputs, {"seed": seed})
    throughput_outcomes = report.add_outcomes(campaign.run([throughput_job], "Simulating"))
    if throughput_outcomes:
        calibration_throughput.fill_report(report, throughput_outcomes[0].value)

    latency_job = Job("latency", calibration_latency.simulate_latencies, {"seed": seed})
    latency_outcomes = report.add_outcomes(campaign.run([latency_job], "Measuring latencies"))
    if latency_outcomes:
        calibration_latency.fill_report(report, latency_outcomes[0].value)

    report.write()
    return report
