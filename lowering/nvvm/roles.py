"""Lowers warp specialisation: each role is a branch on the warp's number, with its own register budget."""

from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, create, find, parent_of
from tilegate.lowering.nvvm import inline_ptx, mbarrier, sync, tmem
from tilegate.lowering.nvvm.thread import NvidiaThread
from tilegate.passes.layout.scopes import roles_in


def lower_roles(op: tile.Role, thread: NvidiaThread) -> None:
    """Lowers all roles with the first, as ptxas needs them to be the branches of one choice."""
    roles = roles_in(parent_of(op))
    if op == roles[0]:
        mbarrier.fence_init()
        thread.backend.barrier(0, thread.warps * thread.target.lanes)
        if tile.cluster_size(op) > 1:
            sync.sync_cluster(orders_memory=False)
        _branch(roles, 0, thread)


def _branch(roles: Sequence[tile.Role], index: int, thread: NvidiaThread) -> None:
    role, first_warp = roles[index], sum(earlier.all_warps for earlier in roles[:index])
    barrier = 1 + sum(earlier.warpgroups for earlier in roles[:index])
    if index == len(roles) - 1:
        _lower_role(role, barrier, first_warp, thread)
        return
    choice = create("scf.if", [(thread.warp < first_warp + role.all_warps).ir], regions=2)
    with ir.InsertionPoint(choice.regions[0].blocks.append()):
        _lower_role(role, barrier, first_warp, thread)
        create("scf.yield")
    with ir.InsertionPoint(choice.regions[1].blocks.append()):
        _branch(roles, index + 1, thread)
        create("scf.yield")


def _lower_role(role: tile.Role, barrier: int, first_warp: int, thread: NvidiaThread) -> None:
    target, lanes = thread.target, thread.target.lanes
    with role.location:
        is_increase = role.registers >= thread.launch_registers
        # A small block has all that it can use, and would only keep other blocks out of its SM.
        if role.registers and thread.launch_registers + target.register_step <= target.thread_registers:
            nvvm.SetMaxRegisterOp(role.registers, "increase" if is_increase else "decrease")
        number = (thread.number - first_warp * lanes) % (role.warps * lanes)
        warp = thread.warp - first_warp
        warpgroup, warp = (warp // role.warps, warp % role.warps) if role.warpgroups > 1 else (0, warp)
        own = replace(
            thread,
            number=number,
            warp=warp,
            warps=role.warps,
            warpgroup=warpgroup,
            barrier=warpgroup + barrier,
        )
        reservations = find(parent_of(role), tile.TmemReserve)
        for reservation in reservations:
            tmem.enter_role(reservation, own)
        own.lower(body_of(role))
        for reservation in reservations:
            tmem.leave_role(reservation, thread, own)
        if tile.cluster_size(role) > 1:  # no block may leave while another can still reach into it
            sync.sync_cluster(orders_memory=True)
        # Were LLVM to merge the like endings of two roles, ptxas would serialise their wgmmas.
        inline_ptx.emit(f"// end of role {barrier}")
