"""What @main's attributes say about a call, beyond the types of its arguments."""

from typing import Any

from iree.compiler import ir

from tilegate.dialect.core import ArrayOp, body_of, find, from_attribute, to_attribute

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
    promises = [
        {"kind": kind, "input": arguments.index(array), "size": str(size)}
        for op in find(main, ArrayOp)
        for kind, array, size in op.promises()
        if array is not None and array in arguments
    ]
    if promises:
        main.attributes[PROMISES] = to_attribute(promises)


def promises_of(main: ir.OpView) -> list[dict[str, Any]]:
    return from_attribute(main.attributes[PROMISES]) if PROMISES in main.attributes else []
