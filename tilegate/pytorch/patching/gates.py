"""What an expert does between its two products, as the arguments of `tg.moe`."""

from __future__ import annotations

from numbers import Real
from typing import Any

from torch import nn

from tilegate.frontend.activations import as_activation
from tilegate.pytorch.patching import forwards

GATED = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUTanh": "geglu", "NewGELUActivation": "geglu"}
_PLAIN = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu", "ReLUSquaredActivation": "relu2"}


class Gate:
    """It is traced again when one of the module's numbers or its activation has changed."""

    def __init__(self, module: nn.Module) -> None:
        self._is_default = type(module)._apply_gate.__qualname__ == "_default_apply_gate"
        numbers = [name for name, value in vars(module).items() if value is None or isinstance(value, Real)]
        self._names = [name for name in numbers if not name.startswith("_") and name != "training"]
        self._settings: list[Any] | None = None
        self._traced: dict[str, Any] | str = ""

    def options(self, module: nn.Module) -> dict[str, Any] | str:
        """Those that describe it as it is now, or else why there are none."""
        if "_apply_gate" in module.__dict__:
            return "its gate has been replaced"
        activation = getattr(module, "act_fn", None)
        if isinstance(activation, nn.Module) and not forwards.runs_as_written(activation):
            return "its activation is hooked"
        name = type(activation).__name__
        if not module.has_gate:
            return {"activation": _PLAIN[name]} if name in _PLAIN else f"its activation is {name}"
        if self._is_default and name in GATED and module.is_concatenated:
            return {"activation": GATED[name]}
        settings = [name, *[getattr(module, each) for each in self._names]]
        if settings != self._settings:
            self._traced, self._settings = _trace(module), settings
        return self._traced


class _Projection:
    """Stands for the first product, of which the module's code may only take the two halves."""

    def __init__(self, gate: Any, linear: Any, width: int) -> None:
        self._halves, self.shape, self.layouts = (gate, linear), (1, width), set[bool]()

    def chunk(self, chunks: int, dim: int) -> tuple[Any, Any]:
        half = self.shape[1] // chunks
        return self[..., :half], self[..., half:]

    def __getitem__(self, index: tuple[Any, slice]) -> Any:
        width = self.shape[1]
        parts = [range(width // 2), range(width // 2, width), range(0, width, 2), range(1, width, 2)]
        place = parts.index(range(width)[index[-1]])
        self.layouts.add(place >= 2)
        return self._halves[place % 2]


def _trace(module: nn.Module) -> dict[str, Any] | str:
    width, layouts = module.gate_up_proj.shape[2 if module.is_transposed else 1], set[bool]()

    def function(gate: Any, linear: Any) -> Any:
        result = module._apply_gate(projection := _Projection(gate, linear, width))
        layouts.update(projection.layouts)
        return result

    try:
        activation = as_activation(function)
        (interleaved,) = layouts
    except (AttributeError, TypeError, ValueError) as problem:
        return f"its gate cannot be traced ({str(problem).partition(';')[0]})"
    return {"activation": activation, "interleaved": interleaved}
