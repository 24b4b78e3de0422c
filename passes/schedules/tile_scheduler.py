"""The tile scheduler: deals numbered work tiles out to persistent blocks.

It is static, so every role of a block finds the same tiles by itself, and results keep their bits.
"""

from collections.abc import Iterator

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl


def persistent_blocks(most_tiles: Size, *, per_sm: int = 1, cluster: int = 1) -> Size:
    """A grid of whole clusters that fills the device, or has a block for each tile."""
    return sizes.minimum(ceil_div(most_tiles, cluster), sizes.CORES * per_sm // cluster) * cluster


def round_robin(tiles: tl.Value, *, cluster: int = 1) -> Iterator[tuple[tl.Value, tl.Value]]:
    """A loop over this block's tiles, each with the count of its earlier ones.

    The blocks of a cluster get equally many, so the last may lie past `tiles`.
    """
    iteration = tl.Variable(0)
    for tile in tl.loop(tl.block_id(), ceil_div(tl.unsigned(tiles), cluster) * cluster, tl.block_count()):
        yield tile, iteration.get()
        iteration += 1


def serpentine(tiles: tl.Value) -> Iterator[tl.Value]:
    """A loop over this block's tiles, where the longest come first. Every other wave runs backwards."""
    block, blocks, tiles = tl.block_id(), tl.block_count(), tl.unsigned(tiles)

    def tile_in(wave: tl.Value) -> tl.Value:
        return tl.unsigned(wave * blocks + tl.where(wave % 2 == 0, block, blocks - 1 - block))

    full_waves = tiles // blocks
    for wave in tl.loop(0, tl.where(tile_in(full_waves) < tiles, full_waves + 1, full_waves)):
        yield tile_in(wave)
