"""What the cost model is told about one launch."""

from typing import NamedTuple

from tilegate.dialect.ir.sizes import Size

PROMPT, BATCH, CONTEXT, TOP_K = 8192, 32, 32768, 2048
"""The tokens, sequences, keys and chosen keys that an estimate assumes, where they vary at run time."""


def typical(size: Size, usual: int) -> int:
    return size if isinstance(size, int) else usual


class Work(NamedTuple):
    """Equal tiles, which the SMs take in waves."""

    sizes: str
    """The run-time sizes that it holds for, in words."""
    tiles: int
    memory_bytes: int
    """What all tiles together must read from device memory, or write to it."""
    loaded_bytes: int
    """What a tile brings into its SM."""
    stored_bytes: int
    flops: int = 0
    """Of a tile's MMAs, padding included."""
    zero_bytes: int = 0
    """What TMA fills in for the average tile, where it reaches past the end of an array."""
    round_trips: float = 1
    """How often a tile waits out a load. The stages of a pipeline wait together."""
    resident: int = 1
    """Tiles that share an SM, and so wait together."""
    cluster: int = 1
    has_roles: bool = False
    """Whether a producer feeds consumers, whose pipeline must first be set up and filled."""
    pause_seconds: float = 0
    """What else a tile takes, while nothing overlaps it."""
