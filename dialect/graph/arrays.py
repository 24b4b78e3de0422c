"""The ops that stay in the IR until the host program."""

from math import gcd

from iree.compiler import ir

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.ir.dtypes import BY_NAME, DType, i64
from tilegate.dialect.ir.ops import ArrayOp, Attribute, Op, Operand, parent_of, producer, require, symbol
from tilegate.dialect.ir.sizes import parse
from tilegate.dialect.ir.symbolic import are_equal, element_count
from tilegate.dialect.ir.types import ArrayType, dtype_of


class Reshape(ArrayOp, name="tg.reshape"):
    """source -> the same memory under another shape. It stays in the IR until the host program.

    Options: shape, a list of integers and formulas; [dtype], to read the bytes as another type.
    """

    source = Operand(0)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        source = inputs["source"]
        shape = tuple(size if isinstance(size, int) else parse(str(size)) for size in options["shape"])
        result = ArrayType(shape, BY_NAME[str(options.get("dtype", source.dtype))])
        is_valid = are_equal(*(element_count(array.shape) * array.dtype.bytes for array in (result, source)))
        is_valid &= all(size >= 0 for size in shape if isinstance(size, int))
        unit = "elements" if result.dtype == source.dtype else "bytes"
        require(is_valid, f"shape: got {result}; expected as many {unit} as {source} has")
        return {"result": result}


class Columns(Reshape, name="tg.columns"):
    """source -> some columns of that matrix, in the same memory. Only kernels that take slices read it."""

    ALIGNMENT = 16
    first, count = Attribute[int](0), Attribute[int]()

    @classmethod
    def fits(cls, pitch: int, first: int, count: int, dtype: DType) -> bool:
        is_aligned = gcd(pitch, first, count) * dtype.bytes % cls.ALIGNMENT == 0
        return is_aligned and 0 <= first < first + count <= pitch

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        source, count = inputs["source"], options["count"]
        is_valid = len(source.shape) == 2 and cls.fits(
            source.extent(1), options.get("first", 0), count, source.dtype
        )
        require(is_valid, f"must take columns within {source}, at multiples of {cls.ALIGNMENT} bytes")
        return {"result": ArrayType((source.shape[0], count), source.dtype)}


def is_plain_reshape(op: ir.OpView | None) -> bool:
    return (
        isinstance(op, Reshape) and not isinstance(op, Columns) and dtype_of(op.source) == dtype_of(op.result)
    )


def storage_of(array: ir.Value) -> ir.Value:
    """The array of which this one is only another shape."""
    return storage_of(array.owner.operands[0]) if is_plain_reshape(producer(array)) else array


def memory_of(array: ir.Value) -> ir.Value:
    """The array of which this one is only another shape or type."""
    return memory_of(op.source) if isinstance(op := producer(array), Reshape) else array


class Call(Op, name="tg.call"):
    """arrays -> one array, by a function of `linalg` and `tensor` ops, which IREE compiles.

    The function takes the arrays as plain tensors, and then each formula of `sizes` as an i64.
    It stays in the IR until the host program.
    """

    callee = Attribute[str]()
    sizes = Attribute[list[str]]([])
    is_pure = True

    @property
    def function(self) -> ir.OpView:
        return symbol(parent_of(parent_of(self)), self.callee)

    @property
    def arrays(self) -> list[ir.Value]:
        return [*self.operands, self.result]

    def check(self) -> None:
        *read, written = (ArrayType.of(array).plain for array in self.arrays)
        given = ir.FunctionType.get([*read, *[i64.mlir] * len(self.sizes)], [written])
        taken = self.function.attributes["function_type"].value
        require(given == taken, f"@{self.callee} is {taken}, but is called as {given}")
