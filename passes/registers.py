"""Shares a block's registers among its roles."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.core import error_at, find, name_of, producer, users, walk
from tilegate.dialect.targets import Target
from tilegate.dialect.types import TileType, is_tile
from tilegate.passes.manager import compiler_pass
from tilegate.passes.scopes import ancestors

STEP = 8
"""Budgets come in multiples of this."""
OVERHEAD = 40
"""For addresses, counters and passing values."""
PER_GATHERED_ROW = 4


@compiler_pass("budget-registers")
def budget_registers(module: ir.OpView, target: Target) -> None:
    """Roles that only move data get what they need; roles that multiply share out the rest."""
    for kernel in tile.kernels(module):
        roles = find(kernel, tile.Role)
        threads = tile.kernel_facts(kernel)["warps"] * target.lanes
        tile.record_facts(kernel, threads=threads)
        if not roles:
            continue
        if not target.warpgroup_warps or any(role.warps % target.warpgroup_warps for role in roles):
            raise error_at(
                roles[0], f"{target.name} cannot run these roles", help="give each whole warpgroups"
            )
        needs = {role: _peak_registers(role) for role in roles if not role.registers}
        budgets = {role: role.registers or _round_down(OVERHEAD + needs[role]) for role in roles}
        at_launch = _round_down(min(target.block_registers // threads, target.thread_registers))
        spare = sum((at_launch - budget) * role.warps for role, budget in budgets.items())
        # Each step goes to the role with the least headroom, or comes from the one with the most.
        flexible = [role for role in needs if find(role, tile.Mma)]
        while spare < 0 and flexible:
            role = max(flexible, key=lambda r: budgets[r] / (OVERHEAD + needs[r]))
            budgets[role], spare = budgets[role] - STEP, spare + STEP * role.warps
        while growing := [
            r for r in flexible if STEP * r.warps <= spare and budgets[r] + STEP <= target.thread_registers
        ]:
            role = min(growing, key=lambda r: budgets[r] - needs[r])
            budgets[role], spare = budgets[role] + STEP, spare - STEP * role.warps
        if spare < 0:
            raise error_at(
                kernel, f"the roles ask for more than the {at_launch} registers that a thread averages"
            )
        for role, budget in budgets.items():
            role.registers = budget
        tile.record_facts(
            kernel, roles=[f"{r.label}: {r.warps} warps, {r.registers} registers" for r in roles]
        )


def _round_down(registers: int) -> int:
    return registers // STEP * STEP


def _registers(value: ir.Value) -> int:
    kind = TileType.of(value)
    return len(kind.layout.registers(kind.shape)) * kind.dtype.bits // 32 if kind.layout else 0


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
        sum(_registers(v) for v in values if is_tile(v) and is_live_across(v, mma))
        for mma in find(role, tile.Mma)
    ]
    return max(live, default=0) + PER_GATHERED_ROW * sum(map(_registers, gathered))
