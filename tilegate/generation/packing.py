"""A step's chunks as its arrays, padded to sizes that recur."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tilegate.generation.interface import block_table
from tilegate.generation.scheduler import Chunk

_GREEDY = (0.0, np.inf, 1.0, 1.0)
_FEWEST_PAGES = 32


class Packed(NamedTuple):
    arrays: dict[str, np.ndarray]
    kept: list[slice]
    """Each chunk's rows of the results."""


def padded(size: int) -> int:
    """Sizes up to 16 stay as they are, and no other grows by more than an eighth."""
    step = 1 << max((size - 1).bit_length() - 4, 0)
    return -(-size // step) * step


def padded_sizes(tokens: int, sequences: int, kept: int) -> tuple[int, int, int]:
    """Only a step of single tokens has no more tokens than sequences, which picks its decoding kernels."""
    if tokens == sequences:
        return padded(tokens), padded(sequences), padded(kept)
    sequences = _power_of_two(sequences)
    return padded(max(tokens, sequences + 1)), sequences, _power_of_two(kept)


def table_width(pages: int) -> int:
    return max(_power_of_two(pages), _FEWEST_PAGES)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def pack(chunks: list[Chunk], windows: Collection[int]) -> Packed:
    ids, cu_seqlens = list[int](), [0]
    kept, kept_slots, settings, seeds, rows = list[int](), [], [], [], []
    for sequence, start, stop, samples, _ in chunks:
        ids += sequence.tokens[start:stop] + [-1 - sequence.slot] * (stop > len(sequence.tokens))
        cu_seqlens.append(len(ids))

        count, own = (1 if sequence.logits is None else stop - start), sequence.settings
        rows.append(slice(len(kept), len(kept) + count))
        kept += range(len(ids) - count, len(ids))
        kept_slots += [-1] * (count - 1) + [sequence.slot if samples else -1]
        chosen = own.temperature, own.top_k, own.top_p, own.repetition_penalty
        settings += [chosen if samples else _GREEDY] * count
        seeds += [sequence.seed_at(stop) if samples and own.temperature else (0, 0)] * count

    tokens, sequences, keeping = padded_sizes(len(ids), len(chunks), len(kept))
    owners = np.repeat(np.arange(len(chunks)), np.diff(cu_seqlens))
    positions = np.arange(len(ids)) + np.subtract([chunk.start for chunk in chunks], cu_seqlens[:-1])[owners]
    arrays = {
        "ids": _filled(ids, tokens, 0),
        "positions": _filled(positions, tokens, 0),
        "owners": _filled(owners, tokens, -1),
        "cu_seqlens": _filled(cu_seqlens, sequences + 1, len(ids)),
        "seq_lens": _filled([chunk.stop for chunk in chunks], sequences, 0),
        "slots": _filled([chunk.sequence.slot for chunk in chunks], sequences, -1),
        "kept": _filled(kept, keeping, 0),
        "kept_slots": _filled(kept_slots, keeping, -1),
        "settings": _filled(settings, keeping, _GREEDY, np.float32),
        "seeds": _filled(seeds, keeping, (0, 0)),
    }
    for window in windows:
        held = [chunk.sequence.pages[window] for chunk in chunks]
        width = table_width(max(map(len, held)))
        arrays[block_table(window)] = table = np.full((sequences, width), -1, np.int32)
        for row, pages in zip(table, held, strict=False):
            row[: len(pages)] = pages
    return Packed(arrays, rows)


def _filled(rows: list | np.ndarray, size: int, padding: Any, dtype: type = np.int32) -> np.ndarray:
    array: np.ndarray = np.full((size, *np.shape(padding)), padding, dtype)
    array[: len(rows)] = rows
    return array
