"""What the stream executor asks of CUDA, seen by a driver that only takes notes."""

import ctypes
from contextlib import nullcontext
from dataclasses import replace

import pytest

import tilegate as tg
from tests.lowering.host.launches import module_with
from tilegate.runtime import cuda, devices

STREAM, OWN = 7, [0x7F00_8000_0100, 0x7F01_0000_0200, 0x7F02_F000_0000]
"""The addresses are those of the input, the result and the workspace."""


class Driver:
    def __init__(self, plan):
        self.plan, self.calls, self.launches, self.is_capturing = plan, [], [], False
        self.modules, self.maps, self.table = [], {}, []

    def function(self, name):
        def note(*arguments):
            self.calls.append(name)
            if name == "cuLaunchKernelEx":
                self.note_launch(*arguments)
            elif name == "cuStreamIsCapturing":
                arguments[1]._obj.value = self.is_capturing
            elif name == "cuModuleLoadData":
                self.modules.append(arguments[1].decode())
            elif name == "cuTensorMapEncodeTiled":
                at, _, _, array, extents, strides, *_ = arguments
                self.maps[at.value] = array.value, list(extents), list(strides)[:-1]
            elif name == "cuTensorMapReplaceAddress":
                self.maps[arguments[0]] = arguments[1], *self.maps[arguments[0]][1:]
            return 0

        return note

    def note_launch(self, configuration, _kernel, table, _extra):
        self.table = list(table)
        dispatch = self.plan.dispatches[len(self.launches) % len(self.plan.dispatches)]
        kinds = [ctypes.c_uint64] * len(dispatch.buffers) + [ctypes.c_uint32] * len(table)
        values = [kind.from_address(slot).value for kind, slot in zip(kinds, table, strict=False)]
        self.launches.append((configuration._obj.is_dependent, values))


@pytest.fixture
def program():
    return tg.compile(module_with([[number] for number in range(16)] + [range(17)], "sm_90a"))._program


@pytest.fixture
def driver(program, monkeypatch):
    return install(Driver(program.plan), monkeypatch)


def install(driver, monkeypatch):
    monkeypatch.setattr(cuda, "function", driver.function)
    monkeypatch.setattr(cuda, "load_kernel", cuda.load_kernel.__wrapped__)
    monkeypatch.setattr(devices, "CudaContext", nullcontext)
    monkeypatch.setattr(devices, "gpu_for", lambda *_: devices.Gpu("sm_90", 132))
    return driver


def run(program, rows=3):
    executor = program.stream_executor(0)
    executor.run(STREAM, program.sizes_for({"T": rows}, executor), OWN, [])


def test_launches_depend_on_each_other_and_get_surplus_arrays_as_halves_of_addresses(program, driver):
    run(program)
    assert [is_dependent for is_dependent, _ in driver.launches] == [1] * 17
    (source, first_result, *_), last = driver.launches[0][1], driver.launches[-1][1]
    assert source == OWN[0] and last[15] == OWN[1]
    assert last[16:] == [3, 0x8000_0100, 0x7F00, first_result % 2**32, first_result >> 32]


def test_a_first_launch_that_may_not_follow_anything_waits_as_usual(program, driver):
    dispatches = program.plan.dispatches
    dispatches[:] = [replace(dispatch, may_follow_anything=False) for dispatch in dispatches]
    run(program)
    assert [is_dependent for is_dependent, _ in driver.launches] == [0] + [1] * 16


def test_a_call_that_repeats_is_captured_once_unless_the_caller_is_capturing(program, driver):
    for rows in (3, 4, 3, 3, 3):
        run(program, rows)
    assert len(driver.launches) == 3 * 17
    assert [driver.calls.count(name) for name in ("cuStreamBeginCapture_v2", "cuGraphLaunch")] == [1, 3]
    driver.is_capturing = True
    run(program)
    assert (len(driver.launches), driver.calls.count("cuGraphLaunch")) == (4 * 17, 3)


def test_tensor_maps_are_encoded_for_new_sizes_moved_for_new_arrays_and_passed_by_value(monkeypatch):
    x, w = tg.Spec(("T", 64), "bf16"), tg.Spec((128, 64), "bf16")
    program = tg.compile(lambda x, w: x @ w.T, x, w, target="sm_90a")._program
    driver = install(Driver(program.plan), monkeypatch)
    executor = program.stream_executor(0)
    arrays = [0x1000, 0x2000, 0x3000, 0x4000]

    def maps_after(rows, arrays):
        sizes = program.sizes_for({"T": rows}, executor)
        executor.run(STREAM, sizes, arrays, [])
        (dispatch,) = (
            each for each, blocks in zip(program.plan.dispatches, sizes.grids, strict=True) if blocks
        )
        passed = zip(dispatch.tensor_maps[::-1], driver.table[::-1], strict=False)
        return {buffer: driver.maps[at] for (_, buffer), at in passed}

    maps = maps_after(300, arrays)
    assert maps[0] == (0x1000, [64, 300], [128]) and maps[1] == (0x2000, [64, 128, 1], [128, 128 * 128])
    encodings = driver.calls.count("cuTensorMapEncodeTiled")
    assert maps_after(300, [0x5000, *arrays[1:]]) == maps | {0: (0x5000, [64, 300], [128])}
    assert driver.calls.count("cuTensorMapEncodeTiled") == encodings
    assert maps_after(400, arrays)[0] == (0x1000, [64, 400], [128])
    assert "cvta.param" in "".join(driver.modules) and "is not passed" not in "".join(driver.modules)
