"""The two things we need of DLPack that NumPy lacks: narrow floats, and lending memory by address."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

HOST, CUDA, ROCM = 1, 2, 10
_UNSIGNED = 1
_NARROW_FLOATS: dict[tuple[int, int, int], np.dtype[Any]] = {
    (4, 16, 1): np.dtype(ml_dtypes.bfloat16),
    (10, 8, 1): np.dtype(ml_dtypes.float8_e4m3fn),
    (12, 8, 1): np.dtype(ml_dtypes.float8_e5m2),
    (14, 8, 1): np.dtype(ml_dtypes.float8_e8m0fnu),
    (17, 4, 2): np.dtype(np.uint8),  # pairs of e2m1
}
"""By DLPack's type code, bits and lanes."""
_CAPSULE_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
_VERSIONED_HEADER_BYTES = 32
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class Window:
    """Lends any bytes to IREE, read-only ones too, one capsule at a time.

    There is no deleter, so IREE's threads never call into Python. IREE looks for one when it drops
    a buffer, which may be as Python exits, so the record is never freed.
    """

    def __init__(self, device_type: int, device_id: int) -> None:
        self._size = ctypes.c_int64()
        self._record = _ManagedTensor(
            None, device_type, device_id, 1, _UNSIGNED, 8, 1, ctypes.addressof(self._size)
        )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._record))

    def capsule(self, address: int, size: int) -> Any:
        self._record.data, self._size.value = address, size
        return _new_capsule(ctypes.addressof(self._record), _CAPSULE_NAME, None)


def _tensor_in(capsule: Any) -> _ManagedTensor:
    """Only the fields up to `byte_offset` are the same in both kinds of capsule."""
    name = _capsule_name(capsule)
    header = _VERSIONED_HEADER_BYTES if name == _VERSIONED_NAME else 0
    return _ManagedTensor.from_address(_capsule_pointer(capsule, name) + header)


def address_in(capsule: Any) -> int:
    tensor = _tensor_in(capsule)
    return int(tensor.data + tensor.byte_offset)


class _AsIntegers:
    """Exports another library's narrow floats as unsigned integers, and notes their `dtype`."""

    def __init__(self, foreign: Any) -> None:
        self.foreign = foreign
        self.dtype: np.dtype[Any] | None = None

    def __dlpack__(self, **options: object) -> Any:
        # Only the versioned capsule, which the options ask for, can say that the memory is writable.
        tensor = _tensor_in(capsule := self.foreign.__dlpack__(**options))
        self.dtype = _NARROW_FLOATS.get((tensor.type_code, tensor.bits, tensor.lanes))
        if self.dtype is not None:
            tensor.type_code, tensor.bits, tensor.lanes = _UNSIGNED, 8 * self.dtype.itemsize, 1
        return capsule


class _AsFloats:
    """Exports a NumPy array of narrow floats under their `type_code`."""

    def __init__(self, array: np.ndarray, type_code: int) -> None:
        self.integers, self.type_code = array.view(f"u{array.itemsize}"), type_code

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.integers.__dlpack__(**options)
        _tensor_in(capsule).type_code = self.type_code
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST, 0


def to_numpy(foreign: Any) -> np.ndarray:
    export: Any = _AsIntegers(foreign)
    array = np.from_dlpack(export)
    return array if export.dtype is None else array.view(export.dtype)


def exportable(array: np.ndarray) -> Any:
    codes = [code for (code, _, lanes), dtype in _NARROW_FLOATS.items() if (dtype, lanes) == (array.dtype, 1)]
    return _AsFloats(array, *codes) if codes else array
