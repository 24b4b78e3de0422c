"""What @main's attributes say about a call, beyond the types of its arguments."""

from typing import Any

from iree.compiler import ir

from tilegate.dialect import graph
from tilegate.dialect.core import body_of, find, from_attribute, to_attribute
from tilegate.dialect.types import ArrayType

NAME = "tg.name"
RETURNS_TUPLE = "tg.returns_tuple"
PROMISES = "tg.promises"


def argument_names(main: ir.OpView) -> list[str]:
    count = len(body_of(main).arguments)
    attributes = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [{}] * count
    return [entry[NAME].value if NAME in entry else f"arg{i}" for i, entry in enumerate(attributes)]


def record_promises(main: ir.OpView) -> None:
    """Notes what the operators expect of the arguments, for the runtime to check; see `plan.Promise`."""
    arguments = list(body_of(main).arguments)
    promises = []

    def promise(kind: str, array: ir.Value | None, size: object) -> None:
        if array is not None and array in arguments:
            promises.append({"kind": kind, "input": arguments.index(array), "size": str(size)})

    for gemm in find(main, graph.GatedGemm):
        promise("group_sizes", gemm.inputs["group_sizes"], ArrayType.of(gemm.result).shape[0])
    for attention in find(main, graph.LinearAttention):
        tokens, sequences = (ArrayType.of(result).shape[0] for result in attention.results)
        promise("offsets", attention.inputs.get("cu_seqlens"), tokens)
        promise("one_per_sequence", attention.inputs.get("initial_state"), sequences)
    if promises:
        main.attributes[PROMISES] = to_attribute(promises)


def promises_of(main: ir.OpView) -> list[dict[str, Any]]:
    return from_attribute(main.attributes[PROMISES]) if PROMISES in main.attributes else []
