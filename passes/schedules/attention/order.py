"""The order of a paged prefill's tiles, which deals out even work however uneven the sequences are.

As in dense attention, sequences go by sections whose keys stay in L2. Tiles grow longer through one
section and shorter through the next, and the shortest of the first section come last of all.
"""

from typing import NamedTuple

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.kernels.paged_attention import AppendKv
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.pages import PagedSequences
from tilegate.passes.schedules.sequences import LANES, column_sum

SECTION_TILES = 256


class Chunk(NamedTuple):
    """The new tokens of a sequence; or, as columns, of several."""

    section: tl.Value
    tiles: tl.Value
    shortest: tl.Value
    """The length of its first tile, in a unit by which each is one longer than the one before."""


def list_tile(op: AppendKv, sequences: PagedSequences, table: tl.Buffer, number: tl.Value) -> None:
    """Writes a tile into the table, behind all those that it counts as earlier.

    Sequence i numbers its own from `cu_seqlens[i] * group // rows + i`, which leaves some numbers unused.
    """
    group, rows = op.heads // op.input_types["k"].extent(1), op.tile_rows

    def first_number(sequence: tl.Value) -> tl.Value:
        return sequences.offset(sequence) * group // rows + sequence

    def chunk_of(sequence: tl.Value) -> Chunk:
        token, tokens = sequences.bounds(sequence)
        section = token // ceil_div(SECTION_TILES * rows, op.heads)
        return Chunk(
            section, ceil_div(tokens * group, rows), sequences.history(sequence, tokens) * group // rows
        )

    sequence = sequences.last_where(lambda sequence: first_number(sequence) <= number)
    own, tile = chunk_of(sequence), number - first_number(sequence)
    earlier, total = (tl.Variable(tl.full((LANES, 1), 0)) for _ in range(2))
    for others in sequences.by_lanes():
        section, count, shortest = chunk_of(others)
        shorter = tl.clamp(own.shortest + tile - shortest + (others < sequence).to(i32), 0, count)
        longer = count - shorter - (others == sequence).to(i32)
        nearby = tl.where(section % 2 == 0, longer, shorter)
        earlier += tl.where(section == own.section, nearby, tl.where(section > own.section, count, 0))
        total += count
    row = tl.where(tile < own.tiles, column_sum(earlier) + 1, -1)
    table[row, tl.Span(0, 2)].store(tl.where(tl.iota(2, tl.COLUMNS) == 0, sequence, tile))
    table[tl.where(number == 0, 0, -1), tl.Span(0, 2)].store(column_sum(total))
