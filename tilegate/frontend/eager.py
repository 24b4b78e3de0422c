"""Operators called on data: one program for each set of fixed sizes, whatever the token count."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

from tilegate.compiler import building
from tilegate.runtime import arrays, devices
from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program
from tilegate.runtime.spec import Spec, Strides
from tilegate.runtime.strides import STATE, strides_of

if TYPE_CHECKING:
    from tilegate.compiler.driver import Pipeline

_programs: dict[tuple[Any, ...], Program] = {}
_repeats: dict[tuple[Any, ...], Callable[..., Any] | None] = {}
_MAX_REPEATS = 4096
_UNKNOWN_ARGUMENTS = AttributeError, RuntimeError, TypeError
"""What a key raises for arguments that `run` takes, or says what is wrong with."""
_metadata_of = attrgetter("layout", "shape", "dtype", "device", "__class__")
"""All that checking and planning read of a torch tensor. Other arrays have no layout."""
_strides_of_tensor = methodcaller("stride")


def repeat(op_name: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """The results, if an earlier call has passed all checks with such arguments; or else None."""
    tensors = [*given.values()]
    try:
        known = _repeats.get(key := _repeat_key(op_name, given, options))
    except _UNKNOWN_ARGUMENTS:
        return None
    if known and (returned := known(tensors)) is not None:
        return returned
    try:
        known = _repeats.get(_with_strides(key, tensors))
    except _UNKNOWN_ARGUMENTS:
        return None
    return known and known(tensors)


def run(
    op_name: str, given: Mapping[str, Any], dynamic: Mapping[str, str], options: Mapping[str, Any]
) -> Any:
    """With all checks, for a call that `repeat` does not know. An option that is None is not given."""
    names, tensors = list(given), list(given.values())
    inputs = list(map(arrays.adopt, names, tensors))
    gpu = arrays.common_gpu(names, inputs)
    chosen = {name: value for name, value in options.items() if value is not None}
    shapes = [
        (*(symbols := dynamic.get(name, "").split())[: array.ndim], *array.shape[len(symbols) :])
        for name, array in zip(names, inputs, strict=True)
    ]
    strides = list(map(strides_of, inputs, shapes, map(STATE.__contains__, names)))
    key = (op_name, *names, *chosen.items(), *map(type, chosen.values()), gpu, *shapes, *strides)
    key += tuple(map(arrays.dtype_of, inputs))
    if key not in _programs:
        _programs[key] = _compile(op_name, names, inputs, shapes, strides, chosen, target_for(names[0], gpu))
    program = _programs[key]
    outputs = program.run(inputs, None) if gpu is None else program.run_on_stream(inputs, gpu)
    returned = program.signature.present(tensors, outputs)
    if all(map(arrays.is_tensor, tensors)):
        seen = _repeat_key(op_name, given, options)
        if (seen := _with_strides(seen, tensors) if program.signature.strides else seen) not in _repeats:
            if len(_repeats) >= _MAX_REPEATS:
                _repeats.clear()
            _repeats[seen] = program.repeat_of(tensors, gpu, returned)
    return returned


def _repeat_key(op_name: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """An option's type is part of it, since 2 == 2.0 and only one of them may be valid."""
    values = options.values()
    return op_name, *given, *options, *values, *map(type, values), *map(_metadata_of, given.values())


def _with_strides(key: tuple[Any, ...], tensors: Sequence[Any]) -> tuple[Any, ...]:
    """A key of its own, so that calls on row-major tensors need not read their strides."""
    return *key, *map(_strides_of_tensor, tensors)


def target_for(name: str, gpu: int | None) -> str:
    if gpu is None:
        return "cpu"
    gpus = devices.gpus()
    if gpu >= len(gpus) or not gpus[gpu].targets:
        raise InputError(
            f"{name}: got an array on cuda:{gpu}; expected cpu, sm_80 or later with a driver for CUDA 12.0, "
            "gfx90a, gfx942 or gfx950"
        )
    return gpus[gpu].targets[0]


def _compile(
    op_name: str,
    names: Sequence[str],
    inputs: Sequence[Any],
    shapes: Sequence[tuple[int | str, ...]],
    strides: Sequence[Strides | None],
    options: Mapping[str, Any],
    target: str,
) -> Program:
    given = dict(zip(names, map(arrays.spec_of, names, inputs), strict=True))
    specs = {
        name: Spec(shape, given[name].dtype, *own or ())
        for name, shape, own in zip(names, shapes, strides, strict=True)
    }

    def trace() -> Pipeline:
        building.require_compiler()
        from tilegate.compiler.driver import Pipeline
        from tilegate.frontend import tracing

        tracing.check(op_name, {name: tracing.array_type(spec) for name, spec in given.items()}, options)
        return Pipeline(tracing.trace_operator(op_name, specs, options), target, op_name)

    return building.build_call(repr((op_name, specs, options)).encode(), target, trace, inputs)
