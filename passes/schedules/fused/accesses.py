"""How a tile of flat offsets is loaded: as a window wherever its columns are contiguous."""

from functools import reduce
from typing import NamedTuple

from tilegate.passes.schedules.fused.indices import ONE, Atom, Bounded, Extent, Index, Variable


class Access(NamedTuple):
    """A load from its array, seen as a matrix whose rows are `pitch` long."""

    pitch: Extent
    row: Index
    column: int
    """Added to the tile's own columns, if it has any."""
    has_columns: bool


def access_of(offset: Index, elements: Extent, column: Variable) -> Access:
    """Where columns are not contiguous, every element is a row of its own."""
    across = [(atom, step) for atom, step in offset.terms if atom and column in atom.variables]
    down = Index.of(term for term in offset.terms if term not in across) - Index.at(Extent(offset.number))
    pitch = reduce(Extent.gcd, (step for _, step in down.terms), elements)
    shift = _shift(across[0][0], column) if len(across) == 1 and across[0][1] == ONE else None
    if (shift is not None or not across) and elements.count and (pitch.is_fixed or offset.number >= 0):
        rows, start = divmod(offset.number, pitch.count) if pitch.is_fixed else (0, offset.number)
        if (Index.of(across) + Index.at(Extent(start))).is_below(pitch):
            row = divmod(down, pitch)[0] + Index.at(Extent(rows))
            return Access(pitch, row, start + (shift or 0), has_columns=bool(across))
    return Access(ONE, offset, 0, has_columns=False)


def access_to_write(offset: Index, elements: Extent, column: Variable) -> Access:
    """A tile's surplus columns must fall outside the matrix, so its rows are exactly the nest's."""
    assert column.extent
    if column.extent != ONE and elements.over(column.extent) is not None:
        row, rest = divmod(offset, column.extent)
        if rest == Index.at(column) and column not in row.variables:
            return Access(column.extent, row, 0, has_columns=True)
    return Access(ONE, offset, 0, has_columns=False)


def _shift(atom: Atom, column: Variable) -> int | None:
    """By how much the atom exceeds the column, if that is a number."""
    if not isinstance(atom, Bounded):
        return 0 if atom == column else None
    match (atom.index - Index.at(Extent(atom.index.number))).terms:
        case [(Atom() as inner, step)] if step == ONE and (shift := _shift(inner, column)) is not None:
            return shift + atom.index.number
    return None
