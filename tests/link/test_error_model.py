"""The error model against the Shannon limit, the segmentation of TS 38.212 and the definition of EESM."""

import numpy as np
import pytest

from sb3_nr.link.error_model import (
    compute_bler,
    compute_effective_sinr,
    compute_required_sinr,
    get_cqi_sinr_thresholds,
    get_error_model,
    segment_transport_block,
)
from sb3_nr.nr import CQI_TABLES, MCS_TABLES, get_tbs_table

IDEAL_MODEL = get_error_model(implementation_loss_db=0.0)
ALL_MCS = [(mcs_table, mcs) for mcs_table, entries in MCS_TABLES.items() for mcs in range(len(entries))]


@pytest.mark.parametrize("tbs_bits", [24, 1000, 3824, 3840, 300_000])
def test_bler_decreases_with_sinr_and_required_sinr_is_its_inverse(tbs_bits):
    sinrs = [0.0, *np.logspace(-3, 6, 200)]
    for mcs_table, mcs in ALL_MCS:
        blers = np.array([compute_bler(IDEAL_MODEL, mcs_table, mcs, tbs_bits, sinr) for sinr in sinrs])
        assert blers[0] == 1
        assert blers[-1] < 1e-12
        assert (np.diff(blers) <= 0).all()
        for target_bler in (0.9, 0.1, 1e-6, 1e-9):
            sinr = compute_required_sinr(IDEAL_MODEL, mcs_table, mcs, tbs_bits, target_bler)
            assert compute_bler(IDEAL_MODEL, mcs_table, mcs, tbs_bits, sinr) == pytest.approx(target_bler, rel=1e-6)


@pytest.mark.parametrize("mcs_table", MCS_TABLES)
@pytest.mark.parametrize("tbs_bits", [24, 500, 8000, 300_000])
@pytest.mark.parametrize("target_bler", [0.1, 1e-6])
def test_required_sinr_increases_with_mcs_and_exceeds_shannon_limit(mcs_table, tbs_bits, target_bler):
    entries = MCS_TABLES[mcs_table]
    required_sinrs = np.array(
        [compute_required_sinr(IDEAL_MODEL, mcs_table, mcs, tbs_bits, target_bler) for mcs in range(len(entries))]
    )
    assert (np.diff(required_sinrs) > 0).all()
    assert (np.log2(1 + required_sinrs) > [entry.bits_per_re for entry in entries]).all()


def test_required_sinr_decreases_with_tbs():
    for mcs_table, mcs in ALL_MCS:
        required_sinrs = [
            compute_required_sinr(IDEAL_MODEL, mcs_table, mcs, tbs_bits, 0.01) for tbs_bits in (24, 100, 500, 3000)
        ]
        assert (np.diff(required_sinrs) < 0).all()


def test_every_standard_tbs_segments_into_whole_bytes():
    for mcs_table, mcs in ALL_MCS:
        max_code_block_bits = IDEAL_MODEL[mcs_table, mcs]["max_code_block_bits"]
        for tbs_bits in get_tbs_table(mcs_table)[mcs, 1:].tolist():
            _, code_block_bits = segment_transport_block(tbs_bits, max_code_block_bits)
            assert code_block_bits % 8 == 0
            assert code_block_bits <= max_code_block_bits


def test_transport_block_fails_if_any_code_block_fails():
    sinr = compute_required_sinr(IDEAL_MODEL, 1, 20, 8424, 0.01)  # 8448 bits with the CRC: one full code block
    assert compute_bler(IDEAL_MODEL, 1, 20, 10 * 8424 - 24, sinr) == pytest.approx(1 - 0.99**10)


def test_implementation_loss_scales_sinr():
    lossy_model = get_error_model(implementation_loss_db=10.0)
    sinrs = np.array([2, 9, 30], np.float32)
    prb_counts = np.array([4, 1, 2], np.uint8)
    ideal_effective_sinr = compute_effective_sinr(IDEAL_MODEL, 1, 12, sinrs, prb_counts)
    assert compute_effective_sinr(lossy_model, 1, 12, 10 * sinrs, prb_counts) == pytest.approx(
        10 * ideal_effective_sinr
    )
    ideal_required_sinr = compute_required_sinr(IDEAL_MODEL, 1, 12, 800, 0.1)
    assert compute_required_sinr(lossy_model, 1, 12, 800, 0.1) == pytest.approx(10 * ideal_required_sinr)


def test_effective_sinr_is_eesm_over_allocated_prbs():
    sinrs = np.array([np.nan, 4, -1, 20], np.float32)
    prb_counts = np.array([0, 3, 0, 1], np.uint8)
    beta = 5.66  # that of Sionna and 5G-LENA for table 1, MCS 14
    expected = -beta * np.log(np.mean(np.exp(-np.array([4, 4, 4, 20]) / beta)))
    assert compute_effective_sinr(IDEAL_MODEL, 1, 14, sinrs, prb_counts) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("sinr", [0, 0.125, 1e6])
def test_effective_sinr_of_flat_channel_is_its_sinr(sinr):
    sinrs = np.full(18, sinr, np.float32)
    prb_counts = np.full(18, 16, np.uint8)
    assert compute_effective_sinr(IDEAL_MODEL, 1, 0, sinrs, prb_counts) == sinr


@pytest.mark.parametrize(("mcs_table", "target_bler"), [(1, 0.1), (2, 0.1), (3, 1e-5)])
def test_cqi_thresholds_give_target_bler(mcs_table, target_bler):
    thresholds = get_cqi_sinr_thresholds(mcs_table, 0.0)
    assert thresholds[0] == 0
    assert (np.diff(thresholds) > 0).all()
    # CQI 1 is skipped, since tables 1 and 2 have no MCS with its code rate.
    for entry, threshold in zip(CQI_TABLES[mcs_table][1:], thresholds[2:], strict=True):
        mcs = MCS_TABLES[mcs_table].index(entry)
        tbs_bits = int(get_tbs_table(mcs_table, layers=1, re_per_prb=144)[mcs, 16])
        assert target_bler / 2 < compute_bler(IDEAL_MODEL, mcs_table, mcs, tbs_bits, threshold) < target_bler * 2
