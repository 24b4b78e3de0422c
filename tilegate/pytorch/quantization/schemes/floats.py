"""FP8 and FP4 as DeepSeek, Meta, OpenAI and NVIDIA store them. Every scale is a factor, whatever its name."""

from collections.abc import Mapping
from typing import Any

from tilegate.pytorch.quantization.lazy import BYTES, FLOATS, FP8
from tilegate.pytorch.quantization.matrices import CHANNEL, TENSOR, Matrix, Tensors, of_fp4, of_fp8
from tilegate.pytorch.quantization.schemes.scheme import Scheme, one_of, size_of


class Fp8(Scheme):
    """DeepSeek-V4 has experts in MXFP4 among them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.blocks = [TENSOR, CHANNEL, (128, 128)]  # the last is Transformers' default
        if block := settings.get("weight_block_size"):
            height, width = (size_of("weight_block_size", size) for size in block)
            self.blocks = [(height, width)]

    def matrix(self, tensors: Tensors, key: str) -> Matrix:
        values = tensors.matrices(key, (*FP8, *BYTES))
        name = tensors.first_of(f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('weight')}scale")
        if values.dtype in BYTES:
            return of_fp4(tensors, values, name)
        blocks = self.blocks if len(tensors[name].shape) > 1 else [*self.blocks, TENSOR]
        return of_fp8(values, *tensors.scales(name, values.shape, blocks, (*FLOATS, *BYTES)))


class Mxfp4(Scheme):
    endings = {"_blocks": ""}  # noqa: RUF012

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """It has none that matter."""

    def matrix(self, tensors: Tensors, key: str) -> Matrix:
        values = tensors.checked(key, BYTES, [None, None, None, 16], [None] * 3)
        experts, rows, *_ = values.shape
        stored = values.shape[2] * (16 if len(values.shape) == 4 else 1)
        return of_fp4(tensors, values.reshape(experts, rows, stored), f"{self.weight_of(key)}_scales")


class ModelOpt(Scheme):
    _ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if one_of(settings, "quant_algo", (*self._ALGORITHMS, "MIXED_PRECISION")) == "MIXED_PRECISION":
            for layer in settings.get("quantized_layers", {}).values():
                one_of(layer, "quant_algo", self._ALGORITHMS)

    def matrix(self, tensors: Tensors, key: str) -> Matrix:
        values, layer = tensors.matrices(key, (*FP8, *BYTES)), key.removesuffix("weight")
        if f"{layer}pre_quant_scale" in tensors:
            raise ValueError(f"{layer}pre_quant_scale would have to multiply the layer's input")
        name = tensors.first_of(f"{key}_scale", f"{key}_weight_scale")
        if values.dtype in FP8:
            return of_fp8(values, *tensors.scales(name, values.shape, [TENSOR, CHANNEL]))
        return of_fp4(tensors, values, name, tensors.scales(f"{name}_2", values.shape, [TENSOR])[0])
