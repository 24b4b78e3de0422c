"""Parses inline PTX into basic blocks.

A `try_wait` blocks in the simulator until it would succeed, so its spin loop is no branch. The only others
allowed are uniform: `bra.uni` and `brx.idx.uni`.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tilegate.simulator.threads.faults import require

_STATEMENT = re.compile(r"(?:([\w$]+):(?!:)\s*)?(?:@(!?)(\S+)\s+)?([\w.:]*)\s*(.*)", re.DOTALL)


class Statement(NamedTuple):
    negation: str
    guard: str
    opcode: str
    operands: list[str]


class BasicBlock(NamedTuple):
    statements: list[Statement]
    successors: list[int]
    choice: str
    """The predicate or index that picks one of several successors."""


@cache
def basic_blocks(text: str) -> list[BasicBlock]:
    labelled = list(_without_spin_loops(list(_statements(text))))
    tables = {label: each.operands for label, each in labelled if each.opcode == ".branchtargets"}
    is_branching = any(_is_branch(each) for _, each in labelled)
    runs: list[list[Statement]] = [[]]
    numbers: dict[str, int] = {}
    for label, statement in labelled:
        if is_branching and label and label not in tables:
            runs.append([])
            numbers[label] = len(runs) - 1
        if statement.opcode not in ("", ".branchtargets", ".pragma"):
            runs[-1].append(statement)
        if _is_branch(statement):
            runs.append([])

    def block(number: int, run: list[Statement]) -> BasicBlock:
        if not (run and _is_branch(last := run[-1])):
            return BasicBlock(run, [number + 1] if number + 1 < len(runs) else [], "")
        if last.opcode == "brx.idx.uni":
            index, table = last.operands
            return BasicBlock(run[:-1], [numbers[label] for label in tables[table]], index)
        successors = [number + 1] * bool(last.guard) + [numbers[last.operands[0]]]
        return BasicBlock(run[:-1], successors[:: -1 if last.negation else 1], last.guard)

    return [block(number, run) for number, run in enumerate(runs)]


def split_operands(operands: str) -> list[str]:
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", operands) if part.strip()]


def _is_branch(statement: Statement) -> bool:
    return statement.opcode in ("bra.uni", "brx.idx.uni")


def _without_spin_loops(statements: list[tuple[str, Statement]]) -> Iterator[tuple[str, Statement]]:
    """Their branches are followed now, as if the `try_wait` had just succeeded."""
    labels = {label: index for index, (label, _) in enumerate(statements) if label}
    succeeded, position = None, 0
    while position < len(statements):
        label, statement = statements[position]
        negation, guard, opcode, operands = statement
        position += 1
        if opcode in ("bra", "bra.uni") and (succeeded or opcode == "bra"):
            has_loop = guard == succeeded and (bool(negation) or labels.get(operands[0], 0) >= position)
            require(
                has_loop, "unsupported", "the simulator knows uniform branches, and loops around try_wait"
            )
            succeeded, position = None, position if negation else labels[operands[0]]
        else:
            yield label, statement
            succeeded = operands[0] if ".try_wait." in opcode else succeeded
    require(not succeeded, "unsupported", "the simulator knows try_wait only in a spin loop")


def _statements(text: str) -> Iterator[tuple[str, Statement]]:
    """Each with its label."""
    text = re.sub(r"\$\{(\d+)(:\w+)?\}", r"$\1", text.replace("${:uid}", ""))
    for statement in re.sub(r"//.*", "", text).split(";"):
        match = _STATEMENT.fullmatch(statement.lstrip("{} \t\n").strip())
        assert match
        label, negation, guard, opcode, operands = match.groups("")
        yield label, Statement(negation, guard, opcode, split_operands(operands))
