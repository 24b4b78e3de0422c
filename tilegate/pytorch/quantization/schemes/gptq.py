"""GPTQ, as AutoGPTQ and GPTQModel store it: a column of words for each output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.pytorch.quantization import matrices
from tilegate.pytorch.quantization.lazy import FLOATS
from tilegate.pytorch.quantization.matrices import Matrix, Tensors
from tilegate.pytorch.quantization.schemes.scheme import Scheme, one_of, size_of


class Gptq(Scheme):
    """`dynamic` may give a layer other bits and groups, so its own tensors decide those."""

    endings = {"qweight": "weight"}  # noqa: RUF012

    def __init__(self, settings: Mapping[str, Any]) -> None:
        one_of(settings, "bits", (4, 8))
        usual = "marlin" if settings.get("is_marlin_format") else settings.get("format") or "gptq"
        self.stores_one_less = one_of(settings, "checkpoint_format", ("gptq", "gptq_v2"), usual) == "gptq"
        self.group_size = size_of("group_size", settings.get("group_size", -1))
        self.is_symmetric, self.has_order = settings.get("sym", True), settings.get("desc_act", False)
        self.is_by_gptqmodel = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower()

    def matrix(self, tensors: Tensors, key: str) -> Matrix:
        layer, words = key.removesuffix("qweight"), tensors.checked(key, [torch.int32], [None, None])
        rows = words.shape[1]
        zeros = tensors.checked(f"{layer}qzeros", [torch.int32], [None, rows // 8], [None, rows // 4])
        bits = 32 * zeros.shape[1] // rows
        depth, size, order = words.shape[0] * 32 // bits, self.group_size, None
        if self.has_order or f"{layer}g_idx" in tensors:
            size, order = matrices.sorted_by_group(tensors, f"{layer}g_idx", depth)
        groups = ceil_div(depth, size or depth)
        scales = tensors.checked(f"{layer}scales", FLOATS, [groups, rows]).mT
        zeros = tensors.checked(f"{layer}qzeros", [torch.int32], [groups, rows * bits // 32])
        zero_points = zeros.map(lambda own: self._zero_points(own, bits).T, scales.shape, torch.int8)
        is_centred = self.is_symmetric and not self._zero_points(zeros.read(), bits).any()
        values = words.map(
            lambda own: matrices.without_offset(own.T, bits), (rows, depth * bits // 8), torch.int8
        )
        return matrices.of_integers(
            bits, values, scales, (1, size), None if is_centred else zero_points, order
        )

    def _zero_points(self, words: Tensor, bits: int) -> Tensor:
        """GPTQModel subtracts its ones from whole words, so a zero point of 0 borrows from its neighbour."""
        if self.stores_one_less and self.is_by_gptqmodel:
            return matrices.signed(
                matrices.codes_in(words + (0x1111_1111 if bits == 4 else 0x0101_0101), bits), bits
            )
        return matrices.signed(matrices.codes_in(words, bits).int() + self.stores_one_less, bits)
