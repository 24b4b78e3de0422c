"""Answers "does this tiling fit?" with the planners' own numbers."""

from dataclasses import dataclass

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.targets import Target
from tilegate.passes import layout
from tilegate.passes.dead_code import erase_unused, remove_dead_code
from tilegate.passes.layout.prefetch import prefetch_loops
from tilegate.passes.layout.registers import min_budgets, register_excess
from tilegate.passes.layout.scopes import roles_in
from tilegate.passes.layout.smem import allocate_smem, smem_excess
from tilegate.passes.layout.tmem import allocate_tmem, plan_tensor_memory, tmem_excess
from tilegate.passes.manager import Pass
from tilegate.passes.tile import PASSES as CLEAN_UPS


@dataclass(frozen=True)
class Footprint:
    smem_bytes: int
    tmem_columns: int
    """Those in use; the kernel allocates the next power of two."""
    registers_fit: bool
    excess: str
    """What is too large, if anything, as in "needs 262144 B of shared memory; sm_90a has 232448 B"."""

    @property
    def fits(self) -> bool:
        return not self.excess


def footprint(module: ir.OpView, target: Target) -> Footprint:
    """What a module's one kernel, just traced or at the stage "tile", needs of a GPU. It uses the module up.

    A kernel that is too large is no error here. One that is illegal in another way still is.
    """
    (kernel,) = tile.kernels(module)
    with module.context, module.location:
        for entry in [*CLEAN_UPS, *layout.PASSES[: layout.PASSES.index(plan_tensor_memory)]]:
            if entry is remove_dead_code:  # which would drop a launch whose results go unused
                erase_unused(kernel)
            elif isinstance(entry, Pass) and entry is not prefetch_loops:  # that takes only what is spare
                entry.rewrite(module, target)
        tmem_columns, smem_bytes = allocate_tmem(kernel, target), allocate_smem(kernel)
        roles = roles_in(kernel) if target.warpgroup_warps else []
        registers = register_excess(min_budgets(roles, target), target) if roles else None
    excesses = smem_excess(smem_bytes, target), tmem_excess(tmem_columns, target), registers
    return Footprint(smem_bytes, tmem_columns, not registers, ", and ".join(filter(None, excesses)))
