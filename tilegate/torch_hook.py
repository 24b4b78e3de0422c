"""Fills the front end's hook for foreign tensors with `tilegate.pytorch`, once a call needs it.

It stands outside that package, which loads torch and the compiler, because every call asks it.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tilegate.runtime.arrays import is_tensor
from tilegate.runtime.quantized import QuantizedArrays, spread


class TorchTensors:
    def claims(self, inputs: Mapping[str, Any]) -> bool:
        """Whether torch is compiling, tracing or recording gradients. If not, its dispatcher is a detour."""
        if (torch := sys.modules.get("torch")) is None:
            return False
        if not isinstance(first := next(iter(inputs.values())), torch.Tensor):
            return isinstance(first, QuantizedArrays) and self.claims(spread(inputs))
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
            return True
        if torch.autograd.forward_ad._current_level >= 0:
            return True
        if torch.is_grad_enabled():
            for array in inputs.values():  # twice as quick as `any`
                if getattr(array, "requires_grad", False):
                    return True
        return False

    def call(
        self, op_name: str, inputs: Mapping[str, Any], dynamic: Mapping[str, str], options: Mapping[str, Any]
    ) -> Any:
        from tilegate.pytorch import library

        return library.call(op_name, inputs, dynamic, options)

    def call_module(self, inputs: Mapping[str, Any], run: Callable[[], Any], works_in_place: bool) -> Any:
        from tilegate.pytorch import gradients

        gradients.refuse_tangents({name: array for name, array in inputs.items() if is_tensor(array)})
        if works_in_place:
            gradients.refuse("a tg.Module that works in place", dict(inputs))
        if not gradients.are_recorded(inputs.values()):
            return run()
        return gradients.run_without("a tg.Module", run, inputs.values())
