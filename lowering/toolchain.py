"""The calls into IREE's compiler. It runs as a process of its own, so a crash is only an error.

GPU kernels are compiled apart from the host program, which then embeds their binaries: IREE's
passes over a whole program would spend most of their time walking the unrolled kernels.
"""

import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from tilegate.dialect.bytecode import to_bytecode
from tilegate.dialect.core import body_of, name_of, symbol, to_attribute
from tilegate.dialect.errors import CompileError
from tilegate.dialect.targets import Target
from tilegate.runtime import saved
from tilegate.runtime.plan import ENTRY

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
_KERNELS_ONLY = ("--compile-from=stream", "--compile-to=hal")
# IREE's backend and format for each GPU stage, and the suffix of a kernel's binary.
_BINARIES = {"nvvm": ("cuda", "cuda-nvptx-fb", "ptx"), "rocdl": ("rocm", "rocm-hsaco-fb", "hsaco")}
_NOTE_LINES = 12


def compile_module(module: ir.OpView, target: Target) -> tuple[bytes, dict[str, str]]:
    """The sealed .vmfb and, for an NVIDIA target, each kernel's PTX. It uses up the "hal" stage `module`."""
    with module.context, tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        binaries = _replace_kernels_by_binaries(module, target, Path(folder)) if target.is_gpu else {}
        vmfb = _run(module, target)
        ptx = {name: path.read_text() for name, path in binaries.items() if path.suffix == ".ptx"}
    if saved.BLANK_SEAL.encode() not in vmfb:
        raise CompileError(
            "this hal stage has no launch plan", help='start from the text of module.ir("hal")'
        )
    return saved.seal(vmfb), ptx


def assembly(module: ir.OpView, target: Target) -> str:
    """AMD or CPU assembly, which costs LLVM a second run and so is made only on request."""
    with module.context, tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        dump = f"--iree-hal-dump-executable-intermediates-to={folder}"
        if target.is_gpu:
            _compile_kernels(module, target, dump)
        else:
            _run(module, target, [dump])
        listings = sorted(Path(folder).glob("*.rocmasm" if target.is_gpu else "*.s"))
        return "\n".join(path.read_text() for path in listings)


def _executables(module: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(module).operations if name_of(op) == "hal.executable.source"]


def _compile_kernels(module: ir.OpView, target: Target, dump: str) -> None:
    kernels = module.operation.clone(ip=False)
    symbol(kernels, ENTRY).erase()
    for executable in _executables(kernels):
        executable.attributes["sym_visibility"] = to_attribute("public")
    _run(kernels, target, [*_KERNELS_ONLY, dump])


def _replace_kernels_by_binaries(module: ir.OpView, target: Target, folder: Path) -> dict[str, Path]:
    _compile_kernels(module, target, f"--iree-hal-dump-executable-binaries-to={folder}")
    backend, kind, suffix = _BINARIES[target.backend]
    binaries = {}
    for executable in _executables(module):
        name = executable.attributes["sym_name"].value
        binaries[name] = folder / f"module_{name}_{kind.replace('-', '_')}.{suffix}"
        file = f"#hal.executable.object<{{path = {to_attribute(binaries[name])}}}>"
        objects = f'#hal.executable.objects<{{#hal.executable.target<"{backend}", "{kind}"> = [{file}]}}>'
        executable.attributes["objects"] = ir.Attribute.parse(objects)
        for op in list(body_of(executable).operations):
            if name_of(op) == "builtin.module":
                op.erase()
    return binaries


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
