"""Routed experts. vLLM routes, makes and loads the weights, and communicates; they stay as it loaded them."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.platforms import current_platform
from vllm.utils.math_utils import round_up

from tilegate.compat.vllm.choices import log_others, takes
from tilegate.frontend.operators.moe import moe
from tilegate.frontend.operators.quantized import Quantized

FP8_BLOCK, MXFP4_BLOCK = 128, 32


def _activation(layer: RoutedExperts) -> dict[str, Any] | None:
    limit = layer.swiglu_limit
    return {
        "silu": {"limit": limit},
        "swigluoai": {"alpha": 1.702, "beta": 1.0, "limit": 7.0, "interleaved": True},
        "swigluoai_uninterleave": {"alpha": layer.swiglu_alpha, "beta": layer.swiglu_beta, "limit": limit},
        "gelu_tanh": {"activation": "geglu"},
        "silu_no_mul": {"activation": "silu"},
        "gelu_tanh_no_mul": {"activation": "gelu"},
        "relu2_no_mul": {"activation": "relu2"},
    }.get(layer.activation.value)


class Method:
    """Goes before one of vLLM's methods, of which it keeps only the making of weights."""

    moe: Any
    activation_format: str | None = None
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_pre_processed_weights = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.experts_cls = type(self)  # for vLLM's table of back ends

    def matrix(self, layer: RoutedExperts, name: str) -> Tensor | Quantized:
        return getattr(layer, name)

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
        return hidden_size, intermediate_size

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Compiles for one token, and so for any number."""
        self._options = _activation(layer) or {}
        self._local_ids = None
        if layer.expert_map is not None and layer.expert_placement_strategy == "linear":
            self._options["expert_offset"] = layer.expert_map.tolist().index(0)
        elif layer.expert_map is not None:  # the id of padding, -1, finds the last entry
            self._local_ids = torch.nn.functional.pad(layer.expert_map, (0, 1), value=-1)
        x = layer.w13_weight.new_zeros(1, layer.hidden_size, dtype=self.moe.in_dtype)
        weights = x.new_zeros(1, layer.top_k)
        self.apply(layer, x, weights, weights.int() - 1)

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        return moe(
            x.contiguous(),
            self.matrix(layer, "w13_weight"),
            self.matrix(layer, "w2_weight"),
            topk_ids.int().contiguous() if self._local_ids is None else self._local_ids[topk_ids],
            topk_weights.float().contiguous(),
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            weights_on_input=layer.apply_router_weight_on_input,
            activation_format=self.activation_format,
            **self._options,
        )


class TilegateUnquantized(Method, UnquantizedFusedMoEMethod):
    pass


class TilegateFp8(Method, Fp8MoEMethod):
    def __init__(self, quant_config: Any, layer: RoutedExperts) -> None:
        pad_tp_shard_to_weight_blocks(layer.moe_config, quant_config.weight_block_size)
        super().__init__(quant_config, layer)
        self.activation_format = "fp8_block" if current_platform.supports_fp8() else None

    def matrix(self, layer: RoutedExperts, name: str) -> Quantized:
        return Quantized("fp8_block", getattr(layer, name), getattr(layer, f"{name}_scale_inv"))


class Mxfp4(Method):
    def matrix(self, layer: RoutedExperts, name: str) -> Quantized:
        return Quantized("mxfp4", getattr(layer, name), getattr(layer, f"{name}_scale"))

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
        """vLLM's loaders give each rank whole blocks."""
        return hidden_size, round_up(intermediate_size, MXFP4_BLOCK)


class TilegateMxfp4(Mxfp4, Mxfp4MoEMethod):
    pass


class TilegateGptOssMxfp4(Mxfp4, GptOssMxfp4MoEMethod):
    pass


_METHODS = {
    UnquantizedFusedMoEMethod: ("unquantised", TilegateUnquantized),
    Fp8MoEMethod: ("FP8", TilegateFp8),
    Mxfp4MoEMethod: ("MXFP4", TilegateMxfp4),
    GptOssMxfp4MoEMethod: ("MXFP4", TilegateGptOssMxfp4),
}


class TilegateExperts(RoutedExperts):
    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        with skip_checkpoint_backend_selection():  # vLLM may have no kernel for it here
            own = super()._get_quant_method(prefix, quant_config, moe_config)
            name, method = _METHODS.get(type(own), (type(own).__name__, None))
            if takes(prefix, f"{name} experts", {"no kernel reads them": not method} | self._obstacles(own)):
                assert method is not None
                return TilegateFp8(own.quant_config, self) if method is TilegateFp8 else method(moe_config)
        return super()._get_quant_method(prefix, quant_config, moe_config)

    def _obstacles(self, own: Any) -> dict[str, object]:
        config, parallel = self.moe_config, self.moe_config.moe_parallel_config
        is_fp8, blocks = isinstance(own, Fp8MoEMethod), getattr(own, "weight_block_size", None) or ()
        is_uneven = config.intermediate_size_per_partition % FP8_BLOCK
        cannot_pad = config.intermediate_size % FP8_BLOCK or config.hidden_dim % FP8_BLOCK or config.has_bias
        return {
            f"--moe-backend is {config.moe_backend}": config.moe_backend != "auto",
            f"their activation is {self.activation.value}": _activation(self) is None,
            "their scales are not for blocks of 128 x 128": is_fp8 and [*blocks] != [FP8_BLOCK] * 2,
            "their width is no whole number of blocks": is_fp8 and is_uneven and cannot_pad,
            "their activations are quantised as in training": config.qat_activation_key,
            "LoRA is enabled": config.is_lora_enabled,
            f"--all2all-backend is {parallel.all2all_backend}": (
                parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
            ),
            "expert parallelism is elastic": get_current_vllm_config().parallel_config.enable_elastic_ep,
        }


class TilegateGptOssExperts(TilegateExperts, GptOssRoutedExperts):
    pass


def replace_layers() -> None:
    RoutedExperts.register_oot(TilegateExperts)
    GptOssRoutedExperts.register_oot(TilegateGptOssExperts)
    log_others(
        "experts", lambda layer: isinstance(layer, RoutedExperts) and not isinstance(layer, TilegateExperts)
    )
