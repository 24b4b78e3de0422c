"""An eager call on CUDA tensors that are like an earlier call's: it only allocates and launches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda

from tilegate.runtime.arrays import ALIGNMENT
from tilegate.runtime.plan import Plan
from tilegate.runtime.stream import StreamExecutor, current_stream

if TYPE_CHECKING:
    from tilegate.runtime.program import Sizes


class Repeat:
    def __init__(self, plan: Plan, executor: StreamExecutor, sizes: Sizes, outputs: Sequence[Any]) -> None:
        self._executor, self._sizes, self._returns_tuple = executor, sizes, plan.returns_tuple
        self._shown = [output.buffer for output in plan.outputs]
        results = (outputs[self._shown.index(number)] for number in range(len(plan.inputs), plan.own))
        self._results = [(tuple(result.shape), result.stride(), result.dtype) for result in results]

    @staticmethod
    def is_possible(plan: Plan, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Whether the call was one that copies nothing, and had no array without an address."""
        shown = [output.buffer for output in plan.outputs]
        return (
            len(set(shown)) == len(shown)
            and all(o.buffer >= len(plan.inputs) or plan.is_updated_input(o) for o in plan.outputs)
            and all(tensor.is_contiguous() and tensor.numel() for tensor in (*inputs, *outputs))
        )

    def __call__(self, tensors: list[Any]) -> Any:
        """The results; None if these tensors, or this thread's device, need the long way after all."""
        executor, sizes = self._executor, self._sizes
        addresses = [tensor.data_ptr() for tensor in tensors]
        if reduce(or_, addresses) % ALIGNMENT or not executor.is_current():
            return None
        results = [_empty_strided_cuda(*result) for result in self._results]
        stream = current_stream(executor.gpu)
        workspace = torch._C._cuda_cudaCachingAllocator_raw_alloc(sizes.bytes[-1], stream)
        try:
            addresses += [result.data_ptr() for result in results]
            addresses += [workspace + offset for offset in sizes.offsets]
            executor.launch(stream, addresses, sizes.constants, sizes.grids)
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(workspace)
        tensors += results
        return (
            tuple(map(tensors.__getitem__, self._shown)) if self._returns_tuple else tensors[self._shown[0]]
        )
