"""Quantises a model's weights as they are loaded, one at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from tilegate.dialect.formats import FORMATS, check_depth, format_named
from tilegate.dialect.graph.quantization import Quantize
from tilegate.frontend import tracing
from tilegate.frontend.dispatch import as_name
from tilegate.frontend.operators.quantized import Quantized, quantize
from tilegate.pytorch.quantization import packed
from tilegate.pytorch.quantization.lazy import Lazy
from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError
from tilegate.runtime.quantized import spread
from tilegate.runtime.spec import Spec

Choice = str | dict[str, str]
"""A format, or one for each pattern of layers."""


def checked(given: Any) -> Choice | None:
    if isinstance(given, Mapping) and given and all(isinstance(pattern, str) for pattern in given):
        return {pattern: _format(name) for pattern, name in given.items()}
    return None if given is None else _format(given)


def _format(name: Any) -> str:
    try:
        return format_named("quantize", as_name(name)).name
    except ValueError as problem:
        raise InputError(str(problem)) from None


def round_weights(model: Any, readers: dict[str, Callable[[], Tensor]], choice: Choice) -> None:
    """Changes a model on the meta device, and the functions that read its tensors."""
    layers = packed.packable(model)
    for key, format in formats_for(model, choice).items():
        stored = _rounded(readers[key], model.get_parameter(key), packed.is_transposed(layers[key]), format)
        readers |= packed.pack(layers[key], key, stored)


def formats_for(model: Any, choice: Choice) -> dict[str, str]:
    """By the keys of the weights that are to be quantised."""
    layers = {key: layer for key, layer in packed.packable(model).items() if not _stays(model, key, layer)}
    formats = {}
    for pattern, format in ({"*": choice} if isinstance(choice, str) else choice).items():
        keys, obstacles = [key for key in layers if fnmatchcase(key.rpartition(".")[0], pattern)], []
        if not keys:
            which = f"no layer like {pattern!r}" if layers else "no layer that is not quantised already"
            raise InputError(f"quantize: got {choice!r}, but the model has {which}")
        for key in keys:
            depth = model.get_parameter(key).shape[-2 if packed.is_transposed(layers.pop(key)) else -1]
            try:
                check_depth(key, FORMATS[format], depth)
                formats[key] = format
            except ValueError as problem:
                obstacles.append(problem)
        if len(obstacles) == len(keys):
            raise InputError(f"quantize: no layer can be {format!r}. {obstacles[0]}")
        if obstacles:
            warnings.warn(f"{len(obstacles)} weights stay unquantised, such as {obstacles[0]}", stacklevel=2)
    return formats


def _stays(model: Any, key: str, layer: nn.Module) -> bool:
    """Routers and the head, whose small errors change a choice, and what the model itself keeps in f32."""
    *parents, name, _ = key.split(".")
    is_gate = name.endswith("gate") and hasattr(model.get_submodule(".".join(parents)), "experts")
    is_router = is_gate or "router" in (*parents, name)
    return (
        is_router or layer is model.get_output_embeddings() or model.get_parameter(key).dtype != model.dtype
    )


def _rounded(read: Callable[[], Tensor], weight: Tensor, is_transposed: bool, format: str) -> Quantized:
    spec = Spec((weight.mT if is_transposed else weight).shape, weight.dtype)
    results = Quantize.infer(
        {"w": tracing.array_type(spec)}, {"format": format, "element": "e4m3", "sparse": False}
    )
    waiting: dict[str, Tensor] = {}

    def take(name: str) -> Tensor:
        """One run gives all the arrays, and each is dropped as it is taken."""
        if name not in waiting:
            w = read().detach().to(weight.dtype)
            waiting.update(spread({"q": quantize((w.mT if is_transposed else w).contiguous(), format)}))
        return waiting.pop(name)

    parts = {
        name[2:] or "values": Lazy(array.shape, arrays.torch_dtype(array.dtype.name), partial(take, name))
        for name, array in results.items()
    }
    return Quantized(format, **parts)
