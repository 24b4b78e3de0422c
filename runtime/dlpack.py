"""The two things we need of DLPack that NumPy lacks: bfloat16, and lending memory by address."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

HOST, CUDA, ROCM = 1, 2, 10
_UNSIGNED, _BFLOAT = 1, 4
_CAPSULE_NAME = b"dltensor"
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


class _Retyped:
    """Exports `array`, with the type code `old` changed to `new`."""

    def __init__(self, array: Any, old: int, new: int) -> None:
        self.array, self.old, self.new = array, old, new
        self.was_retyped = False

    def __dlpack__(self, **_: object) -> Any:
        capsule = self.array.__dlpack__()
        record = _ManagedTensor.from_address(_capsule_pointer(capsule, _CAPSULE_NAME))
        if record.type_code == self.old:
            record.type_code, self.was_retyped = self.new, True
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST, 0


def to_numpy(foreign: Any) -> np.ndarray:
    try:
        return np.from_dlpack(foreign)
    except (RuntimeError, BufferError):
        export = _Retyped(foreign, _BFLOAT, _UNSIGNED)
        array = np.from_dlpack(export)
        return array.view(ml_dtypes.bfloat16) if export.was_retyped else array


def exportable(array: np.ndarray) -> Any:
    is_bfloat = array.dtype == ml_dtypes.bfloat16
    return _Retyped(array.view(np.uint16), _UNSIGNED, _BFLOAT) if is_bfloat else array
