"""Record types: the NumPy structured arrays in which compiled code keeps its state.

A record type is a class with one annotated field on each line::

    class HarqProcess(Record):
        tbs_bits: int
        deadline_ms: float
        is_decoded: Flag

    processes = HarqProcess.zeros((link_count, 16), deadline_ms=np.inf)

A kernel reads `processes[link_index, harq_id].tbs_bits`, and Python reads the column `processes["tbs_bits"]`. The
classes here are never instantiated, and the arrays are plain `np.ndarray`s. The classes give the dtype, and let an IDE
and mypy follow each field.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self, overload

import numpy as np
from numpy.typing import DTypeLike

Flag = int
"""A field that is 0 or 1."""

# Narrow fields keep a table small where an inner loop reads it.
Bool = Annotated[bool, np.bool_]
Int16 = Annotated[int, np.int16]
Int32 = Annotated[int, np.int32]
Float32 = Annotated[float, np.float32]

_FIELD_DTYPES = {int: np.int64, float: np.float64}
_CACHE_LINE_BYTES = 64


class Record:
    """The base class of record types. Fields are aligned as in a C struct.

    A field annotated as `int`, `Flag` or `float` takes 64 bits. `Annotated[python_type, dtype]` gives it another dtype,
    which may be that of an array, such as `(np.int64, 4)`.
    """

    dtype: ClassVar[np.dtype]

    def __init_subclass__(cls) -> None:
        fields = [
            (name, _FIELD_DTYPES.get(annotation) or annotation.__metadata__[0])
            for name, annotation in cls.__annotations__.items()
        ]
        cls.dtype = np.dtype(fields, align=True)

    if TYPE_CHECKING:  # outside kernels, a single record's fields are read and written by name

        def __getitem__(self, field_name: str, /) -> Any: ...
        def __setitem__(self, field_name: str, value: Any, /) -> None: ...

    @overload
    @classmethod
    def zeros(cls, shape: int, **fields: object) -> RecordArray[Self]: ...
    @overload
    @classmethod
    def zeros(cls, shape: tuple[int, ...], **fields: object) -> RecordMatrix[Self]: ...
    @classmethod
    def zeros(cls, shape: int | tuple[int, ...], **fields: object) -> np.ndarray:
        """Create an array of records of this type.

        :param shape: The shape of the array.
        :param fields: Initial values by field name, each broadcast to `shape`. The other fields are 0.
        """
        records = np.zeros(shape, cls.dtype)
        for name, values in fields.items():
            records[name] = values
        return records


class RecordArray[Item: Record](np.ndarray):
    """The annotation for a one-dimensional structured array of `Item.dtype`."""

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __getitem__(self, key: int, /) -> Item: ...
        @overload
        def __getitem__(self, key: slice, /) -> Self: ...
        @overload
        def __getitem__(self, key: Any, /) -> Any: ...
        def __getitem__(self, key: Any, /) -> Any: ...
        def __iter__(self) -> Iterator[Item]: ...  # type: ignore[override]


class RecordMatrix[Item: Record](np.ndarray):
    """The annotation for a two-dimensional structured array of `Item.dtype`."""

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __getitem__(self, key: int, /) -> RecordArray[Item]: ...
        @overload
        def __getitem__(self, key: tuple[int, int], /) -> Item: ...
        @overload
        def __getitem__(self, key: Any, /) -> Any: ...
        def __getitem__(self, key: Any, /) -> Any: ...
        def __iter__(self) -> Iterator[RecordArray[Item]]: ...  # type: ignore[override]


def create_aligned_array(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Create an array of zeros that starts at a cache line, which halves the time of a SIMD load.

    :param shape: The shape of the array.
    :param dtype: The type of its elements.
    """
    buffer = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % _CACHE_LINE_BYTES)


def copy_records(records: np.ndarray) -> Any:
    """Copy a structured array as bytes, which is many times faster than NumPy's copy, field by field.

    :param records: A contiguous structured array.
    """
    return np.ndarray(records.shape, records.dtype, bytearray(records.view(np.uint8)))


def create_parameter_record(parameters: NamedTuple) -> np.ndarray:
    """Return an array of one record with the fields of a tuple, which a kernel reads faster than the tuple.

    :param parameters: A named tuple of floats.
    """
    return np.array([tuple(parameters)], [(name, np.float64) for name in parameters._fields])
