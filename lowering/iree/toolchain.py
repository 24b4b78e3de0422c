"""From the "hal" stage to a .vmfb, and to assembly listings."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir, version

from tilegate.dialect.ir.ops import (
    body_of,
    error_at,
    from_attribute,
    name_of,
    symbol_name,
    to_attribute,
    walk,
)
from tilegate.dialect.targets import Target
from tilegate.lowering.iree import ptx
from tilegate.lowering.iree.devices import target_flags
from tilegate.lowering.iree.executables import executables_of, written_by_iree
from tilegate.lowering.iree.recording import compile_with_recording
from tilegate.lowering.iree.tools import run_tool
from tilegate.runtime import devices, saved
from tilegate.runtime.plan import ENTRY, Plan

VERSION: str = version.VERSION
_COMMON_FLAGS = (
    # With a table of bindings, CUDA's driver would record the commands again at each replay.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-hal-memoization=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",  # its CRC would not cover the seal
    "--verify=false",  # after every pass, that is; the input is verified as it is read
)
_FUSION_FLAGS = (
    "--iree-opt-strip-assertions",  # shapes are checked before the call
    "--iree-opt-const-expr-hoisting=false",  # or `1 + weight` would be computed once, and miss later changes
    "--iree-opt-const-eval=false",
)
_LINK = "--iree-hal-link-executables={}"
_LISTINGS = {
    "nvvm": ("binaries", "*.ptx", ".entry {}("),
    "rocdl": ("intermediates", "*.rocmasm", "\n{}:"),
    "vector": ("intermediates", "*.s", "\n{}:"),
}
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


def form_kernels(program: ir.OpView, target: Target) -> ir.OpView:
    """Ordinary ops after IREE's stream phase: fused into executables, with the commands that run them."""
    flags = [*_COMMON_FLAGS, *target_flags(target), *_FUSION_FLAGS, "--compile-to=stream"]
    return ir.Module.parse(
        run_tool("iree-compile", program, [*flags, "--emit-mlir-bytecode"])
    ).operation.opview


def compile_module(module: ir.OpView, target: Target, fetch: ptx.Fetch) -> tuple[bytes, dict[str, str]]:
    """The unsealed .vmfb of a "hal" stage and, for NVIDIA, each kernel's PTX. It uses `module` up."""
    with module.context:
        if not target.is_gpu:
            _record_this_cpu(module)
        if target.backend == "nvvm":
            vmfb, kernels = _compile_for_nvidia(module, target, ptx.compile_kernels(module, target, fetch))
        else:
            # Unlinked kernels go through LLVM side by side, but on a CPU each brings a C library to compile.
            kernels, vmfb = {}, _compile(module, target, [_LINK.format(int(not target.is_gpu))])
    if saved.BLANK_SEAL.encode() not in vmfb:
        help = 'start from the text of module.ir("hal")'
        raise error_at(module, "this hal stage has no launch plan", help=help)
    return vmfb, kernels


def listings(module: ir.OpView, target: Target, *, with_lines: bool = False) -> dict[str, str]:
    """Each kernel's assembly. For AMD and the CPU it costs LLVM a second run, so a build leaves it out.

    `with_lines` adds `.loc` directives, which give the line of the op behind each instruction.
    """
    with module.context:
        if with_lines:
            _start_line_tables(module)
        if target.backend == "nvvm":
            ours = ptx.compile_kernels(module, target, with_lines=with_lines)
            return _compile_for_nvidia(module, target, ours)[1] if written_by_iree(module) else ours
        names = [*map(symbol_name, executables_of(module)), *_entry_points(module)]
        return _compile_and_list(module, target, names, _LINE_FLAGS if with_lines else ())[1]


def _record_this_cpu(module: ir.OpView) -> None:
    """The code will be for this one, even if the stage is a dump from another machine."""
    for op in body_of(module).operations:
        if "iree.reflection" in op.attributes and symbol_name(op) == ENTRY:
            reflection = from_attribute(op.attributes["iree.reflection"])
            if saved.PLAN_KEY in reflection:
                plan = Plan.from_json(reflection[saved.PLAN_KEY])
                reflection[saved.PLAN_KEY] = replace(plan, cpu_features=devices.cpu_features()).to_json()
                op.attributes["iree.reflection"] = to_attribute(reflection)


def _compile_for_nvidia(
    module: ir.OpView, target: Target, ours: dict[str, str]
) -> tuple[bytes, dict[str, str]]:
    ptx.embed_kernels(module, target, ours)
    vmfb, theirs = _compile_and_list(module, target, _entry_points(module), ())
    return vmfb, ours | theirs


def _entry_points(module: ir.OpView) -> list[str]:
    return [symbol_name(body_of(executable).operations[0]) for executable in written_by_iree(module)]


def _compile_and_list(
    module: ir.OpView, target: Target, names: Sequence[str], flags: Sequence[str]
) -> tuple[bytes, dict[str, str]]:
    dump, pattern, heading = _LISTINGS[target.backend]
    with tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        vmfb = _compile(
            module, target, [*flags, _LINK.format(0), f"--iree-hal-dump-executable-{dump}-to={folder}"]
        )
        texts = [path.read_text() for path in Path(folder).glob(pattern)]
    return vmfb, {name: text for name in names for text in texts if heading.format(name) in text}


def _compile(module: ir.OpView, target: Target, flags: Sequence[str]) -> bytes:
    return compile_with_recording(module, [*_COMMON_FLAGS, *target_flags(target), *flags], target.is_gpu)


def _start_line_tables(module: ir.OpView) -> None:
    """IREE does this for the CPU's functions alone."""
    for number, function in enumerate(op for op in walk(module) if name_of(op) == "llvm.func"):
        scope = _SUBPROGRAM.format(unit=2 * number, function=2 * number + 1)
        function.location = ir.Location.fused([function.location], ir.Attribute.parse(scope))
