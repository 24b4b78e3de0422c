"""Shares a block's registers among its roles."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.core import error_at, find, name_of, producer, users, walk
from tilegate.dialect.sizes import round_up
from tilegate.dialect.targets import Target
from tilegate.dialect.types import TileType, dtype_of, is_tile, shape_of
from tilegate.passes.manager import compiler_pass
from tilegate.passes.scopes import ancestors

STEP = 8
"""Budgets come in multiples of this."""
LEAST = 24
BESIDE_PRODUCTS = 32
"""ptxas keeps wgmma's operands out of the first 24 registers and the last two."""
COMFORT = 16
"""More than the least, for a role that only moves data."""
PER_GATHERED_ROW = 4


@compiler_pass("budget-registers")
def budget_registers(module: ir.OpView, target: Target) -> None:
    """Every role gets what its tiles need. The rest is dealt out evenly, first to those that multiply."""
    for kernel in tile.kernels(module):
        tile.record_facts(kernel, threads=tile.kernel_facts(kernel)["warps"] * target.lanes)
        if roles := find(kernel, tile.Role):
            _share_out(roles, target)
            tile.record_facts(
                kernel, roles=[f"{r.label}: {r.warps} warps, {r.registers} registers" for r in roles]
            )


def _share_out(roles: list[tile.Role], target: Target) -> None:
    if not target.warpgroup_warps or any(role.warps % target.warpgroup_warps for role in roles):
        raise error_at(
            roles[0], f"{target.name} cannot run these roles", help="give each role whole warpgroups"
        )
    least, most = {}, {}
    for role in roles:
        multiplies = bool(find(role, tile.Mma))
        needed = round_up(_peak_registers(role) + (BESIDE_PRODUCTS if multiplies else LEAST), STEP)
        least[role] = role.registers or needed
        most[role] = role.registers or (target.thread_registers if multiplies else needed + COMFORT)
        role.registers = least[role]

    at_launch = launch_registers(sum(role.warps for role in roles), target)
    spare = sum((at_launch - role.registers) * role.warps for role in roles)
    if spare < 0:
        needs = ", ".join(f"{role.label} {role.registers}" for role in roles)
        message = f"the roles need more than the {at_launch} registers that a thread has on average"
        raise error_at(roles[0], message, note=needs, help="use smaller tiles")
    while growing := [r for r in roles if STEP * r.warps <= spare and r.registers + STEP <= most[r]]:
        role = min(growing, key=lambda r: (r.registers - least[r], -most[r], r.registers))
        role.registers += STEP
        spare -= STEP * role.warps


def launch_registers(warps: int, target: Target) -> int:
    """What each thread has before the roles trade."""
    return min(target.block_registers // (warps * target.lanes), target.thread_registers) // STEP * STEP


def _registers(value: ir.Value) -> int:
    kind = TileType.of(value)
    return len(kind.layout.registers(kind.shape)) * kind.dtype.bits // 32 if kind.layout else 0


def _is_operand_sized(value: ir.Value) -> bool:
    """Masks are cheap to make again, and vectors fit into the registers that wgmma leaves alone."""
    return dtype_of(value).is_float and min(shape_of(value)) > 1


def _peak_registers(role: tile.Role) -> int:
    """The most registers that tiles occupy while a product starts, or that gathers keep."""
    ops = list(walk(role))
    position = {op: index for index, op in enumerate(ops)}
    gathered = {op.gathered_rows for op in ops if isinstance(op, tile.Window)} - {None}
    loops = [op for op in ops if name_of(op) == "scf.for"]
    values = [result for op in ops for result in op.results if op not in loops]
    values += [argument for loop in loops for argument in loop.regions[0].blocks[0].arguments]

    def is_live_across(value: ir.Value, mma: tile.Mma) -> bool:
        maker = producer(value)
        if maker is not None and (name_of(maker) == "tensor.splat" or position[maker] > position[mma]):
            return False
        if maker is None and value.owner.owner not in ancestors(mma):
            return False
        return value == mma.lhs or any(position[user] > position[mma] for user in users(value))

    live = [
        sum(_registers(v) for v in values if is_tile(v) and _is_operand_sized(v) and is_live_across(v, mma))
        for mma in find(role, tile.Mma)
    ]
    return max(live, default=0) + PER_GATHERED_ROW * sum(map(_registers, gathered))
