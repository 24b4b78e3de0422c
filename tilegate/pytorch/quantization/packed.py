"""What stands in a layer for its weight, once that is quantised."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tilegate.frontend.dispatch import call
from tilegate.frontend.operators.quantized import Quantized
from tilegate.pytorch.quantization.lazy import Lazy
from tilegate.runtime.quantized import gather, spread

_ABSORBED = "kv_b_proj"
"""Latent attention multiplies by slices of its transpose, which no format can hold."""


class Packed:
    """Its arrays are buffers of the layer. Whatever a model does with it but multiply decodes it first."""

    def __init__(self, layer: nn.Module, name: str, stored: Quantized, order: Tensor | None) -> None:
        """Takes the place of the parameter `name`. `stored` has a row for each output, in `Lazy` arrays.

        `order` has the input that each of its columns multiplies.
        """
        old = layer._parameters.pop(name)
        self.shape, self.dtype, self.ndim = old.shape, old.dtype, old.ndim
        self._layer, self._stored = layer, {f"{name}_packed": stored}
        self._order, self.arrays = f"{name}_order", spread(self._stored)
        if order is not None:
            self.arrays[self._order] = Lazy(order.shape, order.dtype, order.detach)
        for key, array in self.arrays.items():
            layer.register_buffer(key, array.on_meta())
        setattr(layer, name, self)

    def rows(self) -> Quantized:
        return gather(self._stored, map(self._layer._buffers.get, self.arrays))[0]

    @property
    def order(self) -> Tensor | None:
        """The clamp shows that no kernel has to check it."""
        order = self._layer._buffers.get(self._order)
        return None if order is None else order.clamp(0, order.shape[-1] - 1).long()

    def decoded(self) -> Tensor:
        numbers = self.rows().dequantize().to(self.dtype)
        if (order := self.order) is not None:
            numbers = numbers.scatter(-1, order[..., None, :].expand_as(numbers), numbers)
        return numbers.mT if is_transposed(self._layer) else numbers

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if (order := self.order) is not None:
            x = x.index_select(-1, order)
        operands = {"x": x.reshape(prod(x.shape[:-1]), x.shape[-1]), "w": self.rows()}
        y = call("Linear", operands, {"bias": bias}, {"x": "T"})
        return y.reshape(*x.shape[:-1], y.shape[1])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.decoded(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.decoded()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.decoded() @ other

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), keywords: Any = None) -> Any:
        match given:
            case (x, Packed() as w, *bias) if function is nn.functional.linear and not keywords:
                if not is_transposed(w._layer):
                    return w.multiply(x, *bias)
            case (bias, x, Packed() as w) if function is torch.addmm and not keywords:
                if is_transposed(w._layer):
                    return w.multiply(x, bias)
        given, keywords = pytree.tree_map_only(Packed, Packed.decoded, (given, keywords or {}))
        return function(*given, **keywords)


def is_transposed(layer: nn.Module) -> bool:
    """Whether its matrices have a column for each output."""
    return type(layer).__name__ == "Conv1D" or getattr(layer, "is_transposed", is_stack_of_experts(layer))


def is_stack_of_experts(layer: nn.Module) -> bool:
    """Whether it multiplies by all of its experts at once, as Llama 4's do, without the experts interface."""
    names = getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
    return all(name in names for name in ("bmm", "gate_up_proj", "chunk", "act_fn", "down_proj"))


def packable(model: nn.Module) -> dict[str, nn.Module]:
    """The keys of the weights that kernels can read packed, each with its layer."""
    found: dict[str, nn.Module] = {}
    for path, layer in model.named_modules():
        is_dense = isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        if (
            (is_dense and not path.endswith(_ABSORBED))
            or hasattr(layer, "_apply_gate")
            or is_stack_of_experts(layer)
        ):
            weights = layer.named_parameters(path, recurse=False)
            found |= {key: layer for key, weight in weights if weight.ndim == (2 if is_dense else 3)}
    return found


def pack(
    layer: nn.Module, key: str, stored: Quantized, order: Tensor | None = None
) -> dict[str, Callable[[], Tensor]]:
    """Replaces a weight. Returns a function that reads each of the new buffers."""
    path, _, name = key.rpartition(".")
    return {f"{path}.{own}": array.read for own, array in Packed(layer, name, stored, order).arrays.items()}
