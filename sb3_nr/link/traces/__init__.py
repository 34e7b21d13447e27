"""The reader of recorded CQI logs, SNR logs and packet captures in CSV files. Importing it imports pandas."""

from sb3_nr.link.traces.reader import Trace, load_spec_trace, read_trace

__all__ = ["Trace", "load_spec_trace", "read_trace"]
