"""What kernels leave to the host: their formulas, over each launch's sizes. See `nvvm.host_scalars`."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tilegate.runtime.plan import Size, TensorMap

_KERNELS_NAMES = re.compile(r"\b(?:c\d+|blocks)\b")
_AXES = ("extents", "strides", "box")

Share = tuple[list[Size], list[tuple[int, int]]]
"""A launch's further constants; and for each of its tensor maps, the form's number and the array's."""


class HostWork:
    """Like launches share their derived symbols and the forms of their tensor maps."""

    def __init__(self) -> None:
        self.tensor_maps: list[TensorMap] = []
        self._names: dict[str, str] = {}
        self._shares: dict[Hashable, Share] = {}

    @property
    def derived(self) -> dict[str, str]:
        return {name: formula for formula, name in self._names.items()}

    def add(self, kernel: str, facts: Mapping[str, Any], blocks: Size, constants: Sequence[Size]) -> Share:
        if (key := (kernel, blocks, *constants)) not in self._shares:
            given = {"blocks": blocks} | {f"c{number}": size for number, size in enumerate(constants)}
            scalars: list[Size] = []
            for number, formula in enumerate(facts.get("host_scalars", ()), len(constants)):
                given[f"c{number}"] = name = self._name(self._substitute(formula, given))
                scalars.append(name)
            maps = [(self._form(each, given), each["buffer"]) for each in facts.get("passed_maps", ())]
            self._shares[key] = scalars, maps
        return self._shares[key]

    def _form(self, passed: Mapping[str, Any], given: Mapping[str, Size]) -> int:
        fields = {key: value for key, value in passed.items() if key != "buffer"}
        fields |= {key: [self._substitute(formula, given) for formula in passed[key]] for key in _AXES}
        if (form := TensorMap(**fields)) not in self.tensor_maps:
            self.tensor_maps.append(form)
        return self.tensor_maps.index(form)

    def _substitute(self, formula: str, given: Mapping[str, Size]) -> str:
        return _KERNELS_NAMES.sub(lambda found: self._name(str(given[found[0]])), formula)

    def _name(self, formula: str) -> str:
        if formula.isidentifier() or formula.isdigit():
            return formula
        return self._names.setdefault(formula, f"_derived_{len(self._names)}")
