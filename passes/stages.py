"""The passes that lead to each stage."""

from tilegate.dialect.targets import Target
from tilegate.passes.cleanup import finish_products_at_once, remove_dead_code
from tilegate.passes.decompose import decompose_operators
from tilegate.passes.manager import Pass
from tilegate.passes.select import apply_schedules, select_schedules

PASSES: dict[str, list[Pass | str]] = {
    "kernels": [decompose_operators, remove_dead_code, select_schedules],
    "tile": [apply_schedules, finish_products_at_once, remove_dead_code, "cse"],
    "layout": [],
}


def passes_for(stage: str, target: Target) -> list[Pass | str]:
    """A CPU block is one thread, so nothing there needs a layout."""
    return PASSES[stage] if target.is_gpu or stage != "layout" else []
