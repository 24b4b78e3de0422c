"""The passes that lead to each stage."""

from tilegate.dialect.targets import Target
from tilegate.passes.barriers import insert_barriers
from tilegate.passes.channels import count_arrivals
from tilegate.passes.cleanup import finish_products_at_once, remove_dead_code
from tilegate.passes.decompose import decompose_operators
from tilegate.passes.fp8 import emulate_fp8
from tilegate.passes.layouts.conversions import convert_through_shared_memory
from tilegate.passes.layouts.inference import infer_layouts
from tilegate.passes.layouts.products import choose_instructions
from tilegate.passes.manager import Pass
from tilegate.passes.memory import plan_shared_memory
from tilegate.passes.prefetch import prefetch_loops
from tilegate.passes.registers import budget_registers
from tilegate.passes.select import apply_schedules, select_schedules
from tilegate.passes.tensor_maps import describe_tensors
from tilegate.passes.tensor_memory import plan_tensor_memory
from tilegate.passes.transfers import choose_copy_engines, choose_swizzles
from tilegate.passes.updates import order_updates

PASSES: dict[str, list[Pass | str]] = {
    "kernels": [decompose_operators, remove_dead_code, select_schedules],
    "tile": [apply_schedules, finish_products_at_once, remove_dead_code, "cse"],
    "layout": [
        choose_swizzles,
        choose_copy_engines,
        emulate_fp8,
        choose_instructions,
        infer_layouts,
        convert_through_shared_memory,
        prefetch_loops,
        describe_tensors,
        plan_tensor_memory,
        plan_shared_memory,
        order_updates,
        insert_barriers,
        count_arrivals,
        budget_registers,
        "cse",
    ],
}


def passes_for(stage: str, target: Target) -> list[Pass | str]:
    """A CPU block is one thread, so nothing there needs a layout."""
    return PASSES[stage] if target.is_gpu or stage != "layout" else []
