"""Host arrays to and from DLPack. NumPy knows no bfloat16, so that crosses as uint16."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

HOST, CUDA = 1, 2
_UNSIGNED, _BFLOAT = 1, 4
_TYPE_CODE_OFFSET = 20  # in a DLTensor, after the data pointer, the device and the rank
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Retyped:
    """Exports `array`, with the type code `old` changed to `new`."""

    def __init__(self, array: Any, old: int, new: int) -> None:
        self.array, self.old, self.new = array, old, new
        self.was_retyped = False

    def __dlpack__(self, **_: object) -> Any:
        capsule = self.array.__dlpack__()
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_OFFSET)
        if code.value == self.old:
            code.value, self.was_retyped = self.new, True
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
