"""Activations as functions on tiles. One entry here serves every schedule and target."""

from collections.abc import Callable

from tilegate.dialect import language as tl
from tilegate.dialect.kernels import GroupedGemm
from tilegate.passes.schedules.schedule import LOG2_E


def sigmoid(x: tl.Value, slope: float = 1.0) -> tl.Value:
    return 1.0 / (1.0 + tl.exp2(x * (-slope * LOG2_E)))


def normal_cdf(x: tl.Value, slope: float = 1.0) -> tl.Value:
    """The tanh approximation, by way of (1 + tanh z) / 2 = sigmoid(2z)."""
    return sigmoid(x * (1.0 + x * x * (0.044715 * slope**2)), 2 * 0.7978845608028654 * slope)


def squared_relu(x: tl.Value) -> tl.Value:
    return tl.where(x < 0.0, 0.0, x * x)


GATES: dict[str, Callable[[tl.Value, float], tl.Value]] = {"swiglu": sigmoid, "geglu": normal_cdf}
ELEMENTWISE: dict[str | None, Callable[[tl.Value], tl.Value]] = {
    None: lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * normal_cdf(x),
    "relu2": squared_relu,
}


def activate(op: GroupedGemm, *parts: tl.Value) -> tl.Value:
    """The op's activation of (gate, linear), or of a single part if it is not gated."""
    if op.activation not in GATES:
        return ELEMENTWISE[op.activation](*parts)
    gate, linear = parts
    if op.limit is not None:
        gate, linear = tl.minimum(gate, op.limit), tl.clamp(linear, -op.limit, op.limit)
    return (linear + op.beta) * gate * GATES[op.activation](gate, op.alpha)
