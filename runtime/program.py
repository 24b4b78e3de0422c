"""A compiled module, ready to be called."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import Any

import iree.runtime as rt
import numpy as np

from tilegate.runtime import arrays, checks, devices, formulas, hal, saved
from tilegate.runtime.binding import Signature
from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import CORES, ENTRY, REPLAY, SPARE_BYTES, Plan, Sizes
from tilegate.runtime.quantized import arrays_in
from tilegate.runtime.stream import StreamExecutor
from tilegate.runtime.weights import Weights

_MAX_EXTENT = 2**31 - 1  # kernels count in i32


class Program:
    def __init__(self, vmfb: bytes, name: str, ptx: Mapping[str, str] | None = None) -> None:
        """`name` says where `vmfb` came from; `ptx` holds each kernel's code, for `run_on_stream`."""
        saved.check_seal(vmfb, name)
        self.vmfb, self.name, self.ptx = vmfb, name, dict(ptx or {})
        with self._blaming_another_iree():
            self._module = rt.VmModule.copy_buffer(hal.vm_instance(), vmfb)
        entry: Any = self._module.lookup_function(ENTRY)
        self.plan = plan = Plan.from_json(entry.reflection[saved.PLAN_KEY])
        self.runs_on_stream = plan.driver == "cuda" and not plan.calls
        self.signature, self.weights = Signature(plan), Weights(plan)
        self.stage_text: Callable[[str], str] | None = None
        """The MLIR of a stage by its name, where the compiler's record is at hand."""
        aligned = plan.aligned
        self._alignments = [arrays.ALIGNMENT if i in aligned else 1 for i in range(len(plan.inputs))]
        self._derive = formulas.deriver(plan.derived)
        self._evaluate = formulas.evaluator(
            [buffer.bytes for buffer in plan.buffers]
            + [size for dispatch in plan.dispatches for size in dispatch.constants]
            + [dispatch.blocks for dispatch in plan.dispatches]
            + [size for output in plan.outputs for size in output.shape]
        )
        slot_of = {number: place for place, slot in enumerate(plan.slots) for number in slot}
        self._buffer_count, self._slots = len(plan.buffers), [slot_of[number] for number in sorted(slot_of)]
        self._constant_count = sum(len(dispatch.constants) for dispatch in plan.dispatches)
        # Each result is allocated in the shape of the first output that shows it.
        shown = [output.buffer for output in plan.outputs]
        self._first_outputs = {n: shown.index(n) for n in range(len(plan.inputs), plan.own) if n in shown}
        self._deferred = checks.DeferredChecks()
        self._latest: tuple[dict[str, int], Sizes] | None = None
        self._executors: dict[tuple[int, int], hal.HalExecutor] = {}
        self._stream_executors: dict[int, StreamExecutor] = {}

    def __call__(self, *given: Any) -> Any:
        inputs = self.signature.adopt(given)
        gpu = arrays.common_gpu(self.signature.names, inputs)
        # Another library's arrays may be freed, or read, on a stream that is not torch's.
        if gpu is not None and all(map(arrays.is_tensor, arrays_in(given))):
            outputs = self.run_on_stream(inputs, gpu)
            self._deferred.verify_finished(waits=True)
        else:
            outputs = self.run(inputs, gpu)
        return self.signature.present(given, outputs)

    def run(self, inputs: Sequence[Any], gpu: int | None) -> list[Any]:
        """Through IREE. `inputs` are adopted arrays that lie on `gpu`, or on the host if that is None."""
        symbols = self.signature.bind(inputs)
        executor = self.hal_executor(gpu)
        sizes, dense, results = self._prepare(symbols, executor, inputs)
        weights = self.weights.on(executor.device)
        if gpu is not None or self.weights.has_cuda_tensors:
            arrays.finish_stream(executor.device.index)
        if self.has_nothing_to_do(sizes):
            return self._outputs(inputs, [*dense, *results], sizes)
        if gpu is None and not executor.device.is_host:
            executor.run_from_host(sizes, dense, results, weights)
        else:
            workspace = arrays.empty_beside(inputs[0], sizes.bytes[-1:], "i8")
            executor.run(sizes, _addresses([*dense, *results], workspace), weights)
        for check in self.plan.checks:
            checks.verify(check, results[check.buffer - len(inputs)])
        return self._outputs(inputs, [*dense, *results], sizes)

    def run_on_stream(self, inputs: Sequence[Any], gpu: int) -> list[Any]:
        """On torch's current stream, whose allocator reuses the workspace only for later work."""
        if not self.runs_on_stream:
            return self.run(inputs, gpu)
        self._deferred.verify_finished()
        symbols = self.signature.bind(inputs)
        executor = self.stream_executor(gpu)
        sizes, dense, results = self._prepare(symbols, executor, inputs)
        workspace = arrays.empty_beside(inputs[0], sizes.bytes[-1:], "i8")
        addresses = _addresses([*dense, *results], workspace)
        weights = self.weights.on(self._device(gpu)).addresses if self.plan.weights else []
        with devices.CudaContext(gpu):
            executor.run(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu), sizes, addresses, weights)
            self._deferred.add(self.plan.checks, [*dense, *results])
        return self._outputs(inputs, [*dense, *results], sizes)

    def repeat_of(self, given: Sequence[Any], gpu: int | None, returned: Any) -> Callable[..., Any] | None:
        """A quicker way to do what an eager call has just done, for torch tensors of these types."""
        from tilegate.runtime.repeat import repeat_of

        executor = self.hal_executor(None) if gpu is None else self._stream_executors.get(gpu)
        if executor is None:
            return None
        sizes = self.sizes_for(self.signature.symbols(given), executor)
        return repeat_of(self.plan, executor, sizes, given, returned)

    def alignment_of(self, index: int) -> int:
        """What the kernels assume of the address of an input that is row-major."""
        strides = self.signature.strides.get(index)
        on_host = max(self._alignments[index], strides.alignment if strides else 1)
        return on_host if self.plan.driver == "local-task" else arrays.ALIGNMENT

    def result_types(self, sizes: Sizes) -> list[tuple[tuple[int, ...], str]]:
        shapes = {number: sizes.output_shapes[output] for number, output in self._first_outputs.items()}
        results = enumerate(self.plan.results, start=len(self.plan.inputs))
        return [(shapes.get(number, (1,)), result.dtype) for number, result in results]

    def has_nothing_to_do(self, sizes: Sizes) -> bool:
        """CUDA would refuse the empty grids of IREE's kernels."""
        shapes = (sizes.output_shapes[output] for output in self._first_outputs.values())
        return bool(self.plan.calls) and not self.plan.updated and all(0 in shape for shape in shapes)

    def stream_executor(self, gpu: int) -> StreamExecutor:
        if not self.runs_on_stream:
            got = "kernels that IREE wrote" if self.plan.driver == "cuda" else f"code for {self.plan.target}"
            raise InputError(f'{self.name} holds {got}, which only the executor "iree" runs')
        if gpu not in self._stream_executors:
            self._stream_executors[gpu] = StreamExecutor(self.plan, self.ptx or saved.ptx_in(self.vmfb), gpu)
        return self._stream_executors[gpu]

    def hal_executor(self, gpu: int | None) -> hal.HalExecutor:
        plan, key = self.plan, (gpu or 0, os.getpid())
        if gpu is not None and plan.driver == "local-task":
            got = f"{plan.inputs[0].name}: got an array on cuda:{gpu}"
            raise InputError(f"{got}; expected it on cpu, since this module is for the target {plan.target}")
        if key not in self._executors:
            if missing := devices.missing_cpu_features(plan.cpu_features):
                raise InputError(f"{self.name} needs a CPU with {', '.join(missing)}; compile it on this one")
            device = self._device(gpu or 0)
            with self._blaming_another_iree():
                self._executors[key] = hal.HalExecutor(self._module, plan, device)
        return self._executors[key]

    def _device(self, index: int) -> hal.Device:
        """The barriers of formats 1 and 2 do not hold in a CUDA graph."""
        with_graphs = self._module.lookup_function(REPLAY) is not None
        return hal.device_for(self.plan, index, self.name, with_graphs)

    @contextmanager
    def _blaming_another_iree(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as problem:
            built_by = saved.origin_of(self.vmfb, self.name).iree
            if hal.IREE_VERSION.startswith(built_by):
                raise
            raise InputError(
                f"{self.name} was built by IREE {built_by}, and the runtime {hal.IREE_VERSION} refuses it; "
                "install the iree-base-runtime of that release, or compile it again"
            ) from problem

    def _prepare(
        self, symbols: dict[str, int], executor: Any, inputs: Sequence[Any]
    ) -> tuple[Sizes, list[Any], list[Any]]:
        sizes = self.sizes_for(symbols, executor)
        dense = self.signature.lay_out(inputs, self._alignments)
        results = [arrays.empty_beside(inputs[0], *kind) for kind in self.result_types(sizes)]
        return sizes, dense, results

    def sizes_for(self, symbols: dict[str, int], executor: Any) -> Sizes:
        symbols, latest = symbols | {CORES: executor.cores}, self._latest
        if latest is None or latest[0] != symbols:
            scratch = executor.scratch_bytes(list(symbols.values())) if self.plan.calls else 0
            self._latest = latest = symbols, self._sizes(symbols, scratch)
        return latest[1]

    def _sizes(self, symbols: dict[str, int], scratch: int) -> Sizes:
        plan, values = self.plan, iter(self._evaluate(by_name := self._derive(symbols)))
        lengths = list(islice(values, self._buffer_count))
        *starts, workspace = accumulate((max(lengths[n] for n in slot) for slot in plan.slots), initial=0)
        offsets = [starts[slot] for slot in self._slots]
        constants = list(islice(values, self._constant_count))
        grids = list(islice(values, len(plan.dispatches)))
        shapes = [tuple(islice(values, len(output.shape))) for output in plan.outputs]
        if max(constants + grids, default=0) > _MAX_EXTENT:
            given = ", ".join(f"{symbol.name} = {symbols[symbol.name]}" for symbol in plan.symbols)
            raise InputError(
                f"arguments: got {given}, which makes an axis longer than 2**31 - 1; split the call"
            )
        buffers = [*lengths[: plan.own], workspace + scratch + SPARE_BYTES]
        return Sizes(list(symbols.values()), buffers, offsets, constants, grids, shapes, by_name)

    def _outputs(self, inputs: Sequence[Any], buffers: Sequence[Any], sizes: Sizes) -> list[Any]:
        """Only an input that was updated in place shares memory with an output."""
        for index in self.plan.updated:
            if buffers[index] is not inputs[index]:  # it was strided or unaligned
                inputs[index][...] = buffers[index]
        return [
            buffers[output.buffer]
            if self._first_outputs.get(output.buffer) == index or self.plan.is_updated_input(output)
            else arrays.copy_as(buffers[output.buffer], sizes.output_shapes[index])
            for index, output in enumerate(self.plan.outputs)
        ]


def _addresses(buffers: Sequence[Any], workspace: Any) -> list[int]:
    """An empty array may have no address, so it takes the workspace's, which comes last."""
    if isinstance(workspace, np.ndarray):
        start = workspace.ctypes.data
        return [*(array.ctypes.data if array.size else start for array in buffers), start]
    start = workspace.data_ptr()
    return [*(array.data_ptr() if array.numel() else start for array in buffers), start]
