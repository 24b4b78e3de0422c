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
from tilegate.dialect.core import body_of, error_at, name_of, symbol, walk
from tilegate.dialect.errors import CompileError
from tilegate.dialect.targets import Target
from tilegate.lowering.executables import without_code
from tilegate.runtime import saved

_COMMON_FLAGS = (
    # Sizes change from call to call, so commands are recorded at each, whether or not any is dynamic.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-hal-memoization=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",  # its CRC would not cover the seal
    "--mlir-print-op-on-diagnostic=false",
    "--verify=false",  # after every pass, that is; the input is verified as it is read
)
_LISTINGS = {
    "nvvm": ("binaries", "*.ptx"),
    "rocdl": ("intermediates", "*.rocmasm"),
    "vector": ("intermediates", "*.s"),
}
_LINE_FLAGS = (
    "--iree-hal-executable-debug-level=2",
    "--iree-llvmcpu-debug-symbols=true",
    "--iree-rocm-emit-debug-info",
)
_NVVM_WITH_LINES = (
    "builtin.module(hal.executable(hal.executable.variant("
    "builtin.module(iree-codegen-llvmgpu-nvvm-lowering-pipeline{preserve-debug-info=true}),"
    "iree-codegen-propagate-dispatch-config)))"
)
_SUBPROGRAM = """#llvm.di_subprogram<
  id = distinct[{function}]<>, name = "kernel", file = <"hal" in "">, type = #llvm.di_subroutine_type<>,
  subprogramFlags = "Definition|Optimized",
  compileUnit = <id = distinct[{unit}]<>, sourceLanguage = DW_LANG_C, file = <"hal" in "">,
                 isOptimized = true, emissionKind = DebugDirectivesOnly>>"""
_EXECUTABLES = ("stream.executable", "hal.executable.source")
_NOTE_LINES = 12


def compile_module(module: ir.OpView, target: Target) -> tuple[bytes, dict[str, str]]:
    """The sealed .vmfb of a "hal" stage and, for an NVIDIA target, each kernel's PTX."""
    vmfb, ptx = _compile(module, target, wants_listings=target.backend == "nvvm")
    if saved.BLANK_SEAL.encode() not in vmfb:
        help = 'start from the text of module.ir("hal")'
        raise error_at(module, "this hal stage has no launch plan", help=help)
    return saved.seal(vmfb), ptx


def listings(module: ir.OpView, target: Target, *, with_lines: bool = False) -> dict[str, str]:
    """Each kernel's assembly. For AMD and the CPU it costs LLVM a second run, so a build leaves it out.

    `with_lines` adds `.loc` directives, which give the line of the op behind each instruction.
    """
    if with_lines:
        with module.context:
            _start_line_tables(module)
    return _compile(module, target, wants_listings=True, with_lines=with_lines)[1]


def _compile(
    module: ir.OpView, target: Target, *, wants_listings: bool, with_lines: bool = False
) -> tuple[bytes, dict[str, str]]:
    dump, pattern = _LISTINGS[target.backend]
    with module.context, tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        flags = [*_target_flags(target), *(_LINE_FLAGS if with_lines else ())]
        flags += [f"--iree-hal-dump-executable-{dump}-to={folder}"] if wants_listings else []
        # Unlinked kernels go through LLVM side by side, but on a CPU each brings a C library to compile.
        flags += [f"--iree-hal-link-executables={int(not target.is_gpu and not wants_listings)}"]
        bytecode, phase = to_bytecode(_schedule_host(module, target)), "stream"
        if with_lines and target.backend == "nvvm":
            bytecode, phase = _lower_keeping_lines(bytecode, module), "executable-targets"
        vmfb = _run(module, "iree-compile", bytecode, [*_COMMON_FLAGS, *flags, f"--compile-from={phase}"])
        texts = [path.read_text() for path in Path(folder).glob(pattern)]
    names = [executable.attributes["sym_name"].value for executable in _executables(module)]
    return vmfb, {
        name: text for name in names for text in texts if f"\n{name}:" in text or f".entry {name}(" in text
    }


def _start_line_tables(module: ir.OpView) -> None:
    """IREE does this for the CPU's functions alone."""
    for number, function in enumerate(op for op in walk(module) if name_of(op) == "llvm.func"):
        scope = _SUBPROGRAM.format(unit=2 * number, function=2 * number + 1)
        function.location = ir.Location.fused([function.location], ir.Attribute.parse(scope))


def _lower_keeping_lines(bytecode: bytes, module: ir.OpView) -> bytes:
    """IREE's own route to NVVM drops locations, and no flag of iree-compile keeps them."""
    phases = ["--compile-from=stream", "--compile-to=executable-configurations", "--emit-mlir-bytecode"]
    configured = _run(module, "iree-compile", bytecode, [*_COMMON_FLAGS, *phases])
    return _run(module, "iree-opt", configured, [f"--pass-pipeline={_NVVM_WITH_LINES}", "--emit-bytecode"])


def _schedule_host(module: ir.OpView, target: Target) -> ir.OpView:
    """The module after IREE's stream phase, whose passes would spend seconds walking our kernels.

    So they get only the kernels' declarations, and the code is put back afterwards.
    """
    host = module.operation.clone(ip=False)
    for executable in _executables(host):
        with ir.InsertionPoint(executable), executable.location:
            without_code(executable)
        executable.erase()
    flags = [*_COMMON_FLAGS, *_target_flags(target), "--compile-to=stream", "--emit-mlir-bytecode"]
    bytecode = _run(module, "iree-compile", to_bytecode(host), flags)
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


def _run(module: ir.OpView, tool: str, bytecode: bytes, flags: Sequence[str]) -> bytes:
    """A failure is laid at the op that IREE names, or else at `module`."""
    process = subprocess.run([find_tool(tool), "-", *flags], input=bytecode, capture_output=True, check=False)
    messages = process.stderr.decode(errors="replace").strip()
    # LLVM reports some faults, such as too much AMD shared memory, and yet exits with 0.
    if process.returncode or re.search(r"\berror\b", messages):
        outcome = f"crashed ({signal.strsignal(-process.returncode)})" if process.returncode < 0 else "failed"
        if named := re.search(r"^(\S.*?:[1-9]\d*:\d+): error: ", messages, re.MULTILINE):
            first = messages.partition("error: ")[2].splitlines()[0]  # the cause, which may have no place
            raise CompileError(f"IREE's compiler {outcome}: {first[:300]}", at=named[1])
        cause = messages.partition("Please report issues")[0]  # a stack dump follows
        note = "\n    ".join(line[:300] for line in cause.splitlines()[:_NOTE_LINES])
        raise error_at(module, f"IREE's compiler {outcome}", note=note)
    return process.stdout
