"""What a scheme has to say."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from tilegate.pytorch.quantization.matrices import Matrix, Tensors


class Scheme(ABC):
    endings: Mapping[str, str] = {}
    """Of the keys of quantised values, each with what stands there in the key of a weight."""

    @abstractmethod
    def __init__(self, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def matrix(self, tensors: Tensors, key: str) -> Matrix:
        """That whose values are `key`."""

    def weight_of(self, key: str) -> str:
        found = (key.removesuffix(own) + usual for own, usual in self.endings.items() if key.endswith(own))
        return next(found, key)


def one_of(settings: Mapping[str, Any], name: str, known: Collection[Any], default: Any = None) -> Any:
    """In the spelling of `known`."""
    value = default if settings.get(name) is None else settings[name]
    for each in known:
        if str(each).lower() == str(value).lower():
            return each
    raise ValueError(f"its {name} is {value!r}; expected {' or '.join(map(repr, known))}")


def size_of(name: str, value: Any) -> int:
    """Of a block or a group. -1 becomes 0, which stands for all."""
    if type(value) is not int or value < -1:
        raise ValueError(f"its {name} is {value!r}; expected a size")
    return max(value, 0)
