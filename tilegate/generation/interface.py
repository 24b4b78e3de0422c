"""What a compiled step takes, and which state it keeps. It is part of a saved model's format."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tilegate.runtime.plan import Plan
from tilegate.runtime.spec import Spec

TABLES = {
    # For each token. The id -1 - s stands for the token that was last sampled in slot s.
    "ids": Spec(("T",), "i32"),
    "positions": Spec(("T",), "i32"),
    "owners": Spec(("T",), "i32"),
    # For each sequence.
    "cu_seqlens": Spec(("N + 1",), "i32"),
    "seq_lens": Spec(("N",), "i32"),
    "slots": Spec(("N",), "i32"),
    # For each token that gets logits.
    "kept": Spec(("K",), "i32"),
    "kept_slots": Spec(("K",), "i32"),
    "settings": Spec(("K", 4), "f32"),
    "seeds": Spec(("K", 2), "i32"),
}
"""The step's first arguments. In `owners`, a token's sequence, and in the slots, -1 marks padding.

Block tables and pools follow. The step returns the sampled tokens, their log-probabilities and the logits.
"""
SLOTS = "S"
LATEST, SEEN = "latest", "seen"
"""The sampler's pools."""


class Facts(NamedTuple):
    """What the step's arguments do not show."""

    vocabulary: int
    context: int
    page_size: int
    stop_ids: list[int]
    dtype: str
    quantize: str | dict[str, str] | None


class Pool(NamedTuple):
    """One layer's pages, or its recurrent states, which have a row for each slot."""

    name: str
    row: tuple[int, ...]
    dtype: str
    window: int
    """How far back its pages are read: the model's context for full attention, and 0 without pages."""

    @property
    def is_recurrent(self) -> bool:
        return not self.window and self.name not in (LATEST, SEEN)


def block_table(window: int) -> str:
    """Layers with the same window share one."""
    return f"block_table_{window}"


def pages_symbol(window: int) -> str:
    return f"P{window}"


def windows_of(pools: Iterable[Pool]) -> list[int]:
    return sorted({pool.window for pool in pools if pool.window})


def pools_of(plan: Plan) -> list[Pool]:
    return [
        Pool(array.name, tuple(map(int, array.shape[1:])), array.dtype, int(rows[1:] or 0))
        for array in plan.inputs
        if (rows := str(array.shape[0])).startswith((SLOTS, "P"))
    ]
