"""Reads what the vendors' assemblers make of a module's kernels."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tilegate.dialect.targets import TARGETS

HAS_PTXAS = bool(shutil.which("ptxas"))


def check_ptx(ptx, target):
    """No kernel spills, and no wgmma is serialised."""
    kernels = re.split(r"(?m)^(?=\.version)", ptx)[1:]
    assert kernels
    with tempfile.TemporaryDirectory() as folder:
        for kernel in kernels:
            (source := Path(folder, "kernel.ptx")).write_text(kernel)
            command = ["ptxas", "-v", f"-arch={target}", source, "-o", source.with_suffix(".cubin")]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            assert " 0 bytes stack frame, 0 bytes spill stores" in report, report
            assert not re.search("serialized|ignored|warning", report), report


def check_amd_code(isa, target, threads):
    """No kernel has scratch memory or too much LDS, and each has the size of block that it was made for."""

    def values(field):
        return [int(value) for value in re.findall(rf"\.{field}: +(\d+)", isa)]

    assert set(values("private_segment_fixed_size")) == set(values("vgpr_spill_count")) == {0}
    assert max(values("group_segment_fixed_size")) <= TARGETS[target].shared_bytes
    assert set(values("wavefront_size")) == {64}
    assert sorted(values("max_flat_workgroup_size")) == sorted(threads)
