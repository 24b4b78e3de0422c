"""Clean-ups of the tile programs that schedules emit."""

from tilegate.passes.dead_code import remove_dead_code
from tilegate.passes.manager import Pass
from tilegate.passes.tile.duplicates import merge_duplicates
from tilegate.passes.tile.folding import fold_constants
from tilegate.passes.tile.mma_waits import remove_mma_waits
from tilegate.passes.tile.settled import find_settled_buffers
from tilegate.passes.tile.strides import propagate_strides

PASSES: list[Pass | str] = [
    remove_mma_waits,
    fold_constants,
    remove_dead_code,
    merge_duplicates,
    propagate_strides,
    find_settled_buffers,
]
