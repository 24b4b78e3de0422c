"""Drivers as other machines have them. Each is a small C library that answers questions and runs nothing."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import iree._runtime_libs._runtime as iree_runtime
import numpy as np
import pytest

import tilegate as tg

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="builds ELF libraries with cc"
)
CUDA = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int succeed(void) { return 0; }
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("FAKE_VERSION")); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = which == 75 ? 9 : which == 16 ? 132 : which == 97 || which < 9 ? 232448 : 0;
  return 0;
}
/* A graph's node is 1 more than the number of kernels that are sure to have run by its end. */
int cuGraphAddEmptyNode(long *node, void *graph, long *earlier, size_t count) {
  for (*node = 1; count--;) if (earlier[count] > *node) *node = earlier[count];
  return 0;
}
int cuGraphAddKernelNode(long *node, void *graph, long *earlier, size_t count) {
  cuGraphAddEmptyNode(node, graph, earlier, count);
  printf("%ld\n", (*node)++);
  return 0;
}
int cuModuleGetFunction(long *function) { *function = 1; return 0; }
int cuDevicePrimaryCtxRetain(long *context) { *context = 1; return 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDeviceGetName(char *name, int room, int device) { strcpy(name, "a fake H100"); return 0; }
int cuGetProcAddress(const char *name, void **function, int version, long flags) {
  *function = succeed;
#define OFFER(f) if (!strcmp(name, #f)) *function = f;
  OFFER(cuGetProcAddress) OFFER(cuDeviceGetCount) OFFER(cuDeviceGet) OFFER(cuDeviceGetAttribute)
  OFFER(cuDeviceGetName) OFFER(cuGraphAddEmptyNode) OFFER(cuGraphAddKernelNode) OFFER(cuModuleGetFunction)
  OFFER(cuDevicePrimaryCtxRetain) OFFER(cuCtxGetCurrent)
  return 0;
}
"""
HIP = r"""
#include <stdlib.h>
static __thread int current;
int hipGetDeviceCount(int *count) { *count = 2; return 0; }
int hipDeviceGet(int *device, int index) { *device = index; return 0; }
int hipGetDevice(int *device) { *device = current; return 0; }
int hipSetDevice(int device) { current = device; return 0; }
int hipDevicePrimaryCtxRetain(long *context, int device) { *context = device + 1; return 0; }
int hipCtxSetCurrent(long context) { current = context - 1; return 0; }
int hipCtxPushCurrent(long context) { return hipCtxSetCurrent(context); }
int hipMalloc(void **address, size_t size) { *address = malloc(size); return 0; }
int hipHostMalloc(void **address, size_t size) { return hipMalloc(address, size); }
int hipHostGetDevicePointer(void **device, void *host) { *device = host; return 0; }
"""


def build(library, source):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def output_of(script, **environment):
    script = "import os, numpy as np, tilegate as tg\nfrom tilegate.runtime import devices, hal\n" + script
    run = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """A folder with libcuda.so.1 alone, and a module for Hopper."""
    folder = tmp_path_factory.mktemp("container")
    build(folder / "libcuda.so.1", CUDA)
    tg.compile(lambda x: x + x, np.ones((4, 4), "f4"), target="sm_90a").save(folder / "hopper.vmfb")
    return folder


def calling(folder):
    return f"""
try:
    tg.load("{folder}/hopper.vmfb")(np.ones((4, 4), "f4"))
except tg.InputError as problem:
    print(problem)
"""


def test_iree_finds_a_driver_that_has_only_its_versioned_name(container):
    script = """
hal.libraries.show_to_iree("cuda")
print(devices.best_target(), hal.rt.get_driver("cuda").query_available_devices()[0]["name"])
"""
    assert output_of(script, LD_LIBRARY_PATH=str(container), FAKE_VERSION="12070") == ["sm_90a a fake H100"]


def test_an_old_driver_gets_a_target_that_it_runs(container):
    script = "print(devices.best_target())" + calling(container)
    target, problem = output_of(script, LD_LIBRARY_PATH=str(container), FAKE_VERSION="12040")
    assert target == "sm_80"
    assert problem.endswith("for CUDA 12.7, but this one is for 12.4; upgrade it, or compile for sm_80")


def test_a_child_is_told_that_the_gpu_is_its_parents(container):
    script = "devices.gpus()\nif os.fork(): os._exit(os.wait()[1])" + calling(container)
    (problem,) = output_of(script, LD_LIBRARY_PATH=str(container), FAKE_VERSION="12070")
    assert problem.endswith('its parent has opened; start it with the method "spawn"')


def test_launches_stay_in_order_in_irees_graph_although_variants_are_skipped(container):
    specs = tg.Spec(("T", 64), "f16"), tg.Spec((64, 64), "f16")
    module = tg.compile(lambda x, w: x @ w.T @ w.T @ w.T, *specs, target="sm_90a")
    assert len(module._program.plan.dispatches) > 3
    module.save(container / "chain.vmfb")
    script = f"""
program = tg.load("{container}/chain.vmfb")._program
executor = program.hal_executor(0)
for rows in 1, 4096:
    sizes = program.sizes_for({{"T": rows}}, executor)
    executor.record(sizes, [256] * 4, program.weights.on(executor.device))
"""
    assert output_of(script, LD_LIBRARY_PATH=str(container), FAKE_VERSION="12070") == ["1", "2", "3"] * 2


def test_rocm_from_pip_is_found_and_the_current_device_stays(tmp_path):
    wanted = set(re.findall(rb"\0(hip[A-Z]\w+)(?=\0)", Path(iree_runtime.__file__).read_bytes()))
    rest = [f"int {name}() {{ return 0; }}" for name in map(bytes.decode, wanted) if f" {name}(" not in HIP]
    build(tmp_path / "_rocm_sdk_core" / "lib" / "libamdhip64.so.7", "\n".join([HIP, *rest]))
    (tmp_path / "_rocm_sdk_core" / "__init__.py").touch()
    script = f"""
import ctypes, sys
sys.path.append("{tmp_path}")
hip, current = hal.libraries.hip(), ctypes.c_int()
def show():
    hip.hipGetDevice(ctypes.byref(current))
    print(current.value, flush=True)

hip.hipSetDevice(1)
device = hal.Device("hip", 0)
show()
buffers = device.holding()
with device.current():
    buffers.append(device.allocate(64))
    show()
show()
del buffers
show()
"""
    assert output_of(script) == ["1", "0", "1", "1"]
