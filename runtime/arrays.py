"""The kinds of array that callers bring: each becomes a NumPy array or a torch GPU tensor."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tilegate.runtime import dlpack
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import EXPECTED_DTYPES, NUMPY_DTYPES, Spec, describe, dtype_name

ALIGNMENT = 64
"""What kernels assume of an array's address, in bytes. Our own on a CPU need only its elements aligned."""

_INT32 = np.iinfo(np.int32)
_cached_dtype_name = cache(dtype_name)


def adopt(name: str, given: Any) -> Any:
    """The same memory as a NumPy array if it is the host's, or else as a torch tensor."""
    if isinstance(given, np.ndarray):
        return np.asarray(given).view(np.int8) if dtype_of(given) == "i8" else np.asarray(given)
    if is_tensor(given):
        if given.layout is not sys.modules["torch"].strided:
            raise InputError(f"{name}: got a tensor of layout {given.layout}; expected a dense one")
        if given.is_cuda:
            return given.view(torch_dtype("i8")) if dtype_of(given) == "i8" else given
        if given.device.type != "cpu":
            raise InputError(f"{name}: got a tensor on {given.device}; expected one on cpu or cuda")
        return _tensor_to_numpy(name, given.detach())
    if not hasattr(given, "__dlpack__"):
        expected = "a NumPy array, a torch tensor or another DLPack array"
        raise InputError(
            f"{name}: got {'None' if given is None else type(given).__name__}; expected {expected}"
        )
    try:
        if given.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.ROCM):
            return adopt(name, __import__("torch").from_dlpack(given))
        return adopt(name, dlpack.to_numpy(given))
    except (RuntimeError, BufferError, ImportError) as problem:
        raise InputError(f"{name}: cannot read this {type(given).__name__} by DLPack: {problem}") from None


def like(given: Any, result: Any) -> Any:
    """An adopted array as the kind of array that `given` is."""
    on_host = isinstance(result, np.ndarray)
    if isinstance(given, np.ndarray):
        return result
    if is_tensor(given):
        if not on_host:
            return result
        torch = sys.modules["torch"]
        as_integers = result.view(f"i{result.itemsize}")
        return torch.from_numpy(as_integers).view(getattr(torch, result.dtype.name))
    if hasattr(given, "__array_namespace__"):
        return given.__array_namespace__().from_dlpack(dlpack.exportable(result) if on_host else result)
    return result


def unsigned(array: Any) -> Any:
    """Adopted bytes as uint8."""
    return array.view(np.uint8 if isinstance(array, np.ndarray) else sys.modules["torch"].uint8)


def dtype_of(array: Any) -> str:
    return _cached_dtype_name(array.dtype)


def type_of(array: Any) -> str:
    return describe(array.shape, dtype_of(array))


def spec_of(name: str, example: Any) -> Spec:
    if isinstance(example, Spec):
        return example
    array = adopt(name, example)
    if dtype_of(array) not in NUMPY_DTYPES:
        raise _wrong_dtype(name, type_of(array))
    is_unsigned = str(getattr(example, "dtype", "")).endswith("uint8")
    return Spec(tuple(array.shape), "uint8" if is_unsigned else dtype_of(array))


def common_gpu(names: Sequence[str], arrays: Sequence[Any]) -> int | None:
    """The number of the GPU that holds all these adopted arrays; None if the host does."""
    places = [None if isinstance(array, np.ndarray) else array.get_device() for array in arrays]
    for name, place in zip(names, places, strict=True):
        if place != places[0]:
            got, expected = ("cpu" if gpu is None else f"cuda:{gpu}" for gpu in (place, places[0]))
            raise InputError(f"{name}: got an array on {got}; expected it on {expected}, where {names[0]} is")
    return places[0] if places else None


def empty(shape: Sequence[int], dtype: str) -> np.ndarray:
    """An aligned host array."""
    size = math.prod(shape) * NUMPY_DTYPES[dtype].itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, NUMPY_DTYPES[dtype], memory.data, -memory.ctypes.data % ALIGNMENT)


def empty_beside(other: Any, shape: Sequence[int], dtype: str) -> Any:
    """An aligned array on the device of the adopted array `other`."""
    return (
        empty(shape, dtype)
        if isinstance(other, np.ndarray)
        else other.new_empty(shape, dtype=torch_dtype(dtype))
    )


def copy_as(array: Any, shape: Sequence[int]) -> Any:
    copy = empty_beside(array, shape, dtype_of(array))
    copy[...] = (array if isinstance(array, np.ndarray) else array.detach()).reshape(shape)
    return copy


@cache
def torch_dtype(dtype: str) -> Any:
    return getattr(sys.modules["torch"], NUMPY_DTYPES[dtype].name)


def dense(array: Any, dtype: str, host_alignment: int = 1) -> Any:
    """Row-major, aligned and of `dtype`; the array itself if it is all that already.

    Indices that int32 cannot hold become its extremes, and so stay out of range.
    """
    narrows = dtype == "i32" and dtype_of(array) == "i64"
    if isinstance(array, np.ndarray):
        flags = array.flags  # far quicker to read than the address
        is_aligned = flags.aligned and (host_alignment == 1 or array.ctypes.data % host_alignment == 0)
        is_laid_out = flags.c_contiguous and is_aligned
        if is_laid_out and array.dtype.isnative and dtype_of(array) == dtype:
            return array
        copy = empty(array.shape, dtype)
        copy[...] = array.clip(_INT32.min, _INT32.max) if narrows else array
        return copy
    if dtype_of(array) == dtype and array.is_contiguous() and array.data_ptr() % ALIGNMENT == 0:
        return array
    source = array.detach().clamp(_INT32.min, _INT32.max) if narrows else array.detach()
    return source.new_empty(source.shape, dtype=torch_dtype(dtype)).copy_(source)


def finish_stream(gpu: int) -> None:
    """Waits for torch's current stream, before work on another one reads its tensors."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_current_stream_capturing():
        raise InputError("this call runs through IREE, and so cannot be captured in a CUDA graph")
    cuda.current_stream(gpu).synchronize()


def mask_as_bytes(mask: Any) -> Any:
    """A view of a NumPy or torch array of booleans. Anything else stays as it is."""
    if dtype_name(getattr(mask, "dtype", None)) != "i1" or not hasattr(mask, "view"):
        return mask
    return mask.view(sys.modules["torch"].int8 if is_tensor(mask) else np.int8)


def is_tensor(given: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(given, torch.Tensor)


def _tensor_to_numpy(name: str, tensor: Any) -> np.ndarray:
    if dtype_of(tensor) not in NUMPY_DTYPES:
        raise _wrong_dtype(name, type_of(tensor))
    as_integers = tensor.resolve_neg().view(torch_dtype(f"i{8 * tensor.itemsize}"))
    return as_integers.numpy().view(NUMPY_DTYPES[dtype_of(tensor)])


def _wrong_dtype(name: str, got: str) -> InputError:
    return InputError(f"{name}: got {got}; expected {EXPECTED_DTYPES}")
