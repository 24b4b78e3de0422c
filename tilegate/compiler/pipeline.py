"""The stages, and the passes that lead to each."""

from tilegate.dialect.targets import Target
from tilegate.lowering.cpu.executable import lower_to_vectors
from tilegate.lowering.host.program import build_host_program
from tilegate.lowering.threads import lower_to_threads
from tilegate.passes import layout, tile
from tilegate.passes.graph.fuse import fuse_ordinary_ops
from tilegate.passes.graph.fuse_epilogues import fuse_epilogues
from tilegate.passes.graph.fuse_gates import fuse_gates
from tilegate.passes.graph.fuse_prologues import fuse_prologues
from tilegate.passes.graph.fuse_rope import fuse_rope
from tilegate.passes.graph.fuse_routers import fuse_routers
from tilegate.passes.graph.group_heads import group_heads
from tilegate.passes.graph.merge_products import merge_products
from tilegate.passes.graph.read_slices import read_slices_in_place
from tilegate.passes.graph.share_launches import share_launches
from tilegate.passes.graph.split_off_gemvs import split_off_gemvs
from tilegate.passes.graph.split_rows import split_long_rows
from tilegate.passes.graph.updates import place_updates
from tilegate.passes.kernels.apply_schedules import apply_schedules
from tilegate.passes.kernels.choose_tilings import apply_tuning, choose_tilings
from tilegate.passes.kernels.decompose import decompose_operators
from tilegate.passes.kernels.hoist_sorts import hoist_sorts
from tilegate.passes.kernels.redo_overflows import redo_overflows
from tilegate.passes.kernels.route_experts import route_experts
from tilegate.passes.kernels.select_schedules import select_schedules
from tilegate.passes.kernels.specialize_gemms import specialize_gemms
from tilegate.passes.manager import Pass

PASSES: dict[str, list[Pass | str]] = {
    "kernels": [
        fuse_routers,
        fuse_rope,
        fuse_gates,
        group_heads,
        decompose_operators,
        place_updates,
        merge_products,
        fuse_epilogues,
        read_slices_in_place,
        split_long_rows,
        fuse_ordinary_ops,
        split_off_gemvs,
        fuse_prologues,
        redo_overflows,
        share_launches,
        hoist_sorts,
        specialize_gemms,
        select_schedules,
        choose_tilings,
        route_experts,
        apply_tuning,
    ],
    "tile": [apply_schedules, *tile.PASSES],
    "layout": layout.PASSES,
    "nvvm": [lower_to_threads],
    "rocdl": [lower_to_threads],
    "vector": [lower_to_vectors],
    "hal": [build_host_program],
}


def passes_for(stage: str, target: Target) -> list[Pass | str]:
    """A CPU block is one thread, so nothing there needs a layout. Some pass must still end that stage."""
    return PASSES[stage] if target.is_gpu or stage != "layout" else ["cse"]
