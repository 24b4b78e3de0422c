"""A model's weights: bound once where they lie, or read from and written to .safetensors."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError
from tilegate.runtime.hal import Device
from tilegate.runtime.plan import Plan, Weight
from tilegate.runtime.spec import describe


class Bound(NamedTuple):
    buffers: list[Any]
    memory: list[Any]
    """Keeps alive what the buffers borrow."""
    has_cuda_tensors: bool


_NOTHING = Bound([], [], False)


class Weights:
    def __init__(self, plan: Plan, source: Mapping[str, Any] | None = None) -> None:
        """`source` has each weight under one of its keys, and is read again at every call."""
        self.plan, self._source = plan, source
        self._keys = [] if source is None else _keys_in(source, plan)
        self._bound: dict[Device, tuple[list[int], Bound]] = {}
        for weight, given in zip(plan.weights, self._given() if self._keys else (), strict=False):
            _check(weight, given)

    def on(self, device: Device) -> Bound:
        """Memory that the device can read is borrowed, and a host's is uploaded once."""
        if not self.plan.weights:
            return _NOTHING
        given = self._given()
        if self._bound.get(device, ([],))[0] != list(map(_address, given)):
            self._bound.pop(device, None)
            with device.lock, device.current():
                bound = self._bind(given, device)
            self._bound[device] = list(map(_address, given)), bound
        return self._bound[device][1]

    def write(self, path: Path) -> None:
        """Tied weights are stored once, and the metadata says under which key."""
        from safetensors.numpy import save_file  # a machine that only runs operators may lack it

        named = dict(zip((weight.name for weight in self.plan.weights), self._given(), strict=True))
        on_host = {key: given.detach().cpu() if _is_cuda(given) else given for key, given in named.items()}
        tensors = {key: np.require(arrays.adopt(key, given), None, "C") for key, given in on_host.items()}
        tied = {alias: weight.name for weight in self.plan.weights for alias in weight.aliases}
        save_file(tensors, path, {"format": "pt", **tied})

    def _given(self) -> list[Any]:
        if self._source is None and self.plan.weights:
            raise InputError(
                f"weights: got none; expected the {len(self.plan.weights)} of this model, "
                'as in tg.load(path, weights="model.safetensors")'
            )
        return [self._source[key] for key in self._keys] if self._source else []

    def _bind(self, given: list[Any], device: Device) -> Bound:
        buffers, memory, aligned = [], [], self.plan.aligned
        first = len(self.plan.buffers) - len(given)
        for number, (weight, tensor) in enumerate(zip(self.plan.weights, given, strict=True), first):
            _check(weight, tensor)
            array = _permuted(arrays.adopt(weight.name, tensor), weight.axes)
            gpu = arrays.common_gpu([weight.name], [array])
            if gpu is not None and (device.is_host or gpu != device.index):
                expected = "cpu" if device.is_host else f"cuda:{device.index} or cpu"
                raise InputError(f"{weight.name}: got a weight on cuda:{gpu}; expected it on {expected}")
            if not int(np.prod(array.shape)):
                buffers.append(device.allocate(int(weight.bytes)))
            elif gpu is None and not device.is_host:
                buffers.append(device.upload(arrays.dense(array, weight.dtype)))
            else:
                dense = arrays.dense(array, weight.dtype, arrays.ALIGNMENT if number in aligned else 1)
                if dense is not array:
                    self._move(number - first, _permuted(dense, np.argsort(weight.axes).tolist()))
                    given[number - first] = self._given()[number - first]
                memory.append(dense)
                buffers.append(device.borrow(_address(dense), int(weight.bytes)))
        return Bound(buffers, memory, any(map(_is_cuda, memory)))

    def _move(self, index: int, array: Any) -> None:
        """The source takes over the copy that had to be made, so that there is still only one."""
        key, old = self._keys[index], self._given()[index]
        if hasattr(old, "is_inference"):
            with sys.modules["torch"].inference_mode(old.is_inference()):
                old.data = arrays.like(old, array).view(old.dtype)
        elif isinstance(self._source, _Read):
            self._source[key] = array


class _Read(dict[str, Any]):
    """Arrays from a file, which nobody else holds."""


def read_weights(plan: Plan, path: str | os.PathLike[str]) -> Weights:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            keys = _keys_in(dict.fromkeys(file.keys()), plan, os.fspath(path))
            return Weights(plan, _Read({key: file.get_tensor(key) for key in keys}))
    except (OSError, safetensors.SafetensorError) as problem:
        raise InputError(f"weights: cannot read {path} as a whole .safetensors file: {problem}") from None


def _keys_in(source: Mapping[str, Any], plan: Plan, name: str = "weights") -> list[str]:
    found = {w.name: [key for key in (w.name, *w.aliases) if key in source] for w in plan.weights}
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


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def _is_cuda(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False))
