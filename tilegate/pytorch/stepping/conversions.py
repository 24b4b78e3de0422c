"""From a checkpoint's tensors to the model's, by Transformers' own rules for renaming and stacking."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import conversion_mapping, core_model_loading

_OF_TEXT_MODEL = re.compile(r"^(?:language_model\.|(model\.)language_model\.)")


@dataclass
class Conversion:
    """Of stored tensors into some of the model's. Without a converter, the one tensor is as it should be."""

    model: Any
    key: str
    converter: Any
    sources: list[str] = field(default_factory=list)
    patterns: list[str | None] = field(default_factory=list)
    """For each source, the one of the converter's that it matched."""

    def __call__(self, reads: Sequence[Callable[[], Tensor]]) -> dict[str, Tensor]:
        """`reads` has a function for each source."""
        if self.converter is None:
            return {self.key: reads[0]()}
        converter = copy.deepcopy(self.converter)
        for source, pattern, read in zip(self.sources, self.patterns, reads, strict=True):
            converter.add_tensor(self.key, source, pattern, read)
        try:
            results = converter.convert(self.key, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError, IndexError) as problem:
            raise ValueError(f"the parts of {self.key} do not fit together: {problem}") from None
        return {key: tensor[0] if isinstance(tensor, list) else tensor for key, tensor in results.items()}

    def reader(self, reads: Sequence[Callable[[], Tensor]], key: str) -> Callable[[], Tensor]:
        return lambda: self(reads)[key]

    @property
    def only_transposes(self) -> bool:
        operations = self.converter.operations if self.converter else []
        return len(operations) == 1 and isinstance(operations[0], core_model_loading.Transpose)


def conversions_for(model: Any, stored: Iterable[str], weight_of: Callable[[str], str]) -> list[Conversion]:
    """`weight_of` gives the key that a stored tensor would have, were it not quantised."""
    rules, expected = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    conversions: dict[str, Conversion] = {}
    for own in sorted(stored, key=core_model_loading.dot_natural_key):
        for name in dict.fromkeys([usual := weight_of(own), _OF_TEXT_MODEL.sub(r"\1", usual)]):
            key, pattern = core_model_loading.rename_source_key(
                name, renamings, converters, model.base_model_prefix, expected
            )
            key, pattern = (key, pattern) if key in expected else (name, None)
            if key in expected:
                conversion = conversions.setdefault(key, Conversion(model, key, by_pattern.get(pattern)))
                conversion.sources.append(own)
                conversion.patterns.append(pattern)
                break
    return list(conversions.values())
