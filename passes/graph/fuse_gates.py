"""Lets linear attention activate its own gates, so that no kernel is launched for a few numbers a token."""

from itertools import permutations
from typing import Any

from iree.compiler import ir

from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.builders import reshape, shape_of
from tilegate.dialect.graph.linear_attention import LinearAttention
from tilegate.dialect.graph.matching import before_widening, operands_of
from tilegate.dialect.graph.ordinary import Constant
from tilegate.dialect.ir.ops import find, producer, replace
from tilegate.dialect.ir.symbolic import are_equal, element_count
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.manager import compiler_pass

LINEAR_FROM = 17
"""Above this, softplus is the identity in f32."""


@compiler_pass("fuse-gates")
def fuse_gates(module: ir.OpView, target: Target) -> None:
    """Fold the softplus of a gate and the sigmoid of beta into the linear attention that follows."""
    for op in find(module, LinearAttention):
        arrays, options = dict[str, ir.Value](), dict[str, Any]()
        if op.options.get("gate", "log") == "log" and (gate := _softplus_gate(op.inputs.get("log_gate"))):
            arrays, options = gate, {"gate": "softplus"}
        if "beta" in op.names and not op.options.get("beta_activation"):
            for raw in _operands(op.inputs["beta"], "sigmoid"):
                arrays["beta"], options["beta_activation"] = raw, "sigmoid"
        if arrays:
            with ir.InsertionPoint(op), op.location:
                heads = shape_of(op.results[0])[-2:-1]
                shapes = {name: shape_of(op.inputs[name]) if name in op.names else heads for name in arrays}
                inputs = op.inputs | {name: reshape(array, shapes[name]) for name, array in arrays.items()}
                replace(op, LinearAttention.apply(inputs, **op.options | options).results)
    erase_unused(module)


def _softplus_gate(gate: ir.Value | None) -> dict[str, ir.Value] | None:
    """-exp(A_log) * softplus(x + dt_bias), with one of each for a head."""
    if gate is None or len(shape_of(gate)) != 2:
        return None
    for rate, step in permutations(_operands(gate, "multiply"), 2):
        logs = [log for power in _operands(rate, "negative") for log in _operands(power, "exp")]
        for x, bias in permutations(_operands(_before_softplus(step), "add"), 2):
            is_whole = are_equal(element_count(shape_of(x)), element_count(shape_of(gate)))
            per_head = [shape_of(array) for array in (*logs, bias, rate)]
            if (
                logs
                and is_whole
                and shape_of(x)[-1] == shape_of(gate)[1]
                and set(per_head) == {shape_of(gate)[1:]}
            ):
                return {"log_gate": _source(x), "A_log": _source(logs[0]), "dt_bias": _source(bias)}
    return None


def _before_softplus(y: ir.Value) -> ir.Value | None:
    """torch's is `where(threshold < x, x, log1p(exp(x)))`."""
    match _operands(y, "where"):
        case [is_large, x, curve]:
            inner = [each for power in _operands(curve, "log1p") for each in _operands(power, "exp")]
            threshold, *compared = _operands(is_large, "less") or [is_large]
            is_high = isinstance(op := producer(threshold), Constant) and float(op.value) >= LINEAR_FROM
            return x if is_high and inner == compared == [x] else None
    return None


def _operands(array: ir.Value | None, kind: str) -> list[ir.Value]:
    return [] if array is None else operands_of(_source(array), kind)


def _source(array: ir.Value) -> ir.Value:
    """Through reshapes, and casts that lose nothing."""
    return storage_of(before_widening(storage_of(array)))
