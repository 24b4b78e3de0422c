"""AWQ, as AutoAWQ stores it: a row of words for each input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.pytorch.quantization import matrices
from tilegate.pytorch.quantization.lazy import FLOATS
from tilegate.pytorch.quantization.matrices import Matrix, Tensors
from tilegate.pytorch.quantization.schemes.scheme import Scheme, one_of, size_of


class Awq(Scheme):
    endings = {"qweight": "weight"}  # noqa: RUF012

    def __init__(self, settings: Mapping[str, Any]) -> None:
        one_of(settings, "bits", [4], settings.get("w_bit", 4))
        one_of(settings, "version", ["gemm"], settings.get("format") or "gemm")
        self.group_size = size_of("group_size", settings.get("group_size", settings.get("q_group_size", 128)))

    def matrix(self, tensors: Tensors, key: str) -> Matrix:
        layer, words = key.removesuffix("qweight"), tensors.checked(key, [torch.int32], [None, None])
        depth, rows = words.shape[0], 8 * words.shape[1]
        if (activation := f"{layer.rpartition('.')[0].rpartition('.')[0]}.act.scales") in tensors:
            raise ValueError(f"{activation} would have to divide the activation")
        groups = ceil_div(depth, self.group_size or depth)
        scales = tensors.checked(f"{layer}scales", FLOATS, [groups, rows]).mT
        zeros = tensors.checked(f"{layer}qzeros", [torch.int32], [groups, rows // 8])
        zero_points = zeros.map(lambda own: matrices.signed(_by_output(own), 4), scales.shape, torch.int8)
        values = words.map(
            lambda own: matrices.to_bytes(_by_output(own) ^ 8, 4), (rows, depth // 2), torch.int8
        )
        return matrices.of_integers(4, values, scales, (1, self.group_size), zero_points)


def _by_output(words: Tensor) -> Tensor:
    """A word holds four even outputs, and then the odd ones between them."""
    return matrices.codes_in(words, 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2).contiguous()
