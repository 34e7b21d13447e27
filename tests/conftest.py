"""Settings for every test, and for the processes that tests start."""

import os
import signal

os.environ["OMP_NUM_THREADS"] = "1"  # pytest's workers already fill the cores
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime otherwise reports to Microsoft

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
