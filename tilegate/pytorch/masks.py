"""What a mask of Transformers means, by the functions that it is composed of."""

import inspect
from typing import Any

CAUSAL, WINDOW, BOTH = "causal_mask_function", "sliding_window_overlay", "and_masks"
PACKING = {"packed_sequence_mask_function", "remap_positions_for_packed_sequence"}


def parts_of(function: Any) -> set[str]:
    held = inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
    inner = [
        part for value in held for part in (value if isinstance(value, tuple) else [value]) if callable(part)
    ]
    return {getattr(function, "__qualname__", "").partition(".")[0]}.union(*map(parts_of, inner))
