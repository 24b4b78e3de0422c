"""The calls into IREE's compiler. It runs as a process of its own, so a crash is only an error."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from tilegate.dialect.errors import CompileError
from tilegate.dialect.targets import Target
from tilegate.runtime import saved

_COMMON_FLAGS = (
    "--iree-hal-link-executables=false",  # unlinked kernels go through LLVM side by side
    "--iree-hal-executable-debug-level=0",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",  # its CRC would not cover the seal
    "--mlir-print-op-on-diagnostic=false",
)
_NOTE_LINES = 12


def compile_module(hal_stage: bytes, target: Target) -> tuple[bytes, dict[str, str]]:
    """The sealed .vmfb and, for an NVIDIA target, each kernel's PTX."""
    with tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        dump = [f"--iree-hal-dump-executable-binaries-to={folder}"] if target.backend == "nvvm" else []
        vmfb = _run(hal_stage, target, dump)
        texts = [path.read_text() for path in sorted(Path(folder).glob("*.ptx"))]
    if saved.BLANK_SEAL.encode() not in vmfb:
        raise CompileError(
            "this hal stage has no launch plan", help='start from the text of module.ir("hal")'
        )
    return saved.seal(vmfb), {name: ptx for ptx in texts for name in re.findall(r"\.entry (\S+)\(", ptx)}


def assembly(hal_stage: bytes, target: Target) -> str:
    """AMD or CPU assembly, which costs LLVM a second run and so is made only on request."""
    with tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        _run(hal_stage, target, [f"--iree-hal-dump-executable-intermediates-to={folder}"])
        listings = sorted(Path(folder).glob("*.rocmasm" if target.is_gpu else "*.s"))
        return "\n".join(path.read_text() for path in listings)


def _target_flags(target: Target) -> Sequence[str]:
    if target.backend == "vector":
        return [
            f"--iree-llvmcpu-embedded-linker-path={find_tool('iree-lld')}",
            *import_module("tilegate.lowering.cpu").IREE_FLAGS,
        ]
    if target.backend == "rocdl":
        return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.name}"]
    return []  # the module names its own device


def _run(source: bytes, target: Target, flags: Sequence[str]) -> bytes:
    command = [find_tool("iree-compile"), "-", *_COMMON_FLAGS, *_target_flags(target), *flags]
    process = subprocess.run(command, input=source, capture_output=True, check=False)
    messages = process.stderr.decode(errors="replace").strip()
    # LLVM reports some faults, such as too much AMD shared memory, and yet exits with 0.
    if process.returncode or re.search(r"\berror\b", messages):
        outcome = f"crashed ({signal.strsignal(-process.returncode)})" if process.returncode < 0 else "failed"
        note = "\n    ".join(line[:300] for line in messages.splitlines()[:_NOTE_LINES])
        raise CompileError(f"IREE's compiler {outcome} for the target {target.name}", note=note)
    return process.stdout
