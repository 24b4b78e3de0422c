"""Size formulas as arithmetic in the host program."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from iree.compiler import ir

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.ops import create

_INDEX_OPS = {
    "Add": "addi",
    "Sub": "subi",
    "Mult": "muli",
    "FloorDiv": "floordivsi",
    "min": "minsi",
    "max": "maxsi",
}


class Indices:
    """Emits each formula once, as arithmetic on the symbols."""

    def __init__(self, symbols: dict[str, ir.Value]) -> None:
        self.symbols = symbols
        self.derived: dict[str, ir.Value] = {}
        self.known: dict[object, ir.Value] = {}
        self.arithmetic: dict[str, Callable[..., Any]] = {
            key: partial(self.apply, name) for key, name in _INDEX_OPS.items()
        }

    def __getitem__(self, size: int | str | ir.Value) -> ir.Value:
        if isinstance(size, ir.Value):
            return size
        if size not in self.known:
            if isinstance(size, int):
                value = ir.IntegerAttr.get(ir.IndexType.get(), size)
                self.known[size] = create("arith.constant", [], [value.type], value=value).result
            else:
                named = ChainMap(self.derived, self.symbols)
                self.known[size] = self[sizes.evaluate(sizes.parse(size), named, self.arithmetic)]
        return self.known[size]

    def derive(self, derived: Mapping[str, str]) -> None:
        for name, formula in derived.items():
            self.derived[name] = self[formula]

    def apply(self, name: str, left: int | ir.Value, right: int | ir.Value) -> ir.Value:
        return create(f"arith.{name}", [self[left], self[right]], [ir.IndexType.get()]).result

    def as_i32(self, size: int | str) -> ir.Value:
        if (size, i32) not in self.known:
            self.known[size, i32] = create("arith.index_cast", [self[size]], [i32.mlir]).result
        return self.known[size, i32]
