"""The calls into IREE's compiler. It runs as a process of its own, so a crash is only an error."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from tilegate.dialect.bytecode import to_bytecode
from tilegate.dialect.core import body_of, name_of, symbol
from tilegate.dialect.errors import CompileError
from tilegate.dialect.targets import Target
from tilegate.lowering.executables import without_code
from tilegate.runtime import saved

_COMMON_FLAGS = (
    "--iree-hal-link-executables=false",  # unlinked kernels go through LLVM side by side
    # Sizes change from call to call, so commands are recorded at each, whether or not any is dynamic.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-hal-memoization=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",  # its CRC would not cover the seal
    "--mlir-print-op-on-diagnostic=false",
    "--verify=false",  # after every pass, that is; the input is verified as it is read
)
_EXECUTABLES = ("stream.executable", "hal.executable.source")
_NOTE_LINES = 12


def compile_module(module: ir.OpView, target: Target) -> tuple[bytes, dict[str, str]]:
    """The sealed .vmfb of a "hal" stage and, for an NVIDIA target, each kernel's PTX."""
    vmfb, texts = (
        _compile(module, target, "binaries", "*.ptx")
        if target.backend == "nvvm"
        else _compile(module, target)
    )
    if saved.BLANK_SEAL.encode() not in vmfb:
        raise CompileError(
            "this hal stage has no launch plan", help='start from the text of module.ir("hal")'
        )
    return saved.seal(vmfb), {name: ptx for ptx in texts for name in re.findall(r"\.entry (\S+)\(", ptx)}


def assembly(module: ir.OpView, target: Target) -> str:
    """AMD or CPU assembly, which costs LLVM a second run and so is made only on request."""
    return "\n".join(_compile(module, target, "intermediates", "*.rocmasm" if target.is_gpu else "*.s")[1])


def _compile(module: ir.OpView, target: Target, dump: str = "", files: str = "*") -> tuple[bytes, list[str]]:
    """The .vmfb, and the text of the `files` in one of IREE's dumps."""
    with module.context, tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        flags = [f"--iree-hal-dump-executable-{dump}-to={folder}"] if dump else []
        vmfb = _run(_schedule_host(module, target), target, ["--compile-from=stream", *flags])
        return vmfb, [path.read_text() for path in sorted(Path(folder).glob(files))]


def _schedule_host(module: ir.OpView, target: Target) -> ir.OpView:
    """The module after IREE's stream phase, whose passes would spend seconds walking our kernels.

    So they get only the kernels' declarations, and the code is put back afterwards.
    """
    host = module.operation.clone(ip=False)
    for executable in _executables(host):
        with ir.InsertionPoint(executable), executable.location:
            without_code(executable)
        executable.erase()
    bytecode = _run(host, target, ["--compile-to=stream", "--emit-mlir-bytecode"])
    scheduled = ir.Module.parse(bytecode).operation.opview
    for declaration in _executables(scheduled):
        symbol(module, declaration.attributes["sym_name"].value).clone(ip=ir.InsertionPoint(declaration))
        declaration.erase()
    return scheduled


def _executables(module: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(module).operations if name_of(op) in _EXECUTABLES]


def _target_flags(target: Target) -> Sequence[str]:
    if target.backend == "vector":
        from tilegate.lowering.cpu import IREE_FLAGS  # slow to import, and a cache hit needs none of it

        return [
            "--iree-hal-executable-debug-level=0",
            f"--iree-llvmcpu-embedded-linker-path={find_tool('iree-lld')}",
            *IREE_FLAGS,
        ]
    if target.backend == "rocdl":
        return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.name}"]
    return []  # the module names its own device


def _run(module: ir.OpView, target: Target, flags: Sequence[str] = ()) -> bytes:
    command = [find_tool("iree-compile"), "-", *_COMMON_FLAGS, *_target_flags(target), *flags]
    process = subprocess.run(command, input=to_bytecode(module), capture_output=True, check=False)
    messages = process.stderr.decode(errors="replace").strip()
    # LLVM reports some faults, such as too much AMD shared memory, and yet exits with 0.
    if process.returncode or re.search(r"\berror\b", messages):
        outcome = f"crashed ({signal.strsignal(-process.returncode)})" if process.returncode < 0 else "failed"
        note = "\n    ".join(line[:300] for line in messages.splitlines()[:_NOTE_LINES])
        raise CompileError(f"IREE's compiler {outcome} for the target {target.name}", note=note)
    return process.stdout
