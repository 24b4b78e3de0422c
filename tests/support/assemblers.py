"""Reads what the vendors' assemblers make of a module's kernels."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tilegate.compiler.report.resources import find_ptxas
from tilegate.dialect.targets import TARGETS
from tilegate.runtime.tensor_maps import with_map_parameters


@cache
def ptxas():
    return find_ptxas() or pytest.fail("ptxas is missing; the extra `test` installs it")


def check_ptx(ptx, target):
    """No kernel spills, and no wgmma is serialised, whether it writes its tensor maps or is passed them."""
    kernels = re.split(r"(?m)^(?=\.version)", ptx)[1:]
    assert kernels
    assert constant_operand_registers(ptx) == []
    with tempfile.TemporaryDirectory() as folder:
        passed = [with_map_parameters(kernel, kernel.count("is not passed")) for kernel in kernels]
        for kernel in dict.fromkeys([*kernels, *passed]):
            (source := Path(folder, "kernel.ptx")).write_text(kernel)
            command = [ptxas(), "-v", f"-arch={target}", source, "-o", source.with_suffix(".cubin")]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            assert " 0 bytes stack frame, 0 bytes spill stores" in report, report
            assert not re.search("serialized|ignored|warning", report), report


def constant_operand_registers(ptx):
    """The registers of wgmma's A operands that are plain constants, which ptxas can lose."""
    found = []
    for kernel in re.split(r"(?m)^(?=\.version)", ptx):
        sources = dict(re.findall(r"mov\.[bu]32\s+(%r\d+), (%r\d+|-?\d\w*);", kernel))
        for operand in re.findall(r"wgmma\.mma_async\S+ \{[^}]*\}, \{([^}]*)\}", kernel):
            for register in operand.split(", "):
                origin = register
                while origin in sources:
                    origin = sources[origin]
                found += [] if origin.startswith("%") else [register]
    return found


def check_amd_code(isa, target, threads):
    """No kernel has scratch memory or too much LDS, and each has the size of block that it was made for."""

    def values(field):
        return [int(value) for value in re.findall(rf"\.{field}: +(\d+)", isa)]

    assert set(values("private_segment_fixed_size")) == set(values("vgpr_spill_count")) == {0}
    assert max(values("group_segment_fixed_size")) <= TARGETS[target].smem_bytes
    assert set(values("wavefront_size")) == {64}
    assert sorted(values("max_flat_workgroup_size")) == sorted(threads)
