"""The library compressed-tensors, which LLM Compressor writes with."""

from collections.abc import Mapping
from typing import Any

import torch

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.pytorch.quantization import matrices
from tilegate.pytorch.quantization.lazy import BYTES, FLOATS, FP8, Lazy
from tilegate.pytorch.quantization.matrices import CHANNEL, TENSOR, Block, Matrix, Tensors
from tilegate.pytorch.quantization.schemes.scheme import Scheme, one_of, size_of

_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


class CompressedTensors(Scheme):
    """A layer's tensors say which of `config_groups` it belongs to."""

    endings = {"_packed": ""}  # noqa: RUF012

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if settings.get("transform_config"):
            raise ValueError("its transform_config would have to rotate the activations")
        one_of(settings.get("sparsity_config") or {}, "format", ["dense"], "dense")
        groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        for group in groups:
            one_of(group, "format", _FORMATS, settings.get("format"))
            one_of(group["weights"], "num_bits", (4, 8), 8)
        self.kinds = [group["weights"] for group in groups]
        self.blocks = list(map(_block_of, self.kinds))

    def matrix(self, tensors: Tensors, key: str) -> Matrix:
        weight = self.weight_of(key)
        values = tensors.matrices(key, (*FP8, torch.int8) if key == weight else (torch.int32, torch.uint8))
        if values.dtype in FP8:
            scales = tensors.scales(f"{weight}_scale", values.shape, self.blocks, (*FLOATS, torch.uint8))
            return matrices.of_fp8(values, *scales)
        if values.dtype != torch.uint8:
            return self._integers(tensors, weight, values)
        factor = None
        if tensors[f"{weight}_scale"].dtype not in BYTES:
            divisor, _ = tensors.scales(f"{weight}_global_scale", values.shape, [TENSOR])
            factor = divisor.map(lambda own: 1 / own.float(), divisor.shape, torch.float32)
        return matrices.of_fp4(tensors, values, f"{weight}_scale", factor)

    def _integers(self, tensors: Tensors, weight: str, values: Lazy) -> Matrix:
        bits, shape, order = 8, values.shape, None
        if values.dtype == torch.int32:
            bits, shape, values = _unpacked(tensors, weight, values)
        scales, block = tensors.scales(f"{weight}_scale", shape, self.blocks)
        if (groups := f"{weight}_g_idx") in tensors and tensors[groups].read().max() >= 0:  # -1 is not set
            size, order = matrices.sorted_by_group(tensors, groups, shape[-1])
            scales, block = tensors.scales(f"{weight}_scale", shape, [(1, size)])
        kinds = [
            kind for kind, own in zip(self.kinds, self.blocks, strict=True) if own == block
        ] or self.kinds
        needs_zero_points = {not kind.get("symmetric", True) for kind in kinds}
        name, zero_points = f"{weight}_zero_point", None
        if all(needs_zero_points) or (any(needs_zero_points) and name in tensors):
            zero_points = _zero_points(tensors, name, bits, scales.shape, shape, block)
        return matrices.of_integers(bits, values, scales, block, zero_points, order)


def _block_of(weights: Mapping[str, Any]) -> Block:
    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
    match one_of(weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied):
        case "tensor":
            return TENSOR
        case "channel":
            return CHANNEL
        case "block":
            height, width = (size_of("block_structure", size) for size in weights["block_structure"])
            return height, width
    return 1, size_of("group_size", weights.get("group_size"))


def _unpacked(tensors: Tensors, weight: str, words: Lazy) -> tuple[int, tuple[int, ...], Lazy]:
    """The bits of an integer, the matrix's shape, and its bytes. A row's last word may be padded."""
    sizes = tensors.checked(f"{weight}_shape", [torch.int64, torch.int32], [len(words.shape)])
    *rows, depth = sizes.read().tolist()
    tensors.checked(f"{weight}_packed", [torch.int32], *((*rows, ceil_div(depth, each)) for each in (8, 4)))
    bits = 4 if words.shape[-1] == ceil_div(depth, 8) else 8
    count = depth * bits // 8
    values = words.map(
        lambda own: matrices.without_offset(own, bits)[..., :count], (*rows, count), torch.int8
    )
    return bits, (*rows, depth), values


def _zero_points(
    tensors: Tensors, name: str, bits: int, grid: tuple[int, ...], shape: tuple[int, ...], block: Block
) -> Lazy:
    """Packed ones go along the rows."""
    if tensors[name].dtype != torch.int32:
        return tensors.scales(name, shape, [block], [torch.int8])[0]
    *stack, rows, groups = grid
    words = tensors.checked(name, [torch.int32], (*stack, ceil_div(rows * bits, 32), groups))
    return words.map(
        lambda own: matrices.signed(matrices.codes_in(own.mT, bits)[..., :rows].mT, bits), grid, torch.int8
    )
