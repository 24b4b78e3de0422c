"""An eager call on torch tensors that are like an earlier call's: it only allocates and launches.

A decoding step is made of such calls, so the loops here are `map`s, which run no Python.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from itertools import starmap
from operator import itemgetter, mod
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda

from tilegate.runtime.arrays import ALIGNMENT
from tilegate.runtime.devices import CudaContext
from tilegate.runtime.hal import Bound, abandon_after_fork
from tilegate.runtime.plan import Plan, Sizes
from tilegate.runtime.replays import Replays
from tilegate.runtime.spec import NUMPY_DTYPES

_address, _is_contiguous = torch.Tensor.data_ptr, torch.Tensor.is_contiguous

_QUICK_PROMISES = ("one_per_sequence", "distinct")


def repeat_of(plan: Plan, executor: Any, sizes: Sizes, inputs: Sequence[Any], returned: Any) -> Repeat | None:
    """None for a call that copies a result, reads an input on the host, or has an empty array.

    If the plan has strides, the repeat is good only for tensors with the strides of `inputs`.
    """
    outputs = returned if plan.returns_tuple else [returned]
    is_on_host, strided = plan.driver == "local-task", plan.strides
    is_possible = (
        len({output.buffer for output in plan.outputs}) == len(outputs)
        and not plan.checks
        and all(o.buffer >= len(plan.inputs) or plan.is_updated_input(o) for o in plan.outputs)
        and all(tensor.numel() for tensor in (*inputs, *outputs))
        and not (is_on_host and any(promise.kind not in _QUICK_PROMISES for promise in plan.promises))
        and not (strided and any(i not in strided and not t.is_contiguous() for i, t in enumerate(inputs)))
    )
    return (_OnHost if is_on_host else _OnStream)(plan, executor, sizes, outputs) if is_possible else None


class Repeat:
    def __init__(self, plan: Plan, executor: Any, sizes: Sizes, outputs: Sequence[Any]) -> None:
        self._executor, self._sizes, self._process = executor, sizes, os.getpid()
        shown = [output.buffer for output in plan.outputs]
        results = (outputs[shown.index(number)] for number in range(len(plan.inputs), plan.own))
        self._results = [(tuple(result.shape), result.stride(), result.dtype) for result in results]
        self._outputs = itemgetter(*shown)
        self._alignments = [
            ALIGNMENT if plan.driver == "cuda" else NUMPY_DTYPES[each.dtype].itemsize for each in plan.inputs
        ]
        for index, strides in plan.strides.items():
            self._alignments[index] = strides.alignment
        self._is_strided = bool(plan.strides)

    def __call__(self, inputs: list[Any]) -> Any:
        """What the operator returns; None if these tensors, or this thread, need the long way after all."""
        if not (self._is_strided or all(map(_is_contiguous, inputs))):
            return None
        addresses = [*map(_address, inputs)]
        if any(map(mod, addresses, self._alignments)) or (results := self._run(addresses)) is None:
            return None
        return self._outputs(inputs + results)

    def _run(self, addresses: list[int]) -> list[Any] | None:
        raise NotImplementedError


class _OnHost(Repeat):
    def __init__(self, plan: Plan, *others: Any) -> None:
        super().__init__(plan, *others)
        self._distinct = [promise.input for promise in plan.promises if promise.kind == "distinct"]

    def __call__(self, inputs: list[Any]) -> Any:
        repeats_a_slot = any(
            len(set(inputs[index].tolist())) < len(inputs[index]) for index in self._distinct
        )
        return None if repeats_a_slot else super().__call__(inputs)

    @cached_property
    def _no_weights(self) -> Bound:
        abandon_after_fork(self)
        return Bound([], [], Replays())

    def _run(self, addresses: list[int]) -> list[Any] | None:
        if os.getpid() != self._process:
            return None
        sizes, results = self._sizes, [*starmap(_empty_strided_cpu, self._results)]
        workspace = _empty_strided_cpu((sizes.bytes[-1],), (1,), torch.int8)
        addresses += map(_address, (*results, workspace))
        self._executor.run(sizes, addresses, self._no_weights)
        return results


class _OnStream(Repeat):
    def _run(self, addresses: list[int]) -> list[Any] | None:
        executor, sizes = self._executor, self._sizes
        # torch and the driver can disagree on which GPU this thread works on.
        if torch._C._cuda_getDevice() != executor.gpu or not CudaContext(executor.gpu).is_current():
            return None
        results = [*starmap(_empty_strided_cuda, self._results)]
        stream = torch._C._cuda_getCurrentRawStream(executor.gpu)
        workspace = torch._C._cuda_cudaCachingAllocator_raw_alloc(sizes.bytes[-1], stream)
        try:
            addresses += map(_address, results)
            addresses += map(workspace.__add__, sizes.offsets)
            executor.launch(stream, addresses, sizes)
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(workspace)
        return results
