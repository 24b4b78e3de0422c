"""NVIDIA kernels as PTX.

They take a route of their own through IREE's LLVM: they are per-thread code already, and the passes
of its whole pipeline would spend seconds only walking over them.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, create, symbol_name, to_attribute
from tilegate.dialect.targets import Target
from tilegate.lowering.iree.devices import cuda_target
from tilegate.lowering.iree.executables import code_of, executables_of
from tilegate.lowering.iree.tools import run_tool

Fetch = Callable[[Sequence[bytes], Callable[[list[bytes]], list[bytes]]], list[bytes]]
"""A cache. It gives what each source stands for, and has the second argument make those that it lacks."""
_NAMELESS = "tilegate_kernel"


def compile_kernels(
    module: ir.OpView,
    target: Target,
    fetch: Fetch = lambda sources, make: make([*sources]),
    *,
    with_lines: bool = False,
) -> dict[str, str]:
    """The PTX of each of our executables in a "hal" stage. A kernel is known by its code alone."""
    sources: dict[str, bytes] = {}
    variants: dict[bytes, ir.OpView] = {}
    with module.location:
        scratch = ir.Module.create().operation.opview
        for number, source in enumerate(executables_of(module)):
            with ir.InsertionPoint(body_of(scratch)):
                executable = _as_variant(source, target, number)
            code = body_of(executable).operations[0]
            text = code.get_asm(
                binary=True, enable_debug_info=with_lines, use_local_scope=True, assume_verified=True
            )
            sources[symbol_name(source)], variants[text] = text, executable
        texts = fetch(
            [*sources.values()], lambda missing: _compile([variants[text] for text in missing], with_lines)
        )
    return {name: text.decode().replace(_NAMELESS, name) for name, text in zip(sources, texts, strict=True)}


def _compile(executables: Sequence[ir.OpView], with_lines: bool) -> list[bytes]:
    kernels = ir.Module.create().operation.opview
    for executable in executables:
        body_of(kernels).append(executable)
    passes = ["canonicalize", "cse", *([] if with_lines else ["strip-debuginfo"]), "iree-convert-to-nvvm"]
    with tempfile.TemporaryDirectory(prefix="tilegate-") as folder:
        lower = f"hal.executable.variant(builtin.module({', '.join(passes)}))"
        serialize = f"iree-hal-serialize-target-executables{{target=cuda dump-binaries-path={{{folder}}}}}"
        pipeline = f"--pass-pipeline=builtin.module(hal.executable({lower}, {serialize}))"
        run_tool("iree-opt", kernels, [pipeline, "--verify-each=false", "--emit-bytecode"])
        return [next(Path(folder).glob(f"*{symbol_name(op)}_*.ptx")).read_bytes() for op in executables]


def embed_kernels(module: ir.OpView, target: Target, ptx: dict[str, str]) -> None:
    """Replaces each executable's code by its PTX."""
    for executable in executables_of(module):
        text = ptx[symbol_name(executable)].encode()
        # The path is never read, but without one IREE cannot parse what it prints.
        fields = f'path = "kernel.ptx", data = dense<"0x{text.hex()}"> : vector<{len(text)}xi8>'
        objects = (
            f"#hal.executable.objects<{{{cuda_target(target)} = [#hal.executable.object<{{{fields}}}>]}}>"
        )
        executable.attributes["objects"] = ir.Attribute.parse(objects)
        code_of(executable).erase()


def _as_variant(source: ir.OpView, target: Target, number: int) -> ir.OpView:
    executable = create("hal.executable", regions=1, sym_name=f"kernel_{number}")
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        chip = ir.Attribute.parse(cuda_target(target))
        variant = create("hal.executable.variant", regions=1, sym_name="ptx", target=chip)
        create("hal.executable_end")
    with ir.InsertionPoint(variant.regions[0].blocks.append()):
        for op in list(body_of(source).operations)[:-1]:
            op.clone()
        create("hal.executable.variant_end")
    for op in [*body_of(variant).operations, *body_of(code_of(variant)).operations]:
        if "sym_name" in op.attributes and symbol_name(op) == symbol_name(source):
            op.attributes["sym_name"] = to_attribute(_NAMELESS)
        if tile.KERNEL_ATTRIBUTE in op.attributes:
            del op.attributes[tile.KERNEL_ATTRIBUTE]
    return executable
