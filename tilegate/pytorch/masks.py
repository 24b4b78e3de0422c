"""What a mask of Transformers means, by the functions that it is composed of."""

import inspect
from typing import Any

from torch import Tensor

CAUSAL, WINDOW, BOTH = "causal_mask_function", "sliding_window_overlay", "and_masks"
CHUNKS = "chunked_overlay"
PACKING = {"packed_sequence_mask_function", "remap_positions_for_packed_sequence"}


def parts_of(function: Any) -> set[str]:
    held = inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
    inner = [
        part for value in held for part in (value if isinstance(value, tuple) else [value]) if callable(part)
    ]
    return {getattr(function, "__qualname__", "").partition(".")[0]}.union(*map(parts_of, inner))


def window_options(parts: set[str], size: int | None) -> dict[str, Any] | None:
    """Those of our attention, for a causal mask. None if it has some further part."""
    reach = parts - {CAUSAL, BOTH}
    if CAUSAL not in parts or reach not in (set(), {WINDOW}, {CHUNKS}):
        return None
    return {"window": size if reach else None, "chunked": CHUNKS in reach}


def meaning_of(mask: Any) -> dict[str, Any] | None:
    """The options of `tg.attention` that mean the same, if the mask was made for one pass without a cache."""
    return getattr(mask, "_meaning", None)


def further_term(options: dict[str, Any]) -> str | None:
    """An argument of the attention interface that changes the scores in a way that our operators cannot."""
    floats = (
        name for name, given in options.items() if isinstance(given, Tensor) and given.is_floating_point()
    )
    return "dropout" if options.get("dropout") else next((name for name in floats if name != "s_aux"), None)
