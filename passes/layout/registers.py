"""Shares a block's registers among its roles, for `setmaxnreg`."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, error_at, find, name_of, parent_of, producer, users, walk
from tilegate.dialect.ir.sizes import round_up
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.types import TileType, is_tile, shape_of
from tilegate.passes.layout.scopes import roles_in
from tilegate.passes.manager import compiler_pass

WGMMA_RESERVED_REGISTERS = 32
"""ptxas keeps wgmma's operands out of the first 24 registers and the last two."""
PRODUCER_HEADROOM = 16
"""Above the minimum, for a role that only moves data."""
PER_GATHERED_ROW = 4


@compiler_pass("budget-registers")
def budget_registers(module: ir.OpView, target: Target) -> None:
    """Every role gets what its tiles need. The rest is dealt out evenly, first to those that multiply."""
    for kernel in tile.kernels(module):
        tile.record_facts(kernel, threads=tile.kernel_facts(kernel)["warps"] * target.lanes)
        if roles := roles_in(kernel):
            if not target.has_tma:
                raise error_at(roles[0], f"{target.name} cannot run roles", help="use a portable schedule")
            if target.warpgroup_warps:  # without wgmma's accumulators, no role needs more than its share
                _share_out(roles, target)
            tile.record_facts(kernel, roles=[_described(role) for role in roles])


def _described(role: tile.Role) -> str:
    warpgroups = f"{role.warpgroups} warpgroups of " if role.warpgroups > 1 else ""
    registers = f", {role.registers} registers" if role.registers else ""
    return f"{role.label}: {warpgroups}{role.warps} warps{registers}"


def _share_out(roles: list[tile.Role], target: Target) -> None:
    if any(role.all_warps % target.warpgroup_warps for role in roles):
        raise error_at(
            roles[0], f"{target.name} cannot run these roles", help="give each role whole warpgroups"
        )
    least = min_budgets(roles, target)
    if excess := register_excess(least, target):
        raise error_at(roles[0], f"this kernel {excess}", help="use smaller tiles")
    most = {
        role: role.registers
        or (target.thread_registers if find(role, tile.Mma) else least[role] + PRODUCER_HEADROOM)
        for role in roles
    }
    budgets, spare, step = dict(least), _spare(least, target), target.register_step
    while growing := [r for r in roles if step * r.all_warps <= spare and budgets[r] + step <= most[r]]:
        role = min(growing, key=lambda r: (budgets[r] - least[r], -most[r], budgets[r]))
        budgets[role] += step
        spare -= step * role.all_warps
    for role in roles:
        role.registers = budgets[role]


def min_budgets(roles: list[tile.Role], target: Target) -> dict[tile.Role, int]:
    """The registers that a thread of each role cannot do without, or that its schedule pins."""

    def needed(role: tile.Role) -> int:
        reserved = WGMMA_RESERVED_REGISTERS if find(role, tile.Mma) else target.min_registers
        return round_up(_register_pressure(role) + reserved, target.register_step)

    return {role: role.registers or needed(role) for role in roles}


def register_excess(budgets: dict[tile.Role, int], target: Target) -> str | None:
    if _spare(budgets, target) >= 0:
        return None
    needs = ", ".join(f"{registers} for {role.label}" for role, registers in budgets.items())
    average = launch_registers(parent_of(next(iter(budgets))), target)
    return f"needs more registers a thread ({needs}) than the {average} that its roles have on average"


def _spare(budgets: dict[tile.Role, int], target: Target) -> int:
    at_launch = launch_registers(parent_of(next(iter(budgets))), target)
    return sum((at_launch - registers) * role.all_warps for role, registers in budgets.items())


def launch_registers(kernel: ir.OpView, target: Target) -> int:
    """What each thread has before `setmaxnreg`."""
    facts = tile.kernel_facts(kernel)
    return target.registers_each(facts.get("per_sm", 1) * facts["warps"] * target.lanes)


def _registers(value: ir.Value) -> int:
    kind = TileType.of(value)
    return len(kind.layout.registers(kind.shape)) * kind.dtype.bits // 32 if kind.layout else 0


def _is_operand_sized(value: ir.Value) -> bool:
    """Masks are cheap to make again, and vectors fit into the registers that wgmma leaves alone."""
    definition = producer(value)
    is_splat = definition is not None and name_of(definition) == "tensor.splat"
    return is_tile(value) and not is_splat and dtype_of(value).is_float and min(shape_of(value)) > 1


def _register_pressure(role: tile.Role) -> int:
    """The most registers that tiles occupy while an MMA starts, or that gathers keep."""
    ops = walk(role)
    position = {op: index for index, op in enumerate(ops)}
    gathered = {op.window.gathered_rows for op in ops if isinstance(op, tile.Copy)} - {None}
    values = [result for op in ops for result in op.results]
    values += [argument for op in ops if name_of(op) == "scf.for" for argument in body_of(op).arguments]

    held = [(_registers(value), *_lifetime(value, position)) for value in values if _is_operand_sized(value)]
    moments = [position[mma] for mma in find(role, tile.Mma)]
    live = [sum(size for size, born, dies in held if born <= moment < dies) for moment in moments]
    return max(live, default=0) + PER_GATHERED_ROW * sum(map(_registers, gathered))


def _lifetime(value: ir.Value, position: dict[ir.OpView, int]) -> tuple[int, int]:
    """An MMA holds on to its left operand while it makes its result, but accumulates in place.

    So does a condition: its result takes over the registers of what either branch yields.
    """

    def last_needed(user: ir.OpView) -> int:
        if name_of(user) == "scf.yield" and _is_empty_else(user.operation.block):
            return position[parent_of(user)]
        return position[user] + (isinstance(user, tile.Mma) and user.lhs == value)

    definition = producer(value)
    born = position[definition] + len(walk(definition)) if definition else position[value.owner.owner.opview]
    return born, max(map(last_needed, users(value)), default=0)


def _is_empty_else(block: ir.Block) -> bool:
    return block != body_of(block.owner.opview) and len(block.operations) == 1
