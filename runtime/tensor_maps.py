"""Passes TMA's tensor maps by value, which spares each block the writing of its own."""

import re
from ctypes import addressof, c_uint32, c_uint64, c_void_p, create_string_buffer

from tilegate.runtime import cuda, formulas
from tilegate.runtime.plan import Sizes, TensorMap

MAP_BYTES = 128
ABSENT = "mov.b32 $0, 0; mov.b64 $1, 0; // tensor map {number} is not passed"
"""In PTX as IREE runs it: whether the kernel has a map among its parameters, and its address there."""
ELEMENT_CODES, SWIZZLE_CODES = {1: 0, 2: 1, 4: 2, 8: 4}, {32: 1, 64: 2, 128: 3}
"""By bytes. PTX and the driver agree on them."""
_ABSENT = re.compile(re.sub(r"\$\d|{number}", r"(\\S+)", ABSENT))
_END_OF_PARAMETERS = re.compile(r"(\.entry [^)]*?)\s*\)")
_PROMOTE_256_BYTES = 3  # CUtensorMapL2promotion


def with_map_parameters(ptx: str, count: int) -> str:
    """ptxas then drops the code that writes them."""
    if not count:
        return ptx
    parameters = "".join(f",\n\t.param .align 64 .b8 tensor_map_{n}[{MAP_BYTES}]" for n in range(count))
    ptx = _END_OF_PARAMETERS.sub(rf"\1{parameters}\n)", ptx, count=1)
    return _ABSENT.sub(r"mov.b32 \1, 1; mov.b64 \2, tensor_map_\3; cvta.param.u64 \2, \2;", ptx)


class EncodedMap:
    """The driver copies it at each launch, so like launches share one and change only its buffer."""

    def __init__(self, form: TensorMap) -> None:
        self.form, self._room = form, create_string_buffer(2 * MAP_BYTES)
        self.address = addressof(self._room) + -addressof(self._room) % MAP_BYTES
        self._evaluate = formulas.evaluator([*form.extents, *form.strides, *form.box])
        self._sizes: Sizes | None = None
        self._buffer = 0

    def move(self, buffer: int) -> None:
        if buffer != self._buffer:
            cuda.call("cuTensorMapReplaceAddress", self.address, buffer + self.form.start)
            self._buffer = buffer

    def resize(self, sizes: Sizes, buffer: int) -> None:
        if sizes is self._sizes:
            return
        form, rank, numbers = self.form, len(self.form.extents), self._evaluate(sizes.by_name)
        extents, strides, box = numbers[:rank], numbers[rank:-rank], numbers[-rank:]
        shape = (c_uint64 * rank)(*extents), (c_uint64 * rank)(*strides), (c_uint32 * rank)(*box)
        cuda.call(
            "cuTensorMapEncodeTiled",
            c_void_p(self.address),
            ELEMENT_CODES[form.element_bytes],
            rank,
            c_void_p(buffer + form.start),
            *shape,
            (c_uint32 * rank)(*[1] * rank),
            0,  # no interleaving
            SWIZZLE_CODES[form.swizzle_bytes],
            _PROMOTE_256_BYTES * form.l2_promotion,
            0,  # zeros past the ends
        )
        self._sizes, self._buffer = sizes, buffer
