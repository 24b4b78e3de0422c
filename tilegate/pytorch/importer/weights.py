"""The weights of a live model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from tilegate.pytorch.importer import views
from tilegate.pytorch.importer.nodes import value_of


class LiveWeights(Mapping[str, Tensor]):
    """Looks each one up in its module anew, since moving or loading a model can replace its tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        self.buffers: list[str] = []
        for prefix, module in model.named_modules(remove_duplicate=False):
            for table in (module._parameters, module._buffers, vars(module)):
                names = (name for name, tensor in table.items() if isinstance(tensor, Tensor))
                places = {f"{prefix}.{name}".removeprefix("."): (table, name) for name in names}
                self._places |= places
                self.buffers += places if table is module._buffers else ()

    def replace(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            table, name = self._places[key]
            table[name] = tensor

    def keys_of(self, tensors: Sequence[Tensor]) -> list[list[str]]:
        """All that each has, in the model's order. A tensor that no module holds gets a new one."""
        known: dict[int, list[str]] = {}
        for key, tensor in self.items():
            known.setdefault(id(tensor), []).append(key)
        free = (key for number in count() if (key := f"constant_{number}") not in self._places)
        for tensor in tensors:
            if id(tensor) not in known:
                known[id(tensor)] = [key := next(free)]
                self._places[key] = {key: tensor}, key
        return [known[id(tensor)] for tensor in tensors]

    def __getitem__(self, key: str) -> Tensor:
        table, name = self._places[key]
        return table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def stored_order(tensor: Tensor) -> list[int]:
    """The order of its axes that makes it row-major, if there is one, and else their own."""
    axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    return axes if not tensor.is_contiguous() and tensor.permute(axes).is_contiguous() else sorted(axes)


def take_as_stored(placeholder: Node) -> list[int]:
    """Makes the graph take a transposed weight as it lies in memory, and returns the order of its axes."""
    if (axes := stored_order(value_of(placeholder))) == sorted(axes):
        return axes
    placeholder.meta["val"] = value_of(placeholder).permute(axes)
    with placeholder.graph.inserting_after(placeholder.graph.find_nodes(op="placeholder")[-1]):
        view = views.permuted(placeholder, views.inverse(axes))
    placeholder.replace_all_uses_with(view, lambda user: user is not view)
    return axes
