"""The trace reader, on the formats in which loggers and spreadsheets write CQI logs, SNR logs and captures."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from sb3_nr._utils.errors import InputError
from sb3_nr.cli.main import app
from sb3_nr.link.specs import Channel, Traffic
from sb3_nr.link.traces import load_spec_trace, read_trace

RECORDED_DIRECTORY = Path(os.environ.get("SB3_NR_TRACES") or Path(__file__).parents[3] / "shared" / "traces")


def write_and_read(tmp_path, text, **options):
    path = tmp_path / "trace.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_trace(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        "time,cqi\n0,7.5\n1,9\n3,12\n",
        "\ufeffTime;DL CQI\r\n0;7,5\r\n;\r\n1;9\r\n\r\n3;12\r\n",
        'sep=,\nt,wb_cqi\n0,"7,5"\n1,9\n2,-\n3,12\n',
        "Drive test, 3 May\n\nTimestamp\tCQI\t\n10.0\t 7.5\t\n11.0\t9\t\n13.0\t12\t\nTotal\t28.5\t\n",
        "Time (ms),cqi\n0,7.5\n1000,9\n3000,12\n",
        "time,cqi\n1677859478441,7.5\n1677859479441,9\n1677859481441,12\n",
        "time;cqi\n1.677.859.478.441;7,500\n1.677.859.479.441;9,000\n1.677.859.481.441;12,000\n",
        "time,cqi\n1677859478441000,7.5\n1677859479441000,9\n1677859481441000,12\n",
        "time,cqi\n2019.12.31_23.59.59,7.5\n2020.01.01_00.00.00,9\n2020.01.01_00.00.02,12\n",
        "time,cqi\n2024-03-31T01:59:59+01:00,7.5\n2024-03-31T03:00:00.000+02:00,9\n2024-03-31T01:00:02Z,12\n",
        "Date;Time;CQI\n31.01.2024;23:59:59;7,5\n01.02.2024;00:00:00;9\n01.02.2024;00:00:02;12\n",
        "time,cqi\n1/2/2024 9:59:59 PM,7.5\n1/2/2024 10:00:00 PM,9\n1/2/2024 10:00:02 PM,12\n",
        "time,cqi\n23:59:59,7.5\n00:00:00,9\n00:00:02,12\n",
        "time,cqi\n00:00:02,12\n00:00:00,9\n23:59:59,7.5\n",
        "time,cqi,note\n0,7.5,a\n1,9,b\n3,12,c\n4,1",
        "time,cqi\n0,7.5,\n1,9,\nEnd of part 1\ntime,cqi\n3,12,\n",
        "time,cqi,\n0,7.5\n1,9\n3,12\n",
        "time,direction,cqi\n0,N,7.5\n1,NE,9\n3,E,12\n",
        "time,sinr,cqi\n0,1,7.5\n1,2,9\n3,3,12\n",
        "time,cqi\n3,12\n1,9\n0,7.5\n",
        "time,cqi\n0,7.5\n1,9\ntime,cqi\n3,12\n4",
        "time,cqi,place\n0,7.5,Caf\xe9\n1,9,\n3,12,\n".encode("cp1252"),
        "time,rnti,cqi\n0,70,7.5\n1,71,9\n3,71,12\n",
        "time,imsi,cqi\n0,,7.5\n1,5,9\n3,5,12\n",
        'Time (ms),CQI\n0,7.5\n"1,000",9\n"3,000",12\n',
        "Time (ms);CQI\n0;7,5\n1.000;9\n3.000;12\n",
        'Time,CQI\n"1,000",7.5\n"1,001",9\n"1,003",12\n',
        "Time,CQI\n1.250,7.500\n2.250,9\n4.250,12\n",
        "Time;CQI\n1,250;7,500\n2,250;9\n4,250;12\n",
        "Time\tCQI\tSNR\n1,250\t7,500\t0,5\n2,250\t9\t1\n4,250\t12\t1\n",
        "time,cqi\n20200116072659,7.5\n20200116072700,9\n20200116072702,12\n",
        "time,cqi\n20200116072659250,7.5\n20200116072700250,9\n20200116072702250,12\n",
        "Date,Time,CQI\n20200116,235959,7.5\n20200117,000000,9\n20200117,000002,12\n",
        "time,cqi\n24/01/15 23:59:59,7.5\n24/01/16 00:00:00,9\n24/01/16 00:00:02,12\n",
        "time,cqi\n24-01-31 23:59:59,7.5\n24-02-01 00:00:00,9\n24-02-01 00:00:02,12\n",
        "time,cqi\n31.01.24 23:59:59,7.5\n01.02.24 00:00:00,9\n01.02.24 00:00:02,12\n",
        "time,cqi\n1/12/24 11:59:59 PM EST,7.5\n1/13/24 12:00:00 AM EST,9\n1/13/24 12:00:02 AM EST,12\n",
        "Time,CQI\n[ms],-\n0,7.5\n1000,9\n3000,12\n",
        "Time,CQI\nmsec,index\n0,7.5\n1000,9\n3000,12\n",
        "Place,Time,Wideband CQI\n# a comment\nA,0,7.5\n#N/A,1,9\n#REF!,3,12\n",
    ],
)
def test_equivalent_log_formats_give_same_trace(tmp_path, text):
    trace = write_and_read(tmp_path, text)
    assert (trace.kind, trace.values.tolist()) == ("cqi", [7.5, 9, 12])
    np.testing.assert_allclose(trace.times_s, [0, 1, 3], atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "Time,Length\n0.25,1500\n1.5,88\n",
        "Time;Length\n0,250;1.500\n1,500;88\n",
        'frame.time_relative,frame.len\n0.25,"1,500"\n1.5,88\n',
        "Time,Length\n0.250,1500.000\n1.500,88.000\n",
        "No.,Time,Length\n1,0.25,1500\n2,1.5,88\nTotal,1.75,1588\n",
        'frame.time,frame.len\n"Jan  5, 2024 10:00:00.250000001 CET",1500\n"Jan  5, 2024 10:00:01.500000001 CET",88\n',
    ],
)
def test_equivalent_capture_formats_give_same_trace(tmp_path, text):
    trace = write_and_read(tmp_path, text)
    assert (trace.kind, trace.values.tolist(), trace.duration_s) == ("packets", [1500, 88], 1.25)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("time,cqi\n", "fewer than two rows"),
        ("time,rsrp\n0,1\n1,2\n", "no value column among 'time', 'rsrp': .* value_column"),
        ("time,dl_cqi,ul_cqi\n0,1,1\n1,2,2\n", "2 columns could be the value: 'dl_cqi', 'ul_cqi'"),
        ("time,timestamp,cqi\n0,1,1\n1,2,2\n", "2 columns could be the time"),
        ("step,cqi\n0,1\n1,2\n", "no time column"),
        ("time,cqi\n0,1\n\n1,16\n", "line 4: '16' in column 'cqi' is out of range"),
        ("time,cqi\n0,1\n1,good\n", "line 3: 'good' .* not a number"),
        ("time,cqi\n0,1\n1,2|3\n", "line 3: .* not a number"),
        ("time,length\n0,100\n1,-5\n", "out of range"),
        ("time,cqi\n0,7,5\n1,9\n", "line 2 has 3 fields"),
        pytest.param("time,cqi\n0,1\n1,2" + "," * 50_000, "50,000 characters", id="long line"),
        ("time,a,cqi,b\n0,1,15,0\n1,15,0\n2,1,15,0\n", "line 3 has 3 fields, not 4"),
        ("time,a,cqi,b\n0,15,0\n1,15,0\n", "line 2 has 3 fields, not 4"),
        ("time,a,cqi,b\n0,1,15,0,\n1,15,0,\n", "line 3 has 4 fields, not 5"),
        ("time,cqi,note\n0,7,\n1,7,5,\n", "line 3 has 4 fields, not 3"),
        ("time,dir,cqi\n0,0,1\n1,1,2\n", "both directions .*where: {dir: 0}"),
        ("time,link,sinr\n0,Uplink,1\n1,Downlink,2\n", "both directions .*where: {link: Downlink}"),
        ("time,sinr,snr\n0,1,1\n1,2,2\n", "2 columns could be the value: 'sinr', 'snr'"),
        ("time,sinr (dB)\n0,7e12\n1,2\n", "line 2: .* -60 to 120 dB"),
        ("time,sinr\n0,0.1\n1,100\n", "line 3: .* may be a power ratio: set snr_unit"),
        ("time,cqi\n1000,7\n2000,8\n3000,9\n", "steps of 1000 .* set time_unit"),
        ("time,length\n0,88\n16.7,88\n33.3,88\n60000,88\n", "span of 60000, .* set time_unit"),
        (f"time,{'a' * 50} snr,{'b' * 50} snr\n0,1,1\n1,2,2\n", f"'{'a' * 50} snr', '{'b' * 50} snr'"),
        (" pci rnti cqi | pusch mcs\n 3 4700 15 | 21.0 18\n", "no time column"),
        ("# bytes, seconds until the next\n900,0.03\n800,0.04\n", "no header: .* positions.* gaps"),
        ("time cqi\n0 1\n1 2\n", "one column.* delimiter"),
        ("1\n1\n4\n", "one column"),
        ('{"time": 0, "cqi": 7}\n{"time": 1, "cqi": 8}\n', "JSON"),
        (b"\x0a\x0d\x0d\x0a\x1c\0\0\0", "export a pcap"),
        ("time,size\n0.033,900\n0.033,800\n", "unusable.* set gaps"),
        ("time,size\n0.035,900\n0.031,800\n0.034,700\n", "line 3: .* set gaps"),
        ("time,cqi\n2025-03-30 01:59:59 Etc/GMT-1,7\n2025-03-30 03:00:00 Etc/GMT-2,8\n", "line 3: .* time zone"),
        ("time,cqi\n2025-03-30 01:59:59,7\n2025-03-30 03:00:00+02:00,8\n", "line 3: .* time zone"),
        ("time,cqi\n5,1\n5,2\n", "clock is unusable"),
        ("time,cqi\n1.67E+12,1\n1.68E+12,2\n", "clock is unusable"),
        ("time,cqi\n0,1\n60,2\n0,3\n", "line 4: .* earlier than the row before"),
        ("time,cqi\n01/02/2024 23:00:00,1\n02/02/2024 01:00:00,2\n", "day or the month first"),
        ("time,cqi\n43815.5694,1\n43815.5695,2\n", "set time_unit"),
        ("time,imsi,cqi\n0,1,1\n0,2,9\n1,1,2\n", "several UEs"),
        ("time,cqi\n0,1\n1,2\n".encode("utf-16"), "UTF-8"),
        *[
            (f"time,{name},cqi\n0,1,1\n1,2,9\n", "several UEs .* where")
            for name in ("UE Index", "user_id", "IMEI", "supi")
        ],
        ("time,imsi,rnti,cqi\n0,0,70,15\n0,0,71,2\n1,0,70,15\n", r"'rnti' holds several UEs \(70, 71\)"),
        ("time,rnti,cqi\n0,70,15\n0.2,70,15\n0.1,71,2\n0.3,71,2\n", "several UEs"),
        ('Time (ms),CQI\n0,7\n"1,000",9\n', "line 3: .* decimal mark or a thousands separator"),
        ("Time (ms);CQI\n0;7\n1.000;9\n", "decimal mark or a thousands separator"),
        ("Time;Protocol;Length\n1,250;802.11;88\n1,375;802.11;88\n", "decimal mark or a thousands separator"),
        ("time,length\n31/01/2024 10:00,88\n31/01/2024 10:00,88\n31/01/2024 10:01,88\n", "clock is unusable"),
        ("time,cqi\n2024-01-31 10:00,1\n2024-01-31 10:00,2\n2024-01-31 10:01,3\n", "clock is unusable"),
        ("time,length\n1.677859E+12,88\n1.677859E+12,88\n1.677860E+12,88\n", "clock is unusable"),
        ("time,length\n0,88\n1e-320,88\n", "clock is unusable"),
        ("time,cqi\n45322.000000,1\n45322.041667,2\n45323.958333,3\n", "set time_unit to s or days"),
        ("time,cqi\n135959,1\n140000,2\n", "seconds or hhmmss"),
        ("time,cqi\n200116072643,1\n200116072644,2\n", "not an epoch time: set time_unit"),
        ("time,cqi\n0,7\n1677859478441,8\n", "line 3: .* over a year from the first time, '0'"),
        ("time,cqi\n-1e308,5\n1e308,7\n", "too large for seconds"),
        ("time_s,cqi\n-1e308,5\n1e308,7\n", "over a year"),
        ("time,cqi\n2024-01-31 10:00:00,7\n10:00:02,8\n", "line 3: .* has no date"),
        ("time,cqi\n31/01/2024 10:00:00,7\n32/01/2024 10:00:00,8\n", "line 3: .* neither a date"),
        ("time,cqi\n2024-03-31 01:59:59 CET,7\n2024-03-31 03:00:00 CEST,8\n", "line 3: .* time zone"),
        *[
            (f"time,{name}\n0,1\n1,2\n", f"'{name}' may not be the downlink CQI: .* value_column")
            for name in ("cqi_table", "CQI_count", "ul_cqi")
        ],
    ],
)
def test_invalid_or_ambiguous_file_is_rejected_with_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"trace.csv: .*{message}"):
        write_and_read(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "duration_s"),
    [
        ("Time (min)", 120),
        ("Time [h]", 7200),
        ("Time (usec)", 2e-6),
        ("Time (\u03bcs)", 2e-6),
        ("Time (\u00b5s)", 2e-6),
        ("timeMs", 2e-3),
        ("timestamp_nanos", 2e-9),
    ],
)
def test_time_unit_is_parsed_from_column_name(tmp_path, name, duration_s):
    assert write_and_read(tmp_path, f"{name},cqi\n0,1\n2,2\n").duration_s == pytest.approx(duration_s)


@pytest.mark.parametrize(
    ("text", "options", "duration_s"),
    [
        ("time,cqi\n45322.25,1\n45323.75,2\n", {"time_unit": "days"}, 36 * 3600),
        ("time,cqi\n135959,1\n140000,2\n", {"time_unit": "s"}, 4041),
        ("time,cqi\n0,1\n600,2\n", {"time_unit": "s"}, 600),
        ("time,cqi\n0,1\n60,2\n", {}, 60),
        ("time,cqi\n1700000000,1\n1700000600,2\n", {}, 600),
        ("time,sinr\n0,-3\n1,70\n", {}, 1),
        ("time,SINR(dB)\n0,3\n1,70\n", {}, 1),
        ("time,sinr\n0,3\n1,70\n", {"snr_unit": "db"}, 1),
        ("time;cc;earfcn;pci;dl_snr\n1000;0;3000;4;25\n61000;0;3000;4;24\n#eof\n", {}, 60),
        ("time_of_day,cqi\n0,1\n2,2\n", {"time_column": "time_of_day"}, 2),
        ("time,ul_cqi\n0,1\n2,2\n", {"value_column": "ul_cqi"}, 2),
        ("time,rnti,cqi\n0,70,15\n0,71,2\n1,70,15\n", {"where": {"rnti": 70}}, 1),
        ("time,cqi\n31/01/2024 10:00,1\n31/01/2024 10:01,2\n", {}, 60),
        ("time,cqi\n1.677859478441e+12,1\n1.677859478441e+12,1\n1.677859479441e+12,2\n", {}, 1),
    ],
)
def test_valid_file_similar_to_rejected_file_is_accepted(tmp_path, text, options, duration_s):
    assert write_and_read(tmp_path, text, **options).duration_s == pytest.approx(duration_s)


@pytest.mark.parametrize(
    ("step", "row_count", "is_accepted"),
    [(1, 20_000, True), (5, 1000, True), (10, 90, True), (60, 60, True), (5, 6000, False), (20, 300, False)],
)
def test_many_large_steps_without_unit_require_time_unit(tmp_path, step, row_count, is_accepted):
    text = format_table(time=step * np.arange(row_count), cqi=7)
    if is_accepted:
        assert write_and_read(tmp_path, text).duration_s == step * (row_count - 1)
    else:
        with pytest.raises(InputError, match=f"steps of {step} .* set time_unit"):
            write_and_read(tmp_path, text)
    assert write_and_read(tmp_path, text, time_unit="ms").duration_s == step * (row_count - 1) / 1000


@pytest.mark.parametrize(
    "snrs_db",
    [
        np.linspace(0.5, 17, 200),
        8 + 7.5 * np.sin(np.arange(200) / 7),
        10 * np.log10(np.random.default_rng(0).exponential(6, 200)),
        np.random.default_rng(0).normal(7, 3.5, 200),
    ],
    ids=["ramp", "sine", "rayleigh", "shadowing"],
)
def test_small_power_ratios_without_unit_require_snr_unit(tmp_path, snrs_db):
    ratios = 10 ** (snrs_db / 10)
    assert ratios.max() < 60
    text = format_table(time=range(200), sinr=ratios)
    with pytest.raises(InputError, match="may be a power ratio: set snr_unit"):
        write_and_read(tmp_path, text)
    np.testing.assert_allclose(write_and_read(tmp_path, text, snr_unit="linear").values, snrs_db)
    np.testing.assert_allclose(write_and_read(tmp_path, format_table(time=range(200), sinr=snrs_db)).values, snrs_db)


@pytest.mark.parametrize("delimiter", [",", "\t", "\N{BROKEN BAR}"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_line_numbers_count_empty_lines_and_quoted_line_breaks(tmp_path, delimiter, line_ending):
    text = 'time,cqi,note\n\n0,7,"a\nb"\n  \n# 1,2,3,4,5\n1, 8 ,\n2,16,c\n'
    with pytest.raises(InputError, match="line 8: '16'"):
        write_and_read(tmp_path, text.replace(",", delimiter).replace("\n", line_ending), delimiter=delimiter)


def test_row_with_spreadsheet_error_as_time_is_skipped(tmp_path):
    assert write_and_read(tmp_path, "time,cqi\n0,1\n#N/A,2\n2,3\n").skipped_rows == 1


def test_packet_sizes_parsed_as_cqis_suggest_kind_option(tmp_path):
    text = "Time,udp.length\n0,700\n1,800\n"
    with pytest.raises(InputError, match="--kind packets"):
        write_and_read(tmp_path, text, value_column="udp.length")
    assert write_and_read(tmp_path, text, value_column="udp.length", kind="packets").values.tolist() == [700, 800]


def test_line_count_above_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_nr.link.traces.rows.MAX_LINES", 3)
    assert len(write_and_read(tmp_path, "time,cqi\n0,1\n1,2\n").values) == 2
    with pytest.raises(InputError, match="at most 3 lines"):
        write_and_read(tmp_path, "time,cqi\n0,1\n1,2\n2,3\n")


def test_options_select_columns_unit_and_rows(tmp_path):
    text = "tick,imsi,a,b\n0,1,3,4\n0,2,9,9\n500,1,5,6\n"
    trace = write_and_read(tmp_path, text, time_column="tick", value_column="b", time_unit="ms", where={"imsi": 1})
    assert (trace.times_s.tolist(), trace.values.tolist()) == ([0, 0.5], [4, 6])
    with pytest.raises(InputError, match="no row has '3' in column 'imsi', which holds '1', '2'"):
        write_and_read(tmp_path, text, time_column="tick", value_column="b", where={"imsi": 3})


def test_trace_command_lists_sources_and_filters_by_source(tmp_path):
    path = tmp_path / "capture.csv"
    path.write_text("Time,Source,Length\n0,[b]net,100\n1,phone,60\n2,[b]net,300\n")
    assert "[b]net" in CliRunner().invoke(app, ["trace", str(path)]).stdout
    options = ["--source", "[b]net", "--json", "--plot", str(tmp_path / "rate.png")]
    summary = json.loads(CliRunner().invoke(app, ["trace", str(path), *options]).stdout)
    assert [summary[key] for key in ("kind", "samples", "duration_s", "mean")] == ["packets", 2, 2, 200]
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("2025-03-30 01:59:59 GMT+1", "2025-03-30 03:00:00 GMT+2"),
        ("2025-10-26 02:59:59 UTC+02:00", "2025-10-26 02:00:00 UTC+01:00"),
        ("2025-03-09 1:59:59 AM GMT-5", "2025-03-09 3:00:00 AM GMT-4"),
        ("2025-03-30 00:59:59 GMT", "2025-03-30 02:00:00 GMT+1"),
        ("2025-10-05 01:59:59 (UTC+9:30)", "2025-10-05 03:00:00 (UTC+10:30)"),
        ("2025-03-30 01:59:59 +0100 CET", "2025-03-30 03:00:00 +0200 CEST"),
        ("Sun Mar 30 2025 01:59:59 GMT+0100 (Standard Time)", "Sun Mar 30 2025 03:00:00 GMT+0200 (Summer Time)"),
        ("Sun Mar 30 01:59:59 GMT+01:00 2025", "Sun Mar 30 03:00:00 GMT+02:00 2025"),
        ("30.03.2025 01:59:59 GMT+1", "30.03.2025 03:00:00 GMT+2"),
        ("20250330T015959 GMT+1", "20250330T030000 GMT+2"),
        ("01:59:59 utc+1", "03:00:00 utc+2"),
        ("23:59:59+01:00", "00:00:00+01:00"),
    ],
)
def test_interval_is_preserved_across_utc_offset_change(tmp_path, before, after):
    trace = write_and_read(tmp_path, f"time,cqi\n{before},9\n{after},10\n")
    assert (trace.times_s.tolist(), trace.values.tolist()) == ([0, 1], [9, 10])


# The format of 5G-LENA's RxPacketTrace.txt, whose uplink rows lack the CQI field.
LENA_LOG = (
    "Time\tdirection\trnti\tSINR(dB)\tCQI\tcorrupt\n0.1\tUL\t1\t9\t0\n0.2\tDL\t1\t40\t15\t0\n0.3\tDL\t1\t40\t15\t0\n"
)


def test_row_with_wrong_field_count_is_rejected_unless_filtered_out(tmp_path):
    with pytest.raises(InputError, match=r"both directions \(UL, DL\): add `where: {direction: DL}`"):
        write_and_read(tmp_path, LENA_LOG)
    assert write_and_read(tmp_path, LENA_LOG, where={"rnti": 1, "direction": "DL"}).values.tolist() == [15, 15]
    for options in ({"where": {"direction": "UL"}}, {"both_directions": True}):
        with pytest.raises(InputError, match="line 2 has 5 fields, not 6"):
            write_and_read(tmp_path, LENA_LOG, **options)
    with pytest.raises(InputError, match="line 5 has 5 fields"):
        write_and_read(tmp_path, LENA_LOG + "DL\t1\t40\t15\t0\n", where={"direction": "DL"})


@pytest.mark.parametrize(
    ("text", "advice", "selection"),
    [
        ("t,src,dst,len\n0,a,b,10\n1,b,a,5\n2,a,b,30\n", "`source: ADDRESS`.* a, b", {"source": "a"}),
        ("t,src,len\n0,a,10\n1,b,5\n2,a,30\n", "`source: ADDRESS`", {"source": "a"}),
        ("t,dst,len\n0,b,10\n1,a,5\n2,b,30\n", "`destination: ADDRESS`", {"destination": "b"}),
        ("t,src,dir,len\n0,a,in,10\n1,b,out,5\n2,c,in,30\n", "`where: {dir: in}`", {"where": {"dir": "in"}}),
    ],
)
def test_bidirectional_capture_requires_direction_selection(tmp_path, text, advice, selection):
    assert len(write_and_read(tmp_path, text).values) == 3
    with pytest.raises(InputError, match=f"trace.csv: .*both directions.*{advice}"):
        load_spec_trace(Traffic(trace=tmp_path / "trace.csv"))
    assert load_spec_trace(Traffic(trace=tmp_path / "trace.csv", **selection)).values.tolist() == [10, 30]
    assert load_spec_trace(Traffic(trace=tmp_path / "trace.csv", both_directions=True)).values.tolist() == [10, 5, 30]


def format_table(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


def sample_snrs_db(rng, shape):
    """Return slowly varying SNRs, with an independent series in each column."""
    return (10 + rng.normal(0, 5, shape[1:]) + rng.normal(0, 0.3, shape).cumsum(axis=0)).round(1)


@pytest.mark.parametrize("labels", [("0", "1"), ("left", "right"), ("3", "17", "40", "41")])
@pytest.mark.parametrize(("jitter_s", "loss_fraction"), [(0, 0), (0, 0.1), (0.9, 0), (0.9, 0.3)])
def test_any_column_that_separates_series_is_named(tmp_path, labels, jitter_s, loss_fraction):
    rng = np.random.default_rng(0)
    shape = (200, len(labels))
    times_s = np.arange(200)[:, None] + rng.uniform(0, jitter_s, shape).round(4)
    table = pd.DataFrame({"time": times_s.ravel(), "probe": labels * 200, "snr": sample_snrs_db(rng, shape).ravel()})
    table = table[rng.random(len(table)) >= loss_fraction].sort_values("time", kind="stable")
    text = table.to_csv(index=False)
    with pytest.raises(InputError, match=r"column 'probe' holds several .* where"):
        write_and_read(tmp_path, text)
    expected_values = table["snr"][table["probe"] == labels[1]].tolist()
    assert write_and_read(tmp_path, text, where={"probe": labels[1]}).values.tolist() == expected_values
    assert len(write_and_read(tmp_path, text, one_series=True).values) == len(table)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (format_table(time=np.arange(90) // 9, a=np.arange(90) % 3, b=np.arange(90) // 3 % 3, cqi=7), "a"),
        (format_table(time=[*range(200), *range(50, 70)], cc=[0] * 200 + [1] * 20, cqi=7), "cc"),
        (format_table(time=np.arange(40) / 10, rnti=[11, 12] * 20, packetSize=250), "rnti"),
        (format_table(time=np.arange(40) / 10, imsi=[1] * 20 + [2] * 20, length=250), "imsi"),
        (format_table(time=np.arange(40) / 10, lcid=[4, 5] * 20, length=250), "lcid"),
        (format_table(time=np.arange(40) // 2, imsi=[0, 1] * 20, cqi=7), "imsi"),
    ],
    ids=["two key columns", "brief second carrier", "RNTIs", "IMSIs", "bearers", "IMSIs from 0"],
)
def test_log_or_capture_of_several_series_is_rejected(tmp_path, text, name):
    with pytest.raises(InputError, match=f"column '{name}' holds several"):
        write_and_read(tmp_path, text)


@pytest.mark.parametrize("rows_per_timestamp", [1, 2, 4])
def test_handovers_and_measurements_do_not_separate_series(tmp_path, rows_per_timestamp):
    rng = np.random.default_rng(0)
    cqis = rng.integers(1, 16, 600)
    text = format_table(
        time=np.arange(600) // rows_per_timestamp,
        cqi=cqis,
        mcs=2 * cqis - 2,
        cell=np.arange(600) // 10 % 2,
        state=rng.choice(["idle", "active"], 600),
        latency=rng.integers(10, 100, 600),
    )
    assert write_and_read(tmp_path, text).values.tolist() == cqis.tolist()


@pytest.mark.parametrize(
    ("name", "placeholder", "ue_id"),
    [
        *[("imsi", placeholder, "1") for placeholder in ("0", "-1", "000000000000000", "unknown", "?", "N/A")],
        ("rnti", "0x0000", "0x4601"),
        ("rnti", "65535", "70"),
        ("ue_id", "0", "17921"),
        ("ue_index", "-1", "0"),
    ],
)
def test_placeholder_is_not_a_second_ue(tmp_path, name, placeholder, ue_id):
    ids = [placeholder, ue_id, ue_id, placeholder, ue_id]
    assert len(write_and_read(tmp_path, format_table(time=range(5), cqi=7, **{name: ids})).values) == 5


def test_several_sources_with_one_destination_are_one_direction(tmp_path):
    assert write_and_read(tmp_path, "t,src,dst,len\n0,a,ue,10\n1,b,ue,5\n").mixed_directions is None


@pytest.mark.parametrize(
    ("text", "options"),
    [
        *[(f"Time,{name}\n0,-10\n1,20\n", {}) for name in ("SINR(dB)", "snr", "SS-SINR", "avgSinr", "RSSNR")],
        ("Time;size;SINR\n0;9;\u221210,0\n1;9;20,0\n", {}),
        *[(f"Time,{name}\n0,0.1\n1,100\n", {}) for name in ("sinr_linear", "sinrLinear", "SINRLin", "snr (lin)")],
        ("Time,CQI,sinr\n0,1,0.1\n1,2,100\n", {"snr_unit": "linear"}),
        ("% time\tcellId\tIMSI\tRNTI\trsrp\tsinr\n0\t1\t0\t1\t1e-13\t0.1\n1\t1\t1\t1\t1e-12\t100\n", {}),
        ("Time,CQI,SNR\n0,1,-10\n1,2,20\n", {"value_column": "SNR"}),
        ("Time,CQI,SNR\n0,1,-10\n1,2,20\n", {"trace_kind": "snr"}),
        ("Time,CQI,SNR\n0,1,-10\n1,2,20\n", {"value_column": 3}),
        ("0,-10\n1,20\n", {"time_column": 1, "value_column": 2, "trace_kind": "snr"}),
    ],
)
def test_channel_trace_loads_snr_in_db(tmp_path, text, options):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    trace = load_spec_trace(Channel(trace=tmp_path / "log.csv", **options))
    assert (trace.kind, trace.values.tolist(), trace.period_s) == ("snr", [-10, 20], 2)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Time,SINR\n0,3\n1,5\n", {"value_column": "SINR", "kind": "cqi"}),
        ("Time,Quality (dB)\n0,3\n1,5\n", {"value_column": "Quality (dB)"}),
        ("0,3\n1,5\n", {"time_column": 1, "value_column": 2}),
    ],
)
def test_possible_db_column_is_not_parsed_as_cqi(tmp_path, text, options):
    with pytest.raises(InputError, match="may not contain CQIs"):
        write_and_read(tmp_path, text, **options)


@pytest.mark.parametrize(
    ("text", "options", "period_s"),
    [
        ("# bytes, seconds until the next\n900,0.25\n1,0.5\n700,1\n", {}, 1.75),
        ("# made by, a, b\n\n900;0,25\n;\n \n1;0,5\n700;\n", {}, 1.125),
        ("frame,gap (ms)\n900,250\n1,100\n-,400\n700,1000\n", {}, 1.75),
        ("  900   250\n    1   500\n  700  1000\n", {"delimiter": " ", "time_unit": "ms"}, 1.75),
        ("900,2\n1,0.25\n700,0.5\n", {"gaps": "since-previous"}, 2.75),
        ("900,0.25,a\n1,0.25,a\n5,0.25,b\n700,1,a\n", {"where": {"3": "a"}}, 1.75),
        ("900,10\n1,10.25\n700,10.75\n", {"gaps": None}, 1.125),
    ],
)
def test_positional_columns_and_gaps_give_expected_times(tmp_path, text, options, period_s):
    (tmp_path / "xr.csv").write_text(text)
    default_options = {"value_column": 1, "time_column": 2, "gaps": "until-next"}
    trace = load_spec_trace(Traffic(trace=tmp_path / "xr.csv", **default_options | options))
    assert (trace.times_s.tolist(), trace.values.tolist(), trace.period_s) == ([0, 0.25, 0.75], [900, 1, 700], period_s)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("900,0.0331\n800,0.0339\n700,0.0338\n600,0.0340\n", {}, "line 3: .* set gaps"),
        ("900,0.1\n800,\n700,0.1\n", {"gaps": "until-next"}, "line 2: .* not a number"),
        ("900,0.1\n800,-0.1\n700,0.1\n", {"gaps": "until-next"}, "line 2: .* is not a valid gap"),
        ("900,0.1\n800,0.2\n", {"time_column": 3}, "no 3 column"),
        ("900,0.1\n800,0.2\n", {"value_column": 0}, "positions count from 1"),
        ("900,0.1\n800,0.2\n", {"gaps": True}, "gaps: should be 'until-next' or 'since-previous'"),
    ],
)
def test_invalid_positions_and_gaps_are_rejected(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, text, kind="packets", **{"value_column": 1, "time_column": 2} | options)


def test_numeric_column_name_takes_precedence_over_position(tmp_path):
    assert write_and_read(tmp_path, "time,1,2\n0,3,4\n1,5,6\n", value_column="2").values.tolist() == [4, 6]


@pytest.mark.skipif(
    not RECORDED_DIRECTORY.is_dir(), reason="the recorded traces are not in ../shared/traces or $SB3_NR_TRACES"
)
class TestRecordedFiles:
    @pytest.mark.parametrize(
        ("name", "sample_count", "duration_s"),
        [
            ("ucc_static", 2143, 2281),
            ("ucc_driving", 1981, 2089),
            ("ucc_driving_gaps", 1155 - 433, 729),
            ("tractor_moving", 2846, 711.5),
            ("tractor_long_gap", 2103, 1109.5),
        ],
    )
    def test_cqi_log_has_expected_sample_count_and_duration(self, name, sample_count, duration_s):
        trace = read_trace(RECORDED_DIRECTORY / f"cqi_{name}.csv")
        assert (trace.kind, len(trace.values), trace.duration_s) == ("cqi", sample_count, duration_s)

    @pytest.mark.parametrize(
        ("name", "packet_count", "size_bytes"),
        [("youtube", 4410, 5_587_020), ("netflix", 3231, 9_528_940), ("video_call", 3097, 1_658_844)],
    )
    def test_capture_has_expected_downlink_packets(self, name, packet_count, size_bytes):
        trace = read_trace(RECORDED_DIRECTORY / f"packets_tractor_{name}.csv", source="172.30.1.250")
        assert (len(trace.values), trace.values.sum()) == (packet_count, size_bytes)

    def test_log_with_rounded_timestamps_is_rejected(self):
        with pytest.raises(InputError, match="clock is unusable"):
            read_trace(RECORDED_DIRECTORY / "cqi_tractor_lost_clock.csv")
