"""There is no backward pass, and no gradient may go missing in silence."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilegate.runtime.errors import InputError


def are_recorded(arrays: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(array, "requires_grad", False) for array in arrays)


def refuse(operator: str, arrays: dict[str, Any]) -> None:
    """For work whose effects autograd cannot follow, so that the error cannot wait for `backward`."""
    for name, array in arrays.items():
        if are_recorded([array]):
            raise InputError(
                f"{name}: got a tensor that requires a gradient, and {operator} has none; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def refuse_tangents(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise InputError(f"{name}: got a tensor with a tangent; tilegate has no forward-mode gradients")


def run_without(name: str, run: Callable[[], Any], arrays: Iterable[Any]) -> Any:
    """The tensors that `run` makes of `arrays`, through which `backward` fails."""
    return _Missing.apply(name, run, *(array for array in arrays if are_recorded([array])))


class _Missing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], *_: Tensor) -> Any:
        ctx.operator = name
        return run()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.operator} has no gradient: tilegate is for inference. Train with the model itself, "
            "or detach these arguments"
        )


def register_missing(op: Any, operator: str) -> None:
    """Lets `op`, which takes a list of tensors and a string, run forward and fail backward."""

    def remember(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
        ctx.wanted = [(list(tensor.shape), tensor.dtype, tensor.requires_grad) for tensor in inputs[0]]

    def backward(ctx: Any, incoming: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
        present = [gradient for gradient in incoming if gradient is not None]
        return [
            _missing(operator, present, shape, dtype) if is_wanted else None
            for shape, dtype, is_wanted in ctx.wanted
        ], None

    op.register_autograd(backward, setup_context=remember)


# torch.compile traces the backward pass even if nobody runs it, so the error has to be an op.
@torch.library.custom_op("tilegate::missing_gradient", mutates_args=())
def _missing(operator: str, incoming: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError(
        f"{operator} has no gradient: tilegate is for inference. Train with a model that is not "
        "patched, or detach this operator's arguments"
    )


_missing.register_fake(lambda operator, incoming, shape, dtype: incoming[0].new_empty(shape, dtype=dtype))
