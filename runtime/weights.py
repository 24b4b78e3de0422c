"""A model's weights: bound once where they lie, or read from and written to .safetensors."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError
from tilegate.runtime.hal import Bound, Device, abandon_after_fork
from tilegate.runtime.plan import Plan, Weight
from tilegate.runtime.quantized import arrays_in
from tilegate.runtime.replays import Replays
from tilegate.runtime.spec import NUMPY_DTYPES, describe
from tilegate.runtime.strides import address_of

_FP8 = {"F8_E4M3": "f8E4M3FN", "F8_E5M2": "f8E5M2"}
_LENGTH_BYTES = 8
"""A .safetensors file begins with the length of its header."""


class _Binding(NamedTuple):
    bound: Bound
    sources: list[int]
    """Where the source's arrays lay."""
    memory: list[Any]
    """Keeps alive what the buffers borrow, and keeps the addresses of the rest from being used again."""


class Weights:
    def __init__(self, plan: Plan, source: Mapping[str, Any] | None = None) -> None:
        """`source` has each weight under one of its keys, and is read again at every call."""
        self.plan, self._source = plan, source
        keys = [] if source is None else _keys_in(source, plan)
        self._keys, self._state_keys = keys[: len(plan.weights)], keys[len(plan.weights) :]
        self._bindings: dict[Device, _Binding] = {}
        self.has_cuda_tensors = False
        first = len(plan.buffers) - len(plan.weights)
        self.aligned = {number - first for number in plan.aligned if number >= first}
        if isinstance(source, dict):  # another mapping may read a file for each, and is checked as it does
            for weight, given in zip(plan.weights, self._given(), strict=True):
                _check(weight, given)

    def on(self, device: Device) -> Bound:
        """Memory that the device can read is borrowed, and a host's is uploaded once."""
        with device.lock:
            if device not in self._bindings or self._bindings[device].sources != self._addresses():
                self._bindings.pop(device, None)
                with device.current():
                    self._bindings[device] = self._bind(device)
            return self._bindings[device].bound

    def with_state(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """All inputs of a call: the caller's, and then the buffers that the model writes to."""
        if not self.plan.state:
            return arguments
        given, names = arrays_in(arguments), [each.name for each in self.plan.inputs[: -len(self.plan.state)]]
        if len(given) != len(names):
            raise InputError(f"arguments: got {len(given)}; expected {len(names)}: {', '.join(names)}")
        return [*given, *map(self._required_source().__getitem__, self._state_keys)]

    def write(self, path: Path, shard: slice = slice(None)) -> None:
        """Tied weights are stored once, and the metadata says under which key."""
        from safetensors.numpy import save_file  # a machine that only runs operators may lack it

        held = _held_by(self.plan)[shard]
        source = self._required_source() if held else {}
        named = zip(held, [*self._keys, *self._state_keys][shard], strict=True)
        tensors = {name: _to_save(name, source[key]) for (name, *_), key in named}
        tied = {alias: name for name, *aliases in held for alias in aliases}
        save_file(tensors, path, {"format": "pt", **tied})

    def fetch(self, index: int, gpu: int | None) -> Any:
        """One weight, with its axes in the kernels' order. If it lies on `gpu`, it is also dense."""
        weight = self.plan.weights[index]
        _check(weight, given := self._required_source()[self._keys[index]])
        array = _permuted(arrays.adopt(weight.name, given), weight.axes)
        place = arrays.common_gpu([weight.name], [array])
        if place not in (None, gpu):
            expected = "cpu" if gpu is None else f"cuda:{gpu} or cpu"
            raise InputError(f"{weight.name}: got a weight on cuda:{place}; expected it on {expected}")
        if place != gpu or 0 in array.shape:
            return array
        dense = arrays.dense(array, weight.dtype, arrays.ALIGNMENT if index in self.aligned else 1)
        if dense is not array:
            self._move(self._keys[index], given, _permuted(dense, np.argsort(weight.axes).tolist()))
        return dense

    def on_host(self, index: int) -> np.ndarray:
        """One weight with its axes in the kernels' order, copied from a GPU if it lies on one."""
        weight = self.plan.weights[index]
        _check(weight, given := self._required_source()[self._keys[index]])
        return _permuted(_host_array(weight.name, given), weight.axes)

    def _required_source(self) -> Mapping[str, Any]:
        if self._source is None:
            raise InputError(
                f"weights: got none; expected the {len(_held_by(self.plan))} of this model, "
                'as in tg.load(path, weights="model.safetensors")'
            )
        return self._source

    def _given(self) -> list[Any]:
        return list(map(self._required_source().__getitem__, self._keys)) if self.plan.weights else []

    def _addresses(self) -> list[int]:
        return list(map(address_of, self._given()))

    def _bind(self, device: Device) -> _Binding:
        buffers, addresses, memory = device.holding(), [], []
        abandon_after_fork(self)
        for index, weight in enumerate(self.plan.weights):
            memory.append(array := self.fetch(index, None if device.is_host else device.index))
            if 0 in array.shape:
                buffers.append(device.allocate(int(weight.bytes)))
                addresses.append(0 if device.is_host else device.address_of(buffers[-1]))
            elif isinstance(array, np.ndarray) and not device.is_host:
                buffers.append(device.upload(arrays.dense(array, weight.dtype)))
                addresses.append(device.address_of(buffers[-1]))
            else:
                addresses.append(address_of(array))
                buffers.append(device.borrow(addresses[-1], int(weight.bytes)))
        self.has_cuda_tensors = any(map(_is_cuda, memory))
        return _Binding(Bound(buffers, addresses, Replays()), self._addresses(), memory)

    def _move(self, key: str, old: Any, copy: Any) -> None:
        """The source takes over the copy that had to be made, so that there is still only one."""
        if hasattr(old, "is_inference"):
            with sys.modules["torch"].inference_mode(old.is_inference()):
                old.data = arrays.like(old, copy).view(old.dtype)
        elif isinstance(self._source, _Read):
            self._source[key] = copy


class _Read(dict[str, Any]):
    """Arrays from a file, which nobody else holds."""


class TensorFile:
    """A .safetensors file. The library checks it, but its reader for NumPy knows no FP8."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import safetensors

        self._file, content = safetensors.safe_open(path, "numpy"), np.memmap(path, mode="r")
        start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
        self._header, self._data = json.loads(content[_LENGTH_BYTES:start].tobytes()), content[start:]
        self.keys: list[str] = self._file.keys()

    def read(self, key: str) -> np.ndarray:
        entry = self._header[key]
        if entry["dtype"] not in _FP8:
            return self._file.get_tensor(key)
        stored = np.array(self._data[slice(*entry["data_offsets"])])
        return stored.view(NUMPY_DTYPES[_FP8[entry["dtype"]]]).reshape(entry["shape"])


def read_weights(plan: Plan, path: str | os.PathLike[str]) -> Weights:
    import safetensors

    try:
        file = TensorFile(path)
        keys = _keys_in(dict.fromkeys(file.keys), plan, os.fspath(path))
        return Weights(plan, _Read({key: file.read(key) for key in keys}))
    except (OSError, safetensors.SafetensorError) as problem:
        raise InputError(f"weights: cannot read {path} as a whole .safetensors file: {problem}") from None


def _host_array(key: str, given: Any) -> np.ndarray:
    return arrays.adopt(key, given.detach().cpu() if _is_cuda(given) else given)


def _to_save(key: str, given: Any) -> np.ndarray:
    array = np.require(_host_array(key, given), None, "C")
    return array.view(np.uint8) if str(given.dtype).endswith("uint8") else array


def _held_by(plan: Plan) -> list[list[str]]:
    """The keys of each weight, and then of each buffer that is updated."""
    return [*([weight.name, *weight.aliases] for weight in plan.weights), *plan.state]


def _keys_in(source: Mapping[str, Any], plan: Plan, name: str = "weights") -> list[str]:
    present = set(source)  # `in` would fetch each from a lazy mapping
    found = {keys[0]: [key for key in keys if key in present] for keys in _held_by(plan)}
    if missing := [key for key, keys in found.items() if not keys]:
        raise InputError(
            f"{name} lacks {len(missing)} of the model's {len(found)} weights, such as {missing[0]}; a "
            "checkpoint has other keys and fewer buffers than its model, so use save(path, weights=...)"
        )
    return [keys[0] for keys in found.values()]


def _check(weight: Weight, given: Any) -> None:
    shape = [weight.shape[place] for place in np.argsort(weight.axes)]
    if not hasattr(given, "dtype") or arrays.type_of(given) != describe(shape, weight.dtype):
        got = arrays.type_of(given) if hasattr(given, "dtype") else f"a {type(given).__name__}"
        raise InputError(f"{weight.name}: got {got}; expected {describe(shape, weight.dtype)}, as compiled")


def _permuted(array: Any, axes: list[int]) -> Any:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.detach().permute(axes)


def _is_cuda(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False))
