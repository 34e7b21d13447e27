"""Types of record fields that hold one value for each numerology."""

from typing import Annotated

import numpy as np

from sb3_nr import nr

Int32PerNumerology = Annotated[np.ndarray, (np.int32, len(nr.NUMEROLOGIES))]
IntPerNumerology = Annotated[np.ndarray, (np.int64, len(nr.NUMEROLOGIES))]
FloatPerNumerology = Annotated[np.ndarray, (np.float64, len(nr.NUMEROLOGIES))]
