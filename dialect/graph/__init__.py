"""The `tg` dialect: operators on whole arrays, as the user wrote them.

Each op's `infer` is its verifier, and also the source of the front door's argument errors.
"""

from tilegate.dialect.graph.arrays import Call, Columns, Reshape
from tilegate.dialect.ir.modules import import_modules
from tilegate.dialect.ir.ops import OP_CLASSES, ArrayOp

import_modules(__name__, __path__)


def operators() -> dict[str, type[ArrayOp]]:
    """Every operator that has been defined, by the name of its class."""
    found = (op for name, op in OP_CLASSES.items() if name.startswith("tg."))
    return {op.__name__: op for op in found if issubclass(op, ArrayOp)}
