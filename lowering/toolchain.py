"""From the "hal" stage to a .vmfb, and to assembly listings."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from tilegate.dialect.core import error_at, name_of, symbol, symbol_name, walk
from tilegate.dialect.targets import Target
from tilegate.lowering import ptx
from tilegate.lowering.executables import executables_of, without_code
from tilegate.lowering.tools import run_tool
from tilegate.runtime import saved

_COMMON_FLAGS = (
    # Sizes change from call to call, so commands are recorded at each, whether or not any is dynamic.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-hal-memoization=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",  # its CRC would not cover the seal
    "--verify=false",  # after every pass, that is; the input is verified as it is read
)
_LISTINGS = {"rocdl": "*.rocmasm", "vector": "*.s"}
_LINE_FLAGS = (
    "--iree-hal-executable-debug-level=2",
    "--iree-llvmcpu-debug-symbols=true",
    "--iree-rocm-emit-debug-info",
)
_SUBPROGRAM = """#llvm.di_subprogram<
  id = distinct[{function}]<>, name = "kernel", file = <"hal" in "">, type = #llvm.di_subroutine_type<>,
  subprogramFlags = "Definition|Optimized",
  compileUnit = <id = distinct[{unit}]<>, sourceLanguage = DW_LANG_C, file = <"hal" in "">,
                 isOptimized = true, emissionKind = DebugDirectivesOnly>>"""


def compile_module(module: ir.OpView, target: Target) -> tuple[bytes, dict[str, str]]:
    """The sealed .vmfb of a "hal" stage and, for an NVIDIA target, each kernel's PTX. It uses `module` up."""
    with module.context:
        if target.backend == "nvvm":
            kernels = ptx.compile_kernels(module, target)
            ptx.embed_kernels(module, target, kernels)
            vmfb = run_tool("iree-compile", module, [*_COMMON_FLAGS, "--iree-hal-link-executables=0"])
        else:
            # Unlinked kernels go through LLVM side by side, but on a CPU each brings a C library to compile.
            kernels, vmfb = (
                {},
                _compile(module, target, [f"--iree-hal-link-executables={int(not target.is_gpu)}"]),
            )
    if saved.BLANK_SEAL.encode() not in vmfb:
        help = 'start from the text of module.ir("hal")'
        raise error_at(module, "this hal stage has no launch plan", help=help)
    return saved.seal(vmfb), kernels


def listings(module: ir.OpView, target: Target, *, with_lines: bool = False) -> dict[str, str]:
    """Each kernel's assembly. For AMD and the CPU it costs LLVM a second run, so a build leaves it out.

    `with_lines` adds `.loc` directives, which give the line of the op behind each instruction.
    """
    with module.context, tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        if with_lines:
            _start_line_tables(module)
        if target.backend == "nvvm":
            return ptx.compile_kernels(module, target, with_lines=with_lines)
        flags = ["--iree-hal-link-executables=0", f"--iree-hal-dump-executable-intermediates-to={folder}"]
        _compile(module, target, [*flags, *(_LINE_FLAGS if with_lines else ())])
        texts = [path.read_text() for path in Path(folder).glob(_LISTINGS[target.backend])]
    names = map(symbol_name, executables_of(module))
    return {name: text for name in names for text in texts if f"\n{name}:" in text}


def _compile(module: ir.OpView, target: Target, flags: Sequence[str]) -> bytes:
    flags = [*_COMMON_FLAGS, *_target_flags(target), *flags, "--compile-from=stream"]
    return run_tool("iree-compile", _schedule_host(module, target), flags)


def _start_line_tables(module: ir.OpView) -> None:
    """IREE does this for the CPU's functions alone."""
    for number, function in enumerate(op for op in walk(module) if name_of(op) == "llvm.func"):
        scope = _SUBPROGRAM.format(unit=2 * number, function=2 * number + 1)
        function.location = ir.Location.fused([function.location], ir.Attribute.parse(scope))


def _schedule_host(module: ir.OpView, target: Target) -> ir.OpView:
    """The module after IREE's stream phase, whose passes would spend seconds walking our kernels.

    So they get only the kernels' declarations, and the code is put back afterwards.
    """
    host = module.operation.clone(ip=False)
    for executable in executables_of(host):
        with ir.InsertionPoint(executable), executable.location:
            without_code(executable)
        executable.erase()
    flags = [*_COMMON_FLAGS, *_target_flags(target), "--compile-to=stream", "--emit-mlir-bytecode"]
    bytecode = run_tool("iree-compile", host, flags)
    scheduled = ir.Module.parse(bytecode).operation.opview
    for declaration in executables_of(scheduled):
        symbol(module, symbol_name(declaration)).clone(ip=ir.InsertionPoint(declaration))
        declaration.erase()
    return scheduled


def _target_flags(target: Target) -> Sequence[str]:
    if target.backend == "vector":
        from tilegate.lowering.cpu import IREE_FLAGS  # slow to import, and a cache hit needs none of it

        return [
            "--iree-hal-executable-debug-level=0",
            f"--iree-llvmcpu-embedded-linker-path={find_tool('iree-lld')}",
            *IREE_FLAGS,
        ]
    return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.name}"]
